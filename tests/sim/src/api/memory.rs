//! Pools, pinned memory, and copies and fills on streams.

use std::{
    ffi::{c_uchar, c_uint, c_ushort, c_void},
    ptr, slice,
};

use cuda_sys::*;

use super::{Out, record};
use crate::{
    call::Call,
    memory::Place,
    objects::{Failure, INVALID_VALUE, Item, Outcome},
    work::Work,
};

const OUT_OF_MEMORY: Failure = Failure::Code(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
const MAX_PINNED_BYTES: usize = 4 << 30;

fn not_allocated() -> Failure {
    Failure::Misuse("the memory was freed or never allocated".into())
}

pub(crate) fn cuMemPoolCreate(
    call: &mut Call<'_>,
    out: Out<CUmemoryPool>,
    props: Option<&CUmemPoolProps>,
) -> Outcome {
    let device =
        usize::try_from(props.ok_or(INVALID_VALUE)?.location.id).map_err(|_| INVALID_VALUE)?;
    call.expect_current(device)?;
    out.set(call.state().pools.insert(device, ()).handle())
}

/// Pools keep no free memory here, so there is nothing to set.
pub(crate) fn cuMemPoolSetAttribute(
    call: &mut Call<'_>,
    pool: CUmemoryPool,
    _: CUmemPool_attribute,
    _: *mut c_void,
) -> Outcome {
    call.state().pools.get(pool).map(drop)
}

pub(crate) fn cuMemPoolTrimTo(call: &mut Call<'_>, pool: CUmemoryPool, _keep: usize) -> Outcome {
    call.state().pools.get(pool).map(drop)
}

pub(crate) fn cuMemPoolDestroy(call: &mut Call<'_>, pool: CUmemoryPool) -> Outcome {
    call.state().pools.remove(pool)
}

pub(crate) fn cuMemAllocFromPoolAsync(
    call: &mut Call<'_>,
    out: Out<CUdeviceptr>,
    len: usize,
    pool: CUmemoryPool,
    stream: CUstream,
) -> Outcome {
    let capacity = call.shared.options.device_memory;
    let state = call.state();
    let device = state.pools.device_of(pool)?;
    state.streams.get(stream)?;
    if len > capacity - state.heap.device_bytes(device) {
        return Err(OUT_OF_MEMORY);
    }
    out.set(state.heap.allocate(Place::Device, device, len).ok_or(OUT_OF_MEMORY)?)
}

pub(crate) fn cuMemFreeAsync(
    call: &mut Call<'_>,
    address: CUdeviceptr,
    stream: CUstream,
) -> Outcome {
    let allocation = call.state().heap.at(address, Place::Device).ok_or_else(not_allocated)?;
    call.enqueue(stream, Item { frees: Some(allocation), ..Item::default() }).map(drop)
}

pub(crate) fn cuMemHostAlloc(
    call: &mut Call<'_>,
    out: Out<*mut c_void>,
    len: usize,
    _flags: c_uint,
) -> Outcome {
    if len > MAX_PINNED_BYTES {
        return Err(OUT_OF_MEMORY);
    }
    let device = call.device;
    let address = call.state().heap.allocate(Place::Pinned, device, len).ok_or(OUT_OF_MEMORY)?;
    out.set(ptr::with_exposed_provenance_mut(address as usize))
}

pub(crate) fn cuMemFreeHost(call: &mut Call<'_>, start: *mut c_void) -> Outcome {
    call.wait_for_device(false)?;
    let heap = &mut call.state().heap;
    let allocation = heap.at(start.addr() as u64, Place::Pinned).ok_or_else(not_allocated)?;
    heap.free(&allocation);
    Ok(())
}

pub(crate) fn cuMemcpyAsync(
    call: &mut Call<'_>,
    to: CUdeviceptr,
    from: CUdeviceptr,
    len: usize,
    stream: CUstream,
) -> Outcome {
    let work = record::copy(call, to, from, len)?;
    call.enqueue(stream, work).map(drop)
}

/// The source counts as pageable, so it is read before the call returns.
pub(crate) unsafe fn cuMemcpyHtoDAsync(
    call: &mut Call<'_>,
    to: CUdeviceptr,
    from: *const c_void,
    len: usize,
    stream: CUstream,
) -> Outcome {
    let to = record::span(call, to, len)?;
    // SAFETY: the source has `len` bytes.
    let pattern = unsafe { slice::from_raw_parts(from.cast(), len) }.to_vec();
    call.enqueue(stream, Work::Store { to, pattern }).map(drop)
}

pub(crate) unsafe fn cuMemcpyDtoH(
    call: &mut Call<'_>,
    to: *mut c_void,
    from: CUdeviceptr,
    len: usize,
) -> Outcome {
    call.wait_for_device(true)?;
    let from = record::span(call, from, len)?;
    // SAFETY: both sides have `len` bytes.
    unsafe { from.start().copy_to(to.cast(), len) };
    Ok(())
}

macro_rules! memsets {
    ($($name:ident: $element:ty),*) => {$(
        pub(crate) fn $name(
            call: &mut Call<'_>,
            to: CUdeviceptr,
            value: $element,
            count: usize,
            stream: CUstream,
        ) -> Outcome {
            let work = record::fill(call, to, &value.to_le_bytes(), count)?;
            call.enqueue(stream, work).map(drop)
        }
    )*};
}

memsets!(cuMemsetD8Async: c_uchar, cuMemsetD16Async: c_ushort, cuMemsetD32Async: c_uint);
