//! Allocating and freeing every kind of memory.

use std::{
    ffi::{c_uint, c_void},
    ptr,
};

use cuda_sys::*;

use super::{Out, graph::NOT_SUPPORTED, record};
use crate::{
    call::Call,
    graph::Op,
    memory::Place,
    objects::{Failure, INVALID_VALUE, Item, Outcome, Pool},
};

pub(super) const OUT_OF_MEMORY: Failure = Failure::Code(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
pub(super) const MAX_PINNED_BYTES: usize = 4 << 30;

fn not_allocated() -> Failure {
    Failure::Misuse("the memory was freed or never allocated".into())
}

pub(crate) fn cuMemPoolCreate(
    call: &mut Call<'_>,
    out: Out<CUmemoryPool>,
    props: Option<&CUmemPoolProps>,
) -> Outcome {
    let (device, ordinal) = (call.device, props.ok_or(INVALID_VALUE)?.location.id);
    if usize::try_from(ordinal) != Ok(call.state().devices[device].ordinal) {
        return Err(Failure::Misuse("a pool on another device is not simulated".into()));
    }
    if !call.shared.options.memory_pools {
        return Err(NOT_SUPPORTED);
    }
    out.set(call.state().pools.insert(device, Pool::default()).handle())
}

/// Pools keep all their free memory here, so there is nothing to set.
pub(crate) fn cuMemPoolSetAttribute(
    call: &mut Call<'_>,
    pool: CUmemoryPool,
    _: CUmemPool_attribute,
    _: *mut c_void,
) -> Outcome {
    call.state().pools.get(pool).map(drop)
}

pub(crate) unsafe fn cuMemPoolGetAttribute(
    call: &mut Call<'_>,
    pool: CUmemoryPool,
    attribute: CUmemPool_attribute,
    out: *mut c_void,
) -> Outcome {
    let state = call.state();
    let bytes = match attribute {
        CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => {
            state.pools.get(pool)?.reserved
        }
        CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT => {
            state.heap.device_bytes(state.pools.device_of(pool)?)
        }
        _ => return Err(Failure::Misuse(format!("attribute {} is not simulated", attribute.0))),
    };
    // SAFETY: both attributes are a `u64`.
    unsafe { out.cast::<u64>().write(bytes as u64) };
    Ok(())
}

pub(crate) fn cuMemPoolTrimTo(call: &mut Call<'_>, pool: CUmemoryPool, keep: usize) -> Outcome {
    let state = call.state();
    let used = state.heap.device_bytes(state.pools.device_of(pool)?);
    let Pool { reserved, .. } = state.pools.get(pool)?;
    *reserved = keep.min(*reserved).max(used);
    Ok(())
}

pub(crate) fn cuMemGetInfo(call: &mut Call<'_>, free: Out<usize>, total: Out<usize>) -> Outcome {
    let (device, capacity) = (call.device, call.shared.options.device_memory);
    free.set(capacity - call.state().heap.device_bytes(device)).and(total.set(capacity))
}

pub(crate) fn cuMemPoolDestroy(call: &mut Call<'_>, pool: CUmemoryPool) -> Outcome {
    call.state().pools.remove(pool).map(drop)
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
    let address = state.heap.allocate(Place::Pool, device, len).ok_or(OUT_OF_MEMORY)?;
    let Pool { reserved, .. } = state.pools.get(pool)?;
    *reserved = state.heap.device_bytes(device).max(*reserved);
    out.set(address)
}

pub(crate) fn cuMemFreeAsync(
    call: &mut Call<'_>,
    address: CUdeviceptr,
    stream: CUstream,
) -> Outcome {
    if call.state().capture_of(stream).is_some() {
        let op = record::free(call, address)?;
        return call.submit(stream, op, Default::default());
    }
    call.state().expect_no_capture()?;
    if !call.shared.options.memory_pools {
        return Err(NOT_SUPPORTED);
    }
    let heap = &call.state().heap;
    let allocation = heap.at(address, Place::Pool).or(heap.at(address, Place::Device));
    let allocation = allocation.ok_or_else(not_allocated)?;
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
    if call.state().heap.at(start.addr() as u64, Place::Pinned).is_some_and(|it| it.is_registered())
    {
        return Err(Failure::Misuse("registered memory is freed".into()));
    }
    free(call, start.addr() as u64, &[Place::Pinned])
}

/// Outside a capture, that is not simulated.
pub(crate) fn cuMemAllocAsync(
    call: &mut Call<'_>,
    out: Out<CUdeviceptr>,
    len: usize,
    stream: CUstream,
) -> Outcome {
    if call.state().capture_of(stream).is_none() {
        return Err(Failure::Misuse("the default pool is not simulated".into()));
    }
    let allocation = record::allocate(call, len)?;
    out.set(allocation.address())?;
    call.submit(stream, Op::Allocate(allocation), Default::default())
}

fn allocate(call: &mut Call<'_>, place: Place, len: usize) -> Outcome<CUdeviceptr> {
    let (device, capacity) = (call.device, call.shared.options.device_memory);
    let free = capacity - call.state().heap.device_bytes(device);
    let address = (len <= free).then(|| call.state().heap.allocate(place, device, len));
    address.flatten().ok_or(OUT_OF_MEMORY)
}

/// Waits for the device, and frees what starts at `address` in one of `places`.
pub(super) fn free(call: &mut Call<'_>, address: CUdeviceptr, places: &[Place]) -> Outcome {
    call.wait_for_device()?;
    let heap = &mut call.state().heap;
    let allocation =
        places.iter().find_map(|&place| heap.at(address, place)).ok_or_else(not_allocated)?;
    heap.free(&allocation);
    Ok(())
}

pub(crate) fn cuMemAlloc(call: &mut Call<'_>, out: Out<CUdeviceptr>, len: usize) -> Outcome {
    out.set(allocate(call, Place::Device, len)?)
}

pub(crate) fn cuMemAllocManaged(
    call: &mut Call<'_>,
    out: Out<CUdeviceptr>,
    len: usize,
    _flags: c_uint,
) -> Outcome {
    out.set(allocate(call, Place::Managed, len)?)
}

pub(crate) fn cuMemFree(call: &mut Call<'_>, address: CUdeviceptr) -> Outcome {
    free(call, address, &[Place::Device, Place::Managed])
}

pub(crate) fn cuArrayCreate(
    call: &mut Call<'_>,
    out: Out<CUarray>,
    shape: Option<&CUDA_ARRAY_DESCRIPTOR>,
) -> Outcome {
    let shape = shape.ok_or(INVALID_VALUE)?;
    if (shape.Format, shape.NumChannels) != (CUarray_format::CU_AD_FORMAT_UNSIGNED_INT8, 1) {
        return Err(Failure::Misuse("only arrays of bytes are simulated".into()));
    }
    let address = allocate(call, Place::Array, shape.Width * shape.Height.max(1))?;
    out.set(ptr::without_provenance_mut(address as usize))
}

pub(crate) fn cuArrayDestroy(call: &mut Call<'_>, array: CUarray) -> Outcome {
    free(call, array.addr() as u64, &[Place::Array])
}

pub(crate) unsafe fn cuPointerGetAttributes(
    call: &mut Call<'_>,
    count: c_uint,
    attributes: *mut CUpointer_attribute,
    places: *mut *mut c_void,
    address: CUdeviceptr,
) -> Outcome {
    let state = call.state();
    let known = state.heap.find(address, 1).ok().map(|span| span.allocation);
    let known = known.filter(|allocation| allocation.place != Place::Graph);
    let place = known.as_ref().map_or(Place::Pageable, |allocation| allocation.place);
    let (start, len) = known.as_ref().map_or((0, 0), |known| (known.address(), known.len()));
    let id = known.as_ref().map_or(0, |known| known.id);
    let owner = known.map(|allocation| &state.devices[allocation.device]);
    let memory_type = match place {
        Place::Pageable => CUmemorytype(0),
        Place::Pinned | Place::Mapped => CUmemorytype::CU_MEMORYTYPE_HOST,
        _ => CUmemorytype::CU_MEMORYTYPE_DEVICE,
    };
    for index in 0..count as usize {
        // SAFETY: both lists have `count` entries, and each place has its attribute's type.
        unsafe {
            let out = places.add(index).read();
            match attributes.add(index).read() {
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE => {
                    out.cast::<CUmemorytype>().write(memory_type)
                }
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED => {
                    out.cast::<c_uint>().write((place == Place::Managed).into())
                }
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => {
                    out.cast::<usize>().write((place == Place::Pool).into())
                }
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => {
                    out.cast::<u64>().write(start)
                }
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER => {
                    out.cast::<u64>().write(if place == Place::Pageable { 0 } else { address })
                }
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID => out.cast::<u64>().write(id),
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE => {
                    out.cast::<usize>().write(len)
                }
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => {
                    out.cast::<i32>().write(owner.map_or(-2, |owner| owner.ordinal as i32))
                }
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT => {
                    let owner = owner.filter(|_| place != Place::Pool);
                    out.cast::<CUcontext>()
                        .write(owner.map_or(ptr::null_mut(), |o| o.context.handle()))
                }
                other => {
                    return Err(Failure::Misuse(format!("attribute {} is not simulated", other.0)));
                }
            }
        }
    }
    Ok(())
}

/// Graph memory is not cached here.
pub(crate) fn cuDeviceGraphMemTrim(_: &mut Call<'_>, _: CUdevice) -> Outcome {
    Ok(())
}

/// Every attribute is the memory that launches have mapped now.
pub(crate) unsafe fn cuDeviceGetGraphMemAttribute(
    call: &mut Call<'_>,
    _: CUdevice,
    _: CUgraphMem_attribute,
    out: *mut c_void,
) -> Outcome {
    // SAFETY: each attribute is a `u64`.
    unsafe { out.cast::<u64>().write(call.state().heap.mapped_graph_bytes() as u64) };
    Ok(())
}
