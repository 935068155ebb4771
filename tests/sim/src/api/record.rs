//! Checks the parameters of a launch, a copy or a fill, and records them as work.

use std::{ffi::c_void, slice};

use cuda_sys::*;

use crate::{
    call::Call,
    kernel::Launch,
    memory::{Miss, Place, Span},
    objects::{Failure, INVALID_VALUE, Outcome},
    work::{HostFn, Work},
};

pub(super) const MAX_THREADS: u32 = 1024;
pub(super) const MAX_SHARED_BYTES: u32 = 48 << 10;

fn freed(address: u64) -> Failure {
    Failure::Misuse(format!("the memory at {address:#x} was freed"))
}

pub(super) fn span(call: &mut Call<'_>, address: u64, len: usize) -> Outcome<Span> {
    match call.state().heap.find(address, len) {
        Ok(_) if len == 0 => Err(INVALID_VALUE),
        Ok(span) => call.expect_current(span.allocation.device).map(|()| span),
        Err(Miss::Freed) => Err(freed(address)),
        Err(Miss::Outside) => Err(INVALID_VALUE),
    }
}

/// # Safety
/// `params` and `extra` are as `cuLaunchKernel` takes them.
pub(super) unsafe fn kernel(
    call: &mut Call<'_>,
    function: CUfunction,
    shape: [[u32; 3]; 2],
    shared_bytes: u32,
    params: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Outcome<Work> {
    let owner = call.state().functions.device_of(function)?;
    call.expect_current(owner)?;
    let limits = [i32::MAX as u32, 65_535, 65_535, MAX_THREADS, MAX_THREADS, 64];
    let in_range =
        shape.as_flattened().iter().zip(limits).all(|(n, limit)| (1..=limit).contains(n));
    if !in_range
        || shape[1].iter().product::<u32>() > MAX_THREADS
        || shared_bytes > MAX_SHARED_BYTES
    {
        return Err(INVALID_VALUE);
    }

    let state = call.state();
    let function = state.functions.get(function)?;
    let mut args = vec![0; function.params.last().map_or(0, |last| last.end)];
    // SAFETY: the caller's promise.
    unsafe {
        match (params.is_null(), extra.is_null()) {
            (true, true) if args.is_empty() => {}
            (false, true) => {
                for (index, range) in function.params.iter().enumerate() {
                    args[range.clone()]
                        .as_mut_ptr()
                        .copy_from(params.add(index).read().cast(), range.len());
                }
            }
            (true, false) => match *slice::from_raw_parts(extra, 4) {
                [CU_LAUNCH_PARAM_BUFFER_POINTER, bytes, CU_LAUNCH_PARAM_BUFFER_SIZE, size]
                    if size.cast::<usize>().read() == args.len() =>
                {
                    args.as_mut_ptr().copy_from(bytes.cast(), args.len());
                }
                _ => return Err(INVALID_VALUE),
            },
            _ => return Err(INVALID_VALUE),
        }
    }

    // Any aligned word may be a pointer.
    let mut pointees = Vec::new();
    for word in args.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)) {
        match state.heap.find(word, 1) {
            Ok(span) => pointees.push(span.allocation),
            // An empty slice may point just past the end of its allocation.
            Err(Miss::Freed) if state.heap.find(word, 0).is_err() => return Err(freed(word)),
            Err(_) => {}
        }
    }
    let name = function.name.clone();
    let body = state.bodies.get(&*name).cloned().ok_or_else(|| {
        Failure::Misuse(format!("kernel `{name}` has no body; give it one with `define_kernel`"))
    })?;
    let launch = Launch { name, body, shape, params: function.params.clone(), args };
    Ok(Work::Kernel { launch, module: function.module.clone(), pointees })
}

pub(super) fn copy(call: &mut Call<'_>, to: u64, from: u64, len: usize) -> Outcome<Work> {
    let (from, to) = (span(call, from, len)?, span(call, to, len)?);
    if (from.allocation.place, to.allocation.place) == (Place::Pinned, Place::Pinned) {
        return Err(Failure::Misuse(
            "a copy from host to host, which blocks, is not simulated".into(),
        ));
    }
    Ok(Work::Copy { from, to })
}

pub(super) fn fill(call: &mut Call<'_>, to: u64, pattern: &[u8], count: usize) -> Outcome<Work> {
    let len = count.checked_mul(pattern.len()).filter(|_| to.is_multiple_of(pattern.len() as u64));
    Ok(Work::Store { to: span(call, to, len.ok_or(INVALID_VALUE)?)?, pattern: pattern.to_vec() })
}

pub(super) fn host(function: CUhostFn, data: *mut c_void) -> Outcome<HostFn> {
    Ok(HostFn(function.ok_or(INVALID_VALUE)?, data))
}

fn copy_node(call: &mut Call<'_>, params: &CUDA_MEMCPY3D) -> Outcome<Work> {
    let mut operand = |kind, host: *const c_void, device| {
        let (address, place) = match kind {
            CUmemorytype::CU_MEMORYTYPE_HOST => (host.addr() as u64, Place::Pinned),
            CUmemorytype::CU_MEMORYTYPE_DEVICE => (device, Place::Device),
            _ => return Err(Failure::Misuse("that type of operand is not simulated".into())),
        };
        if span(call, address, 1)?.allocation.place == place {
            Ok(address)
        } else {
            Err(INVALID_VALUE)
        }
    };
    let from = operand(params.srcMemoryType, params.srcHost, params.srcDevice)?;
    let to = operand(params.dstMemoryType, params.dstHost, params.dstDevice)?;
    if (params.Height, params.Depth, params.srcXInBytes, params.dstXInBytes) != (1, 1, 0, 0) {
        return Err(Failure::Misuse("a pitched or offset copy is not simulated".into()));
    }
    copy(call, to, from, params.WidthInBytes)
}

/// # Safety
/// `params` is as `cuGraphAddNode` takes it.
pub(super) unsafe fn node(
    call: &mut Call<'_>,
    params: Option<&mut CUgraphNodeParams>,
) -> Outcome<Work> {
    let params = params.ok_or(INVALID_VALUE)?;
    let fields = &params.__bindgen_anon_1;
    // SAFETY: the type says which member is set, and the caller vouches for its pointers.
    unsafe {
        match params.type_ {
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL => {
                let k = &fields.kernel;
                let shape =
                    [[k.gridDimX, k.gridDimY, k.gridDimZ], [k.blockDimX, k.blockDimY, k.blockDimZ]];
                kernel(call, k.func, shape, k.sharedMemBytes, k.kernelParams, k.extra)
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY => {
                copy_node(call, &fields.memcpy.copyParams)
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET if fields.memset.height == 1 => {
                let set = &fields.memset;
                let size = Some(set.elementSize as usize).filter(|size| [1, 2, 4].contains(size));
                fill(
                    call,
                    set.dst,
                    &set.value.to_le_bytes()[..size.ok_or(INVALID_VALUE)?],
                    set.width,
                )
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_HOST => {
                host(fields.host.fn_, fields.host.userData).map(Work::Host)
            }
            _ => Err(Failure::Misuse("that type of node is not simulated".into())),
        }
    }
}
