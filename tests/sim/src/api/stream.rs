//! Streams, events and host functions.

use std::{
    ffi::{c_int, c_uint, c_void},
    sync::{Arc, OnceLock},
    time::Instant,
};

use cuda_sys::*;

use super::{Out, record};
use crate::{
    call::Call,
    capture::INVALIDATED,
    graph::Op,
    memory::Span,
    objects::{Event, Failure, INVALID_VALUE, Item, Mark, Outcome, Stream},
    state::State,
    work::Work,
};

const NOT_READY: Failure = Failure::Code(CUresult::CUDA_ERROR_NOT_READY);

/// The driver counts downwards.
const HIGHEST_PRIORITY: c_int = -5;

pub(crate) fn cuStreamCreate(call: &mut Call<'_>, out: Out<CUstream>, flags: c_uint) -> Outcome {
    cuStreamCreateWithPriority(call, out, flags, 0)
}

pub(crate) fn cuStreamCreateWithPriority(
    call: &mut Call<'_>,
    out: Out<CUstream>,
    flags: c_uint,
    priority: c_int,
) -> Outcome {
    let (device, is_blocking) =
        (call.device, flags & CUstream_flags::CU_STREAM_NON_BLOCKING.0 == 0);
    let stream =
        Stream { priority: priority.clamp(HIGHEST_PRIORITY, 0), ..Stream::new(is_blocking) };
    out.set(call.state().streams.insert(device, stream).handle())
}

pub(crate) fn cuStreamGetPriority(
    call: &mut Call<'_>,
    stream: CUstream,
    out: Out<c_int>,
) -> Outcome {
    out.set(call.state().streams.get(stream)?.priority)
}

fn word(call: &mut Call<'_>, address: CUdeviceptr, flags: c_uint) -> Outcome<Span> {
    if flags != 0 {
        return Err(Failure::Misuse("that flag is not simulated".into()));
    }
    if address.is_multiple_of(4) { record::span(call, address, 4) } else { Err(INVALID_VALUE) }
}

pub(crate) fn cuStreamWriteValue32(
    call: &mut Call<'_>,
    stream: CUstream,
    address: CUdeviceptr,
    value: u32,
    flags: c_uint,
) -> Outcome {
    let word = word(call, address, flags)?;
    call.enqueue(stream, Work::Signal(word, value)).map(drop)
}

pub(crate) fn cuStreamWaitValue32(
    call: &mut Call<'_>,
    stream: CUstream,
    address: CUdeviceptr,
    value: u32,
    flags: c_uint,
) -> Outcome {
    let word = word(call, address, flags)?;
    call.enqueue(stream, Work::Await(word, value)).map(drop)
}

pub(crate) fn cuStreamGetCtx(
    call: &mut Call<'_>,
    stream: CUstream,
    out: Out<CUcontext>,
) -> Outcome {
    let state = call.state();
    out.set(state.devices[state.streams.device_of(stream)?].context.handle())
}

pub(crate) fn cuStreamDestroy(call: &mut Call<'_>, stream: CUstream) -> Outcome {
    if call.state().capture_of(stream).is_some() {
        return Err(Failure::Misuse("the stream is being captured".into()));
    }
    if call.state().implicit_streams.values().any(|&implicit| implicit == stream.into()) {
        return Err(Failure::Misuse("a default stream cannot be destroyed".into()));
    }
    call.state().streams.remove(stream).map(drop)
}

/// The end of a stream's work. The default stream's includes that of all blocking streams.
fn ends_of(call: &mut Call<'_>, stream: CUstream) -> Outcome<Vec<Mark>> {
    call.expect_default_usable(stream)?;
    let mut marks = Vec::new();
    if call.state().is_default_stream(stream) {
        marks = call.ends(true);
        // The streams without a backlog have no end to wait for, but the host learns of their work too.
        let device = call.device;
        let stamp = Arc::new(call.state().devices[device].blocking_work.clone().into());
        marks.push(Mark { stream: stream.into(), count: 0, stamp });
    }
    call.state().expect_not_capturing(stream)?;
    marks.push(call.state().streams.get(stream)?.end(stream.into()));
    Ok(marks)
}

pub(crate) fn cuStreamQuery(call: &mut Call<'_>, stream: CUstream) -> Outcome {
    let marks = ends_of(call, stream)?;
    if call.state().query(&marks) { Ok(()) } else { Err(NOT_READY) }
}

pub(crate) fn cuStreamSynchronize(call: &mut Call<'_>, stream: CUstream) -> Outcome {
    let marks = ends_of(call, stream)?;
    call.state().streams.get(stream)?.waiters += 1;
    let waited = call.wait(&marks);
    call.state().streams.get(stream)?.waiters -= 1;
    waited
}

