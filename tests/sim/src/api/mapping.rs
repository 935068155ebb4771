//! Pinned memory from `cuMemCreate`, which comes and goes without waiting for the device.
//!
//! Only whole mappings on the host are simulated. The bytes come with the addresses, and are usable from
//! when access is granted until they are unmapped.

use std::{ffi::c_ulonglong, ptr, sync::Arc};

use cuda_sys::*;

use super::{
    Out,
    graph::NOT_SUPPORTED,
    memory::{MAX_PINNED_BYTES, OUT_OF_MEMORY},
};
use crate::{
    call::Call,
    id::Id,
    memory::{Allocation, Place},
    objects::{Failure, INVALID_VALUE, Outcome},
};

const GRANULE: usize = 2 << 20;

fn id(handle: CUmemGenericAllocationHandle) -> Id {
    ptr::without_provenance_mut::<()>(handle as usize).into()
}

fn reserved(call: &mut Call<'_>, address: CUdeviceptr, len: usize) -> Outcome<Arc<Allocation>> {
    let allocation = call.state().heap.at(address, Place::Mapped).filter(|a| a.len() == len);
    allocation
        .ok_or_else(|| Failure::Misuse("that is not a whole range of reserved addresses".into()))
}

pub(crate) fn cuMemCreate(
    call: &mut Call<'_>,
    out: Out<CUmemGenericAllocationHandle>,
    len: usize,
    props: Option<&CUmemAllocationProp>,
    _flags: c_ulonglong,
) -> Outcome {
    let (device, location) = (call.device, props.ok_or(INVALID_VALUE)?.location);
    if location.type_ != CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA {
        Err(Failure::Misuse("only memory on the host is simulated".into()))
    } else if !call.shared.options.memory_pools {
        Err(NOT_SUPPORTED)
    } else if location.id != 0 || len == 0 || !len.is_multiple_of(GRANULE) {
        Err(INVALID_VALUE)
    } else if len > MAX_PINNED_BYTES {
        Err(OUT_OF_MEMORY)
    } else {
        out.set(call.state().physical.insert(device, len).handle::<()>().addr() as u64)
    }
}

pub(crate) fn cuMemRelease(call: &mut Call<'_>, handle: CUmemGenericAllocationHandle) -> Outcome {
    call.state().physical.remove(id(handle)).map(drop)
}

pub(crate) fn cuMemAddressReserve(
    call: &mut Call<'_>,
    out: Out<CUdeviceptr>,
    len: usize,
    _alignment: usize,
    _hint: CUdeviceptr,
    _flags: c_ulonglong,
) -> Outcome {
    let device = call.device;
    let address = call.state().heap.allocate(Place::Mapped, device, len).ok_or(OUT_OF_MEMORY)?;
    reserved(call, address, len)?.life.end();
    out.set(address)
}

pub(crate) fn cuMemAddressFree(call: &mut Call<'_>, address: CUdeviceptr, len: usize) -> Outcome {
    let allocation = reserved(call, address, len)?;
    if !allocation.life.has_ended() {
        return Err(INVALID_VALUE);
    }
    call.state().heap.free(&allocation);
    Ok(())
}

pub(crate) fn cuMemMap(
    call: &mut Call<'_>,
    address: CUdeviceptr,
    len: usize,
    offset: usize,
    handle: CUmemGenericAllocationHandle,
    _flags: c_ulonglong,
) -> Outcome {
    reserved(call, address, len)?;
    let is_whole = (offset, len) == (0, *call.state().physical.get(id(handle))?);
    if is_whole { Ok(()) } else { Err(INVALID_VALUE) }
}

pub(crate) fn cuMemSetAccess(
    call: &mut Call<'_>,
    address: CUdeviceptr,
    len: usize,
    _access: *const CUmemAccessDesc,
    count: usize,
) -> Outcome {
    if count != 2 {
        return Err(Failure::Misuse("only access for the host and the device is simulated".into()));
    }
    reserved(call, address, len).map(|allocation| _ = allocation.life.set(true))
}

pub(crate) fn cuMemUnmap(call: &mut Call<'_>, address: CUdeviceptr, len: usize) -> Outcome {
    reserved(call, address, len).map(|allocation| allocation.life.end())
}
