//! Streams that own their unfinished work.
#![allow(unsafe_code)]

mod capture;
mod completion;
mod drain;
mod failures;
mod held;
mod host_access;
mod in_flight;
mod kind;
mod position;
mod queue;
mod raw;
mod registry;
mod relay;
mod room;
mod sleepers;
mod span_log;
mod submit;
mod wakers;
mod watch;

use std::{cell::Cell, ptr, sync::Arc};

use cuda_sys::{CUevent, CUstream, CUstream_flags, Driver};

pub use self::{
    capture::{ActiveCapture, CaptureMode, CapturePoint},
    completion::Completion,
    host_access::HostAccess,
    relay::{Rounds, Tickets},
};
pub(crate) use self::{
    drain::{Drain, GLANCE},
    host_access::DefaultLauncher,
    in_flight::Fence,
    position::Position,
    registry::Streams,
    room::Load,
    submit::{InCapture, Submission},
};
use self::{failures::pass_on, in_flight::Open, kind::Kind, queue::Queue};
use crate::{
    base::{
        error::{Error, Result},
        stream_id::StreamId,
    },
    context::{Context, ownership::Ownership},
    effects::{EventUse, access::Patience, failure::QueuedRun},
    event::Event,
    ownership::handle::{Closed, Handle, Raw},
};

/// A queue of work on the device, which holds that work's owners until it has finished.
///
/// Dropping or forgetting a stream releases nothing early.
#[derive(Clone, Debug)]
pub struct Stream(Handle<Queue>);

impl Stream {
    /// A stream that takes turns with the default stream, as CUDA's streams do by default.
    pub fn new(context: &Context) -> Result<Self> {
        Self::create(context, CUstream_flags::CU_STREAM_DEFAULT, 0)
    }

    /// A stream that is independent of the default stream.
    pub fn non_blocking(context: &Context) -> Result<Self> {
        Self::create(context, CUstream_flags::CU_STREAM_NON_BLOCKING, 0)
    }

    /// A [non-blocking](Self::non_blocking) stream whose kernels start before those of a lower
    /// priority. That is given in levels above the default, and one that the device lacks counts as
    /// its highest.
    pub fn with_priority(context: &Context, levels: u8) -> Result<Self> {
        Self::create(context, CUstream_flags::CU_STREAM_NON_BLOCKING, -i32::from(levels))
    }

