//! Streams, events and host functions.

use std::{
    collections::VecDeque,
    ffi::{c_uint, c_void},
    sync::{Arc, OnceLock},
    time::Instant,
};

use cuda_sys::*;

use super::{Out, record};
use crate::{
    call::Call,
    objects::{Event, Failure, Graph, Id, Item, Mark, Outcome, Stream},
    state::Capture,
    work::Work,
};

const NOT_READY: Failure = Failure::Code(CUresult::CUDA_ERROR_NOT_READY);

pub(crate) fn cuStreamCreate(call: &mut Call<'_>, out: Out<CUstream>, flags: c_uint) -> Outcome {
    let (device, is_blocking) =
        (call.device, flags & CUstream_flags::CU_STREAM_NON_BLOCKING.0 == 0);
    out.set(
        call.state()
            .streams
            .insert(device, Stream { is_blocking, submitted: 0, owning_launches: VecDeque::new() })
            .handle(),
    )
}

pub(crate) fn cuStreamDestroy(call: &mut Call<'_>, stream: CUstream) -> Outcome {
    call.state().streams.remove(stream).map(drop)
}

pub(crate) fn cuStreamSynchronize(call: &mut Call<'_>, stream: CUstream) -> Outcome {
    let count = call.state().streams.get(stream)?.submitted;
    call.wait(&[Mark { stream: stream.into(), count }])
}

fn mark_of(call: &mut Call<'_>, event: CUevent) -> Outcome<Option<Mark>> {
    Ok(call.state().events.get(event)?.record.as_ref().map(|&(mark, _)| mark))
}

pub(crate) fn cuStreamWaitEvent(
    call: &mut Call<'_>,
    stream: CUstream,
    event: CUevent,
    _flags: c_uint,
) -> Outcome {
    let after = mark_of(call, event)?;
    call.enqueue(stream, Item { after, ..Item::default() }).map(drop)
}

pub(crate) fn cuLaunchHostFunc(
    call: &mut Call<'_>,
    stream: CUstream,
    function: CUhostFn,
    data: *mut c_void,
) -> Outcome {
    call.enqueue(stream, Work::Host(record::host(function, data)?)).map(drop)
}

pub(crate) fn cuStreamBeginCapture(
    call: &mut Call<'_>,
    stream: CUstream,
    mode: CUstreamCaptureMode,
) -> Outcome {
    let state = call.state();
    let is_global = mode == CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    if state.streams.get(stream)?.is_blocking || !is_global || state.capture.is_some() {
        let what = "only one global capture of a non-blocking stream is simulated";
        return Err(Failure::Misuse(what.into()));
    }
    state.capture = Some(Capture { stream: stream.into(), is_valid: true });
    Ok(())
}

pub(crate) fn cuStreamEndCapture(
    call: &mut Call<'_>,
    stream: CUstream,
    out: Out<CUgraph>,
) -> Outcome {
    let device = call.device;
    let state = call.state();
    match state.capture.take_if(|capture| capture.stream == Id::from(stream)) {
        Some(Capture { is_valid: true, .. }) => {
            out.set(state.graphs.insert(device, Graph::default()).handle())
        }
        Some(_) => Err(Failure::Code(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)),
        None => Err(Failure::Code(CUresult::CUDA_ERROR_ILLEGAL_STATE)),
    }
}

pub(crate) fn cuEventCreate(call: &mut Call<'_>, out: Out<CUevent>, flags: c_uint) -> Outcome {
    let (device, is_timed) = (call.device, flags & CUevent_flags::CU_EVENT_DISABLE_TIMING.0 == 0);
    out.set(call.state().events.insert(device, Event { is_timed, record: None }).handle())
}

pub(crate) fn cuEventDestroy(call: &mut Call<'_>, event: CUevent) -> Outcome {
    call.state().events.remove(event).map(drop)
}

pub(crate) fn cuEventRecord(call: &mut Call<'_>, event: CUevent, stream: CUstream) -> Outcome {
    let owner = call.state().events.device_of(event)?;
    call.expect_current(owner)?;
    let time = Arc::new(OnceLock::new());
    let mark = call.enqueue(stream, Item { finished_at: Some(time.clone()), ..Item::default() })?;
    call.state().events.get(event)?.record = Some((mark, time));
    Ok(())
}

pub(crate) fn cuEventQuery(call: &mut Call<'_>, event: CUevent) -> Outcome {
    let mark = mark_of(call, event)?;
    if mark.is_none_or(|mark| call.state().has_reached(mark)) { Ok(()) } else { Err(NOT_READY) }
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
        match call.state().events.get(event)? {
            Event { is_timed: true, record: Some((_, time)) } => {
                time.get().copied().ok_or(NOT_READY)
            }
            _ => Err(Failure::Code(CUresult::CUDA_ERROR_INVALID_HANDLE)),
        }
    };
    let (start, end) = (time(start)?, time(end)?);
    out.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}