/// An event that was last recorded in a capture is of no use outside it.
fn mark_of(call: &mut Call<'_>, event: CUevent) -> Outcome<Option<Mark>> {
    let state = call.state();
    let event = state.events.get(event)?;
    if let Some((graph, _)) = event.captured {
        let capture = state.captures.iter_mut().find(|capture| capture.graph == graph);
        return Err(
            capture.map_or(INVALID_VALUE, |c| c.invalidate(CUresult::CUDA_ERROR_CAPTURED_EVENT))
        );
    }
    Ok(event.record.as_ref().map(|(mark, _)| mark.clone()))
}

pub(super) fn queue_wait(call: &mut Call<'_>, event: CUevent, stream: CUstream) -> Outcome {
    let after = Vec::from_iter(mark_of(call, event)?);
    call.enqueue(stream, Item { after, ..Item::default() }).map(drop)
}

pub(crate) fn cuStreamWaitEvent(
    call: &mut Call<'_>,
    stream: CUstream,
    event: CUevent,
    _flags: c_uint,
) -> Outcome {
    let state = call.state();
    state.streams.get(stream)?;
    let captured = state.events.get(event)?.captured.clone();
    let captured = captured.filter(|(graph, _)| state.captures.iter().any(|c| c.graph == *graph));
    match (state.capture_of(stream), &captured) {
        (None, None) => return queue_wait(call, event, stream),
        (Some(ours), None) => {
            return Err(ours.invalidate(CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION));
        }
        (Some(ours), Some((graph, _))) if ours.graph != *graph => {
            return Err(ours.invalidate(CUresult::CUDA_ERROR_STREAM_CAPTURE_MERGE));
        }
        _ => {}
    }
    let (graph, nodes) = captured.ok_or(INVALID_VALUE)?;
    let capture =
        state.captures.iter_mut().find(|c| c.graph == graph && c.is_valid).ok_or(INVALIDATED)?;
    let after = capture.streams.entry(stream.into()).or_default();
    after.retain(|node| !nodes.contains(node));
    after.extend(nodes);
    Ok(())
}

pub(crate) fn cuLaunchHostFunc(
    call: &mut Call<'_>,
    stream: CUstream,
    function: CUhostFn,
    data: *mut c_void,
) -> Outcome {
    call.submit(stream, Op::Host(record::host(function, data)?), Default::default())
}

pub(crate) fn cuEventCreate(call: &mut Call<'_>, out: Out<CUevent>, flags: c_uint) -> Outcome {
    let (device, is_timed) = (call.device, flags & CUevent_flags::CU_EVENT_DISABLE_TIMING.0 == 0);
    out.set(
        call.state()
            .events
            .insert(device, Event { is_timed, record: None, captured: None })
            .handle(),
    )
}

pub(crate) fn cuEventDestroy(call: &mut Call<'_>, event: CUevent) -> Outcome {
    call.state().events.remove(event).map(drop)
}

pub(crate) fn cuEventRecord(call: &mut Call<'_>, event: CUevent, stream: CUstream) -> Outcome {
    let owner = call.state().events.device_of(event)?;
    call.expect_current(owner)?;
    let state = call.state();
    let Some(capture) = state.capture_of(stream) else { return queue_record(call, event, stream) };
    let captured =
        capture.is_valid.then(|| (capture.graph, capture.streams[&stream.into()].clone()));
    state.events.get(event)?.captured = Some(captured.ok_or(INVALIDATED)?);
    Ok(())
}

pub(super) fn queue_record(call: &mut Call<'_>, event: CUevent, stream: CUstream) -> Outcome {
    let time = Arc::new(OnceLock::new());
    let mark = call.enqueue(stream, Item { finished_at: Some(time.clone()), ..Item::default() })?;
    let event = call.state().events.get(event)?;
    (event.record, event.captured) = (Some((mark, time)), None);
    Ok(())
}

pub(crate) fn cuEventQuery(call: &mut Call<'_>, event: CUevent) -> Outcome {
    let mark = mark_of(call, event)?;
    if call.state().query(mark.as_slice()) { Ok(()) } else { Err(NOT_READY) }
}

pub(crate) fn cuEventSynchronize(call: &mut Call<'_>, event: CUevent) -> Outcome {
    let mark = mark_of(call, event)?;
    call.wait(mark.as_slice())
}

pub(crate) fn cuEventElapsedTime(
    call: &mut Call<'_>,
    out: Out<f32>,
    start: CUevent,
    end: CUevent,
) -> Outcome {
    let mut time = |event| -> Outcome<Instant> {
        let State { events, races, .. } = call.state();
        match events.get(event)? {
            Event { is_timed: true, record: Some((mark, time)), captured: None } => {
                time.get().copied().ok_or(NOT_READY).inspect(|_| races.see(&mark.stamp))
            }
            _ => Err(Failure::Code(CUresult::CUDA_ERROR_INVALID_HANDLE)),
        }
    };
    let (start, end) = (time(start)?, time(end)?);
    out.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}
