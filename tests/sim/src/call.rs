//! What every driver call goes through: counting, injected failures, and reports of misuse.

use std::{
    any::Any,
    ptr,
    sync::{Arc, MutexGuard},
    thread,
};

use cuda_sys::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUresult, CUstream};

use crate::{
    id::Id,
    objects::{Backlog, Failure, Item, Mark, Outcome, Stream},
    run,
    state::{Shared, State},
    work::{self, HostFn},
};

/// What a function asks of the calling thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Needs {
    Nothing,
    /// A current context that has not faulted. Without one, the real driver can crash.
    Context,
    /// That, and relaxed mode if a capture is under way.
    NoCapture,
}

pub(crate) struct Call<'a> {
    pub(crate) shared: &'a Arc<Shared>,
    /// Of the current context, for a function that needs one.
    pub(crate) device: usize,
    function: &'static str,
    state: Option<MutexGuard<'a, State>>,
    /// Destructors to run on this thread before the call returns.
    due: Vec<HostFn>,
}

pub(crate) fn dispatch(
    shared: &Arc<Shared>,
    function: &'static str,
    needs: Needs,
    body: &mut dyn FnMut(&mut Call<'_>) -> Outcome,
) -> CUresult {
    let mut call = Call { shared, device: 0, function, state: None, due: Vec::new() };
    let code = match call.admit(function, needs).and_then(|()| body(&mut call)) {
        Ok(()) => CUresult::CUDA_SUCCESS,
        Err(Failure::Code(code)) => code,
        Err(Failure::Misuse(what)) => {
            call.state().violations.push(format!("{function}: {what}"));
            CUresult::CUDA_ERROR_NOT_PERMITTED
        }
    };
    if ![CUresult::CUDA_SUCCESS, CUresult::CUDA_ERROR_NOT_READY].contains(&code) {
        call.state().failed.insert(function);
    }
    drop(call.state);
    call.due.into_iter().for_each(HostFn::call);
    code
}

impl Call<'_> {
    pub(crate) fn state(&mut self) -> &mut State {
        self.state.get_or_insert_with(|| self.shared.lock())
    }

    fn admit(&mut self, function: &'static str, needs: Needs) -> Outcome {
        let state = self.state();
        *state.calls.entry(function).or_default() += 1;
        if work::in_callback() {
            return Err(Failure::Misuse("called from a host callback or a destructor".into()));
        }
        if let Some(code) = state.strike(function) {
            if code.is_device_fault() {
                self.fault(code);
            }
            return Err(Failure::Code(code));
        }
        if needs == Needs::Nothing {
            return Ok(());
        }
        let device =
            state.thread().contexts.last().copied().filter(|&d| state.devices[d].retains > 0);
        if needs == Needs::NoCapture {
            state.expect_no_capture()?;
        }
        self.device = device.ok_or_else(|| Failure::Misuse("no live context is current".into()))?;
        self.health()
    }

    /// Callers release memory once they hear of a fault, so no work may touch any after this.
    fn fault(&mut self, code: CUresult) {
        self.state().devices.iter_mut().for_each(|device| _ = device.fault.get_or_insert(code));
        self.state = None;
        self.state =
            Some(self.shared.lock_when(|state| state.devices.iter().all(|d| d.running == 0)));
    }

    fn health(&mut self) -> Outcome {
        let device = self.device;
        self.state().devices[device].fault.map_or(Ok(()), |code| Err(Failure::Code(code)))
    }

    /// Refuses an object of the device `owner`, unless its context is the current one.
    pub(crate) fn expect_current(&self, owner: usize) -> Outcome {
        if owner == self.device {
            return Ok(());
        }
        Err(Failure::Misuse("an argument belongs to a context that is not current".into()))
    }

    pub(crate) fn enqueue(&mut self, stream: CUstream, item: impl Into<Item>) -> Outcome<Mark> {
        self.expect_default_usable(stream)?;
        let owner = self.state().streams.device_of(stream)?;
        self.expect_current(owner)?;
        run::enqueue(self.shared, self.state(), stream, item.into())
    }

    /// If `argument` names the default or the per-thread stream, the stream that it stands for now.
    pub(crate) fn resolve<A: 'static>(&mut self, mut argument: A) -> A {
        if let Some(stream) = (&mut argument as &mut dyn Any).downcast_mut::<CUstream>()
            && [ptr::null_mut(), CU_STREAM_LEGACY, CU_STREAM_PER_THREAD].contains(stream)
        {
            let (device, thread) = (self.device, thread::current().id());
            let State { implicit_streams, streams, .. } = self.state();
            let known = implicit_streams
                .entry((device, (*stream == CU_STREAM_PER_THREAD).then_some(thread)));
            *stream = known.or_insert_with(|| streams.insert(device, Stream::new(true))).handle();
        }
        argument
    }

    /// Any use of the default stream spoils the capture of a blocking stream.
    pub(crate) fn expect_default_usable(&mut self, stream: CUstream) -> Outcome {
        let capture = self.state().blocking_capture(stream);
        capture.map_or(Ok(()), |c| Err(c.invalidate(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)))
    }

    pub(crate) fn release(&mut self, user_objects: &[Id]) -> Outcome {
        let state = self.state.get_or_insert_with(|| self.shared.lock());
        state.release(user_objects, &mut self.due)
    }

    /// For a call that makes or destroys `graph` or a copy of it. The driver lists a graph's copies
    /// without a lock, so this lets other threads in, and reports one that overlaps.
    pub(crate) fn change_lineage(&mut self, graph: Id) -> Outcome {
        let state = self.state();
        let original = state.graphs.get(graph).ok().and_then(|graph| graph.original);
        let lists = [graph, original.unwrap_or(graph)];
        if lists.iter().any(|list| state.lineages.contains(list)) {
            return Err(Failure::Misuse(
                "another thread is copying or destroying a related graph".into(),
            ));
        }
        state.lineages.extend(lists);
        self.state = None;
        thread::yield_now();
        self.state().lineages.retain(|list| !lists.contains(list));
        Ok(())
    }

    /// Blocks until all of `marks` are reached, and reports a fault.
    pub(crate) fn wait(&mut self, marks: &[Mark]) -> Outcome {
        self.state = None;
        self.state =
            Some(self.shared.lock_when(|state| marks.iter().all(|mark| state.has_reached(mark))));
        marks.iter().for_each(|mark| self.state().races.see(&mark.stamp));
        self.health()
    }

    /// As [`wait`](Self::wait), for a call that stops other threads while it waits.
    pub(crate) fn stall(&mut self, marks: &[Mark]) -> Outcome {
        let (function, state) = (self.function, self.state());
        if !marks.iter().all(|mark| state.has_reached(mark)) {
            state.stalls.push(function);
        }
        self.wait(marks)
    }

    /// The end of the work on each of the device's streams, or on those that are blocking.
    pub(crate) fn ends(&mut self, only_blocking: bool) -> Vec<Mark> {
        let device = self.device;
        (self.state().backlogs.values())
            .filter(|backlog| backlog.device == device && (backlog.is_blocking || !only_blocking))
            .map(|backlog| backlog.end.clone())
            .collect()
    }

    /// Waits for the work that the device has now, on any stream.
    pub(crate) fn wait_for_device(&mut self) -> Outcome {
        let (marks, device) = (self.ends(false), self.device);
        let has_work = |it: &Backlog| it.device == device && it.finished < it.work_end;
        if self.state().backlogs.values().any(has_work) {
            self.stall(&marks)?;
        } else {
            self.wait(&marks)?;
        }
        self.state().races.see_all();
        Ok(())
    }
}
