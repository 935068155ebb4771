//! Beginning, inspecting and ending a capture.

use std::{
    collections::{HashMap, HashSet},
    ffi::c_uint,
    ptr, slice, thread,
};

use cuda_sys::{CUstreamCaptureStatus as Status, *};

use super::Out;
use crate::{
    call::Call,
    capture::{Capture, INVALIDATED},
    graph::{Given, Graph},
    id::Id,
    objects::{Failure, INVALID_VALUE, Outcome},
    state::State,
};

const ILLEGAL_STATE: Failure = Failure::Code(CUresult::CUDA_ERROR_ILLEGAL_STATE);

pub(crate) fn cuStreamBeginCapture(
    call: &mut Call<'_>,
    stream: CUstream,
    mode: CUstreamCaptureMode,
) -> Outcome {
    begin(call.state(), stream.into(), mode, None)
}

pub(crate) unsafe fn cuStreamBeginCaptureToGraph(
    call: &mut Call<'_>,
    stream: CUstream,
    graph: CUgraph,
    nodes: *const CUgraphNode,
    edge_data: *const CUgraphEdgeData,
    count: usize,
    mode: CUstreamCaptureMode,
) -> Outcome {
    let state = call.state();
    if state.graphs.get(graph)?.is_borrowed || !edge_data.is_null() || count != 1 {
        return Err(Failure::Misuse(
            "only a capture behind one node of an outermost graph is simulated".into(),
        ));
    }
    // SAFETY: the list has one entry.
    let node = Id::from(unsafe { nodes.read() });
    if state.nodes.get(node)?.graph != graph.into() {
        return Err(INVALID_VALUE);
    }
    begin(state, stream.into(), mode, Some((graph.into(), node)))
}

/// Without a `place`, the work goes into a new graph.
fn begin(
    state: &mut State,
    origin: Id,
    mode: CUstreamCaptureMode,
    place: Option<(Id, Id)>,
) -> Outcome {
    let device = state.streams.device_of(origin)?;
    if state.is_default_stream(origin) {
        return Err(Failure::Code(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
    }
    if state.capture_of(origin).is_some() {
        return Err(ILLEGAL_STATE);
    }
    let graph =
        place.map_or_else(|| state.graphs.insert(device, Graph::default()), |(graph, _)| graph);
    state.graphs.get(graph)?.is_borrowed = true;
    let after = Vec::from_iter(place.map(|(_, node)| node));
    let (streams, thread) = (HashMap::from([(origin, after)]), thread::current().id());
    let (recorded, lent) = (Vec::new(), Given(Default::default()));
    state.captures.push(Capture {
        graph,
        origin,
        mode,
        thread,
        is_valid: true,
        streams,
        recorded,
        lent,
    });
    Ok(())
}

fn is_joined(state: &mut State, capture: &Capture) -> Outcome<bool> {
    let (mut pending, mut reached) = (capture.streams[&capture.origin].clone(), HashSet::new());
    while let Some(node) = pending.pop() {
        if reached.insert(node) {
            pending.extend(state.nodes.get(node)?.after.iter().map(|&(from, _)| from));
        }
    }
    Ok(capture.recorded.iter().all(|node| reached.contains(node)))
}

pub(crate) fn cuStreamEndCapture(
    call: &mut Call<'_>,
    stream: CUstream,
    out: Out<CUgraph>,
) -> Outcome {
    let state = call.state();
    let position = state.captures.iter().position(|capture| capture.origin == Id::from(stream));
    let capture = state.captures.remove(position.ok_or(ILLEGAL_STATE)?);
    let is_relaxed = capture.mode == CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    let failure = if !capture.is_valid {
        INVALIDATED
    } else if !is_relaxed && capture.thread != thread::current().id() {
        Failure::Code(CUresult::CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)
    } else if !is_joined(state, &capture)? {
        Failure::Code(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
    } else {
        state.graphs.get(capture.graph)?.is_borrowed = false;
        return out.set(capture.graph.handle());
    };
    let released = state.destroy_graph(capture.graph)?;
    call.release(&released).and(out.set(ptr::null_mut())).and(Err(failure))
}

fn status(capture: Option<&Capture>) -> Status {
    match capture {
        None => Status::CU_STREAM_CAPTURE_STATUS_NONE,
        Some(Capture { is_valid: true, .. }) => Status::CU_STREAM_CAPTURE_STATUS_ACTIVE,
        Some(_) => Status::CU_STREAM_CAPTURE_STATUS_INVALIDATED,
    }
}

pub(crate) fn cuStreamIsCapturing(
    call: &mut Call<'_>,
    stream: CUstream,
    out: Out<Status>,
) -> Outcome {
    let state = call.state();
    state.streams.get(stream)?;
    if state.blocking_capture(stream).is_some() {
        return Err(Failure::Code(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT));
    }
    out.set(status(state.capture_of(stream).as_deref()))
}

pub(crate) fn cuStreamGetCaptureInfo(
    call: &mut Call<'_>,
    stream: CUstream,
    out: Out<Status>,
    id: Out<u64>,
    graph: Out<CUgraph>,
    nodes: Out<*const CUgraphNode>,
    edge_data: Out<*const CUgraphEdgeData>,
    count: Out<usize>,
) -> Outcome {
    cuStreamIsCapturing(call, stream, out)?;
    if let Some(capture) = call.state().capture_of(stream).filter(|capture| capture.is_valid) {
        let after: Vec<_> =
            capture.streams[&stream.into()].iter().map(|node| node.handle()).collect();
        let data = vec![CUgraphEdgeData::default(); after.len()];
        // Each of these is optional.
        let _ =
            (id.set(capture.graph.handle::<()>().addr() as u64), graph.set(capture.graph.handle()));
        let _ = (nodes.set(after.as_ptr()), edge_data.set(data.as_ptr()), count.set(after.len()));
        capture.lent = Given((after, data));
    }
    Ok(())
}

pub(crate) unsafe fn cuStreamUpdateCaptureDependencies(
    call: &mut Call<'_>,
    stream: CUstream,
    nodes: *mut CUgraphNode,
    edge_data: *const CUgraphEdgeData,
    count: usize,
    flags: c_uint,
) -> Outcome {
    let set = CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES.0;
    if flags != set || !edge_data.is_null() || count == 0 {
        return Err(Failure::Misuse("only setting ordinary dependencies is simulated".into()));
    }
    // SAFETY: the list has `count` entries.
    let after: Vec<_> =
        unsafe { slice::from_raw_parts(nodes, count) }.iter().map(|&n| Id::from(n)).collect();
    let state = call.state();
    let graphs =
        after.iter().map(|&node| Ok(state.nodes.get(node)?.graph)).collect::<Outcome<Vec<_>>>()?;
    let capture = state.capture_of(stream).ok_or(ILLEGAL_STATE)?;
    if !capture.is_valid {
        return Err(INVALIDATED);
    }
    if graphs.iter().any(|&graph| graph != capture.graph) {
        return Err(INVALID_VALUE);
    }
    capture.streams.insert(stream.into(), after);
    Ok(())
}
