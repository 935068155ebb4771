//! What calls do while a capture is under way: become nodes, or invalidate it.

use std::thread;

use cuda_sys::{CUresult, CUstream, CUstreamCaptureMode as Mode};

use crate::{
    call::Call,
    capture::{Capture, INVALIDATED},
    graph::{Attributes, Op},
    id::Id,
    objects::{Item, Outcome},
    state::State,
};

/// With this many kernels unfinished on a stream, the next launch blocks.
const MAX_KERNELS: usize = 1021;

impl State {
    pub(crate) fn capture_of(&mut self, stream: impl Into<Id>) -> Option<&mut Capture> {
        let stream = stream.into();
        self.captures.iter_mut().find(|capture| capture.streams.contains_key(&stream))
    }

    /// For a call that no capture can record.
    pub(crate) fn expect_not_capturing(&mut self, stream: CUstream) -> Outcome {
        let code = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        self.capture_of(stream).map_or(Ok(()), |capture| Err(capture.invalidate(code)))
    }

    /// For a call that is unsafe during a capture, as far as the modes say.
    pub(crate) fn expect_no_capture(&mut self) -> Outcome {
        let ours = self.thread().capture_mode.unwrap_or(Mode::CU_STREAM_CAPTURE_MODE_GLOBAL);
        let forbids = |capture: &&mut Capture| match (ours, capture.mode) {
            (Mode::CU_STREAM_CAPTURE_MODE_RELAXED, _)
            | (_, Mode::CU_STREAM_CAPTURE_MODE_RELAXED) => false,
            (Mode::CU_STREAM_CAPTURE_MODE_GLOBAL, Mode::CU_STREAM_CAPTURE_MODE_GLOBAL) => true,
            _ => capture.thread == thread::current().id(),
        };
        let code = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        let failures =
            self.captures.iter_mut().filter(forbids).map(|capture| capture.invalidate(code));
        failures.reduce(|first, _| first).map_or(Ok(()), Err)
    }

    /// If `stream` is a default stream, a capture that makes it unusable.
    pub(crate) fn blocking_capture(&mut self, stream: CUstream) -> Option<&mut Capture> {
        let device =
            self.streams.device_of(stream).ok().filter(|_| self.is_default_stream(stream))?;
        let streams = &mut self.streams;
        let mut is_blocking = |&stream: &Id| {
            streams.device_of(stream).is_ok_and(|its| its == device)
                && streams.get(stream).is_ok_and(|stream| stream.is_blocking)
        };
        self.captures.iter_mut().find(|capture| capture.streams.keys().any(&mut is_blocking))
    }
}

impl Call<'_> {
    /// Runs `op` on `stream`, or adds it to that stream's capture.
    pub(crate) fn submit(
        &mut self,
        stream: CUstream,
        op: Op,
        mut attributes: Attributes,
    ) -> Outcome {
        let state = self.state();
        let Some(capture) = state.capture_of(stream) else {
            let is_kernel = matches!(op, Op::Kernel(_));
            let kernels = &mut state.streams.get(stream)?.kernels;
            if is_kernel && kernels.len() >= MAX_KERNELS {
                let oldest = kernels.pop_front();
                self.stall(oldest.as_slice())?;
            }
            let item = op.work(attributes).map(Item::from).unwrap_or_default();
            let mark = self.enqueue(stream, item)?;
            self.state().streams.get(stream)?.kernels.extend(is_kernel.then_some(mark));
            return Ok(());
        };
        if !capture.is_valid {
            return Err(INVALIDATED);
        }
        let after = capture.streams[&stream.into()].iter().map(|&from| (from, [0; 2])).collect();
        let graph = capture.graph;
        if matches!(op, Op::Kernel(_)) && attributes.priority == 0 {
            attributes.priority = state.streams.get(stream)?.priority;
        }
        let node = state.add_node(graph, op, after)?;
        state.nodes.get(node)?.attributes = attributes;
        let capture = state.capture_of(stream).ok_or(INVALIDATED)?;
        capture.streams.insert(stream.into(), vec![node]);
        capture.recorded.push(node);
        Ok(())
    }
}