    fn create(context: &Context, flags: CUstream_flags, mut priority: i32) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: both places are valid, and the rollback destroys a stream that nobody else has
        // seen.
        let create = |driver: &Driver| unsafe {
            driver.cuStreamCreateWithPriority(&mut raw, flags.0, priority)?;
            if priority != 0 {
                (driver.cuStreamGetPriority(raw, &mut priority))
                    .inspect_err(|_| drop(driver.cuStreamDestroy(raw)))?;
            }
            Ok(())
        };
        context.enter_relaxed(create).map_err(|error| error.reporting("create a stream"))?;
        Ok(Self::of(context, raw, Kind::Explicit, priority, Ownership::MADE))
    }

    fn of(
        context: &Context,
        raw: CUstream,
        kind: Kind,
        priority: i32,
        ownership: Ownership,
    ) -> Self {
        let (in_flight, is_lent, relay, wakers) = Default::default();
        let (raw, context) = (Raw(raw), context.clone());
        let queue =
            Queue { raw, in_flight, is_lent, kind, priority, relay, wakers, ownership, context };
        Self(Handle::new(queue))
    }

    /// The stream's priority, in levels above the default.
    pub fn priority(&self) -> u8 {
        u8::try_from(-self.0.priority).unwrap_or(0)
    }

    /// The same for its clones, and for no other stream.
    #[doc(hidden)]
    pub fn id(&self) -> StreamId {
        self.0.in_flight.id
    }

    /// Makes `event` stand for the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        (self.context().expect_same(event.context().id(), "the event"))
            // SAFETY: the handle keeps the event alive.
            .and_then(|()| unsafe { self.record_raw(event.as_raw()) })
            .map_err(|error| error.reporting("record an event"))
    }

    /// As [`record`](Self::record), for an event of any library.
    ///
    /// # Safety
    /// `event` is of this context, and is alive until this returns.
    #[doc(hidden)]
    pub unsafe fn record_raw(&self, event: CUevent) -> Result<()> {
        let note = |open: &mut Open| {
            // Once the event is done, a read of what came before it must not wait for what comes
            // after.
            if self.0.in_flight.unfenced(open) > 1 {
                let _ = self.0.fence(self.context().driver(), open);
            }
            pass_on(&self.0, open, EventUse::Record(event.addr()), false);
        };
        // SAFETY: the caller's promise. The driver keeps a destroyed event for queued work.
        unsafe {
            let record = |driver: &Driver, raw| Ok(driver.cuEventRecord(event, raw)?);
            self.submit_then(Submission::of_nothing(InCapture::Record), [], record, note).map(drop)
        }
    }

    /// Makes later work on this stream wait for what `event` stands for now. The host does not
    /// wait. If a capture has recorded the event, this stream joins that.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        (self.context().expect_same(event.context().id(), "the event"))
            // SAFETY: the handle keeps the event alive.
            .and_then(|()| unsafe { self.wait_for_raw(event.as_raw()) })
            .map_err(|error| error.reporting("make a stream wait for an event"))
    }

    /// As [`wait_for`](Self::wait_for), for an event of any library.
    ///
    /// # Safety
    /// `event` is alive until this returns.
    #[doc(hidden)]
    pub unsafe fn wait_for_raw(&self, event: CUevent) -> Result<()> {
        let may_join = self.context().has_captures();
        if may_join {
            self.mark_before_capture()?;
        }
        let has_joined = Cell::new(false);
        let wait = |driver: &Driver, raw| {
            // SAFETY: the caller's promise.
            unsafe { driver.cuStreamWaitEvent(raw, event, 0) }?;
            // The capture that it may have joined need not be one of ours.
            if !matches!(self.0.ask_if_capturing(driver), Ok(false)) {
                has_joined.set(true);
                self.lend();
            }
            Ok(())
        };
        let inherit = |open: &mut Open| {
            if may_join && has_joined.get() {
                let joined = self.0.capture_id(self.context().driver());
                open.before_capture = joined.map(|id| (id, open.fenced));
            }
            pass_on(&self.0, open, EventUse::Wait(event.addr()), false);
        };
        // SAFETY: the driver keeps a destroyed event for queued work.
        unsafe { self.submit_then(Submission::of_nothing(InCapture::Record), [], wait, inherit) }
            .map(drop)
    }

    /// Makes later work on this stream wait for `fence`, and share the failures of `runs`. A
    /// capturing stream refuses.
    fn follow_runs(&self, runs: Vec<Arc<QueuedRun>>, fence: Option<Arc<Fence>>) -> Result<()> {
        let wait = |driver: &Driver, raw| match &fence {
            // SAFETY: the event is alive during the call.
            Some(fence) => Ok(unsafe { driver.cuStreamWaitEvent(raw, fence.as_raw(), 0) }?),
            None => Ok(()),
        };
        let inherit = |open: &mut Open| self.0.in_flight.inherit(open, runs);
        let submission = Submission::of_nothing(InCapture::Refuse("that work is not part of it"));
        // SAFETY: a wait uses nothing afterwards.
        unsafe { self.submit_then(submission, [], wait, inherit) }.map(drop)
    }

    /// Whether anyone is capturing the stream.
    pub fn is_capturing(&self) -> Result<bool> {
        self.context().enter(|driver| self.0.is_capturing(driver))
    }

    /// Marks the end of the work queued so far, other libraries' too, to be waited for later.
    pub fn completion(&self) -> Result<Completion> {
        let mark = || {
            match self.is_lent() {
                true => self.mark_unknown_work(Patience::Wait).map(drop),
                false => self.context().enter(|driver| self.0.expect_not_capturing(driver)),
            }?;
            let end = self.0.in_flight.submitted();
            self.0.fence_now(Patience::Wait).map(|_| Completion::at(self.0.clone(), end))
        };
        mark().map_err(|error: Error| error.reporting("mark a completion"))
    }

    /// Blocks until the work queued so far has finished.
    ///
    /// # Errors
    /// A device fault, or a failure of a host callback in that work that no wait has reported yet.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize().map_err(|error| error.reporting("complete the stream's work"))
    }

    /// The context that the stream belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Destroys the stream now if nothing else holds it and its work has finished, and reports the
    /// driver's error.
    pub fn close(self) -> Result<Closed> {
        self.0.close()
    }
}
