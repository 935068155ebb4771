//! Access and copies between contexts.

use std::ffi::{c_int, c_uint};

use cuda_sys::*;

use super::{
    Out,
    device::{index, live},
    record,
};
use crate::{
    call::Call,
    memory::Place,
    objects::{Failure, INVALID_VALUE, Outcome},
    work::{Rows, Work},
};

fn are_peers(call: &Call<'_>, a: usize, b: usize) -> bool {
    a != b && call.shared.options.peers
}

pub(crate) fn cuDeviceCanAccessPeer(
    call: &mut Call<'_>,
    out: Out<c_int>,
    device: CUdevice,
    peer: CUdevice,
) -> Outcome {
    let (device, peer) = (index(call, device)?, index(call, peer)?);
    out.set(are_peers(call, device, peer).into())
}

pub(crate) fn cuCtxEnablePeerAccess(call: &mut Call<'_>, peer: CUcontext, _: c_uint) -> Outcome {
    let (current, peer) = (call.device, live(call.state(), peer)?);
    let [ours, theirs] = [current, peer].map(|context| call.state().devices[context].ordinal);
    if !are_peers(call, ours, theirs) {
        return Err(Failure::Code(CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED));
    }
    let is_new = call.state().devices[current].peers.insert(peer);
    is_new.then_some(()).ok_or(Failure::Code(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED))
}

pub(crate) fn cuMemPoolGetAccess(
    call: &mut Call<'_>,
    out: Out<CUmemAccess_flags>,
    pool: CUmemoryPool,
    location: Option<&mut CUmemLocation>,
) -> Outcome {
    let device = index(call, location.ok_or(INVALID_VALUE)?.id)?;
    out.set(match call.state().pools.get(pool)?.open_to.contains(&device) {
        true => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        false => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE,
    })
}

/// Only giving one device all access is simulated.
pub(crate) fn cuMemPoolSetAccess(
    call: &mut Call<'_>,
    pool: CUmemoryPool,
    access: Option<&CUmemAccessDesc>,
    _count: usize,
) -> Outcome {
    let device = index(call, access.ok_or(INVALID_VALUE)?.location.id)?;
    let owner = call.state().pools.device_of(pool)?;
    let ordinal = call.state().devices[owner].ordinal;
    if !are_peers(call, device, ordinal) {
        return Err(Failure::Code(CUresult::CUDA_ERROR_INVALID_DEVICE));
    }
    call.state().pools.get(pool)?.open_to.insert(device);
    Ok(())
}

pub(crate) fn cuMemcpyPeerAsync(
    call: &mut Call<'_>,
    to: CUdeviceptr,
    to_context: CUcontext,
    from: CUdeviceptr,
    from_context: CUcontext,
    len: usize,
    stream: CUstream,
) -> Outcome {
    if call.state().capture_of(stream).is_some() {
        return Err(Failure::Code(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
    }
    let mut span = |address, context| {
        let span = record::span_of_any_context(call, address, len)?;
        let is_there = span.allocation.device == live(call.state(), context)?;
        (is_there && span.allocation.place != Place::Pinned).then_some(span).ok_or(INVALID_VALUE)
    };
    let spans = [span(from, from_context)?, span(to, to_context)?];
    call.enqueue(stream, Work::Copy { spans, rows: [Rows::one(len), Rows::one(len)] }).map(drop)
}
