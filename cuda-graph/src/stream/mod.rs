//! Streams, which run operations at once, and their captures.
#![allow(unsafe_code)]

pub(crate) mod capture;
mod event;
mod recording;
mod splice;

use std::iter;

use cuda_handles::{self as handles, Completion, Custody, HostEffects, Result, sys::CUstream};

pub(crate) use self::splice::splice;
use crate::{
    base::error::outside_its_graph,
    device::{context::Context, event::Event},
    op::{Action, EventRecord, EventWait, Hold, Operation, OperationBox, OperationData, Priority},
    strided::plan::Side,
};

/// A queue of work that the device runs in order. It holds what its work uses until that work has
/// finished, even if the stream is dropped or forgotten.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// let stream = Stream::new(&context)?;
/// let x = DeviceBuffer::<u32>::zeroed(&context, 2)?;
/// stream.submit(Fill::new(&x, 7)?)?;
/// drop(x); // the stream holds it
/// stream.synchronize()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Full streams
/// A stream has room for 1,021 operations, or for 340 unfinished launches of a
/// [`Replay`](crate::Replay), or for 28 of an [`Executable`](crate::Executable). A replay with
/// a block that is not imported counts as an executable.
///
/// Past that, a call waits for earlier work to end. It holds no lock meanwhile, so other threads go
/// on. [`Executable::try_launch`](crate::Executable::try_launch) and
/// [`Replay::try_launch`](crate::Replay::try_launch) give `false` instead of waiting, and
/// [`has_room`](Self::has_room) asks beforehand.
#[derive(Clone, Debug)]
pub struct Stream {
    handle: handles::Stream,
    context: Context,
}

impl Stream {
    /// A stream that takes turns with the default stream, as CUDA's streams do by default.
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self::of(context, handles::Stream::new(context.handle())?))
    }

    /// A stream that is independent of the default stream.
    pub fn non_blocking(context: &Context) -> Result<Self> {
        Ok(Self::of(context, handles::Stream::non_blocking(context.handle())?))
    }

    /// A [non-blocking](Self::non_blocking) stream whose kernels start before those of a lower
    /// priority. The priority goes to each of its kernels that has none of [its
    /// own](crate::Launch::priority), also to those that are captured on it.
    pub fn with_priority(context: &Context, priority: Priority) -> Result<Self> {
        Ok(Self::of(context, handles::Stream::with_priority(context.handle(), priority.0)?))
    }

    /// Wraps another library's stream, so that this library can queue work on it, capture it, and
    /// wait for it before a read. If the call fails, the stream stays the caller's.
    ///
    /// Two special handles can only be [borrowed](Custody::Borrowed), and cost an event for each
    /// submission:
    ///
    /// - Null or `CU_STREAM_LEGACY` is the default stream, which cannot be captured.
    /// - `CU_STREAM_PER_THREAD` is the calling thread's own stream. Other threads can wait for its
    ///   completions, and get [`WrongThread`](crate::ErrorKind::WrongThread) for all else.
    ///
    /// # Safety
    /// `raw` is one of those two, or a stream of the context's driver. If it is borrowed, it lives
    /// as long as the owner. If it is adopted, nothing else destroys it.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUstream,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self::of(context, unsafe { handles::Stream::from_raw(context.handle(), raw, custody) }?))
    }

    /// One of the staging ring's, for the copies in which the host has this side.
    pub(crate) fn of_ring(context: &Context, host: Side) -> Result<Self> {
        Ok(Self::of(context, context.ring().stream(context.handle(), host)?.clone()))
    }

    fn of(context: &Context, handle: handles::Stream) -> Self {
        Self { handle, context: context.clone() }
    }

    /// The priority that the device has given the stream.
    pub fn priority(&self) -> Priority {
        Priority(self.handle.priority())
    }

    /// Whether an operation or a launch would be queued now, without waiting for a [full
    /// stream](Self#full-streams).
    pub fn has_room(&self) -> Result<bool> {
        self.handle.has_room()
    }

    /// Queues an operation, and returns without waiting for it to run.
    ///
    /// While the stream is part of a [`Capture`](crate::Capture), the operation becomes a node of
    /// that graph instead. A stream that another library is capturing takes operations too, and
    /// that library's graph then holds their owners. Pinned memory and host callbacks are refused
    /// there, since its launches could not guard them.
    #[inline]
    pub fn submit(&self, operation: impl Into<Operation>) -> Result<()> {
        self.submit_lowered(operation.into().0)
    }

    fn submit_lowered(&self, mut operation: OperationBox) -> Result<()> {
        // Eager launches are bound by the host, and every instruction here shows in their rate. So
        // the common case is kept short and in one piece.
        if operation.is_unusual() || self.handle.context().has_captures() {
            return self.submit_unusual(operation);
        }
        // SAFETY: it has no effects, and uses nothing of a graph.
        let submitted = unsafe { self.enqueue(&mut operation, []) };
        submitted.map_err(|error| operation.blame(error, "submit"))
    }

    #[inline(never)]
    fn submit_unusual(&self, operation: OperationBox) -> Result<()> {
        if self.handle.context().has_captures()
            && let Some(session) = recording::session_for(&self.handle, &operation)?
        {
            return session.submit(&self.handle, operation).map(drop);
        }
        self.submit_now(Operation(operation))
    }

    /// Never makes a node of ours. A capturing stream refuses work on pinned memory and host
    /// callbacks.
    pub(crate) fn submit_now(&self, Operation(mut operation): Operation) -> Result<()> {
        if operation.uses.allocations().next().is_some() {
            return Err(operation.blame(outside_its_graph("a graph allocation"), "submit"));
        }
        if let Some(label) = operation.uses.conditions().next().map(|id| &id.label) {
            let error = outside_its_graph(format_args!("condition `{label}`"));
            return Err(operation.blame(error, "submit"));
        }
        if let Action::Record(event) | Action::Wait(event) = operation.action {
            // SAFETY: the operation holds the event, which is checked to be of this context.
            let queue = |()| unsafe {
                match operation.action {
                    Action::Record(_) => self.handle.record_raw(event.0),
                    _ => self.handle.wait_for_raw(event.0),
                }
            };
            let queued = operation.check(self.handle.context()).and_then(queue);
            let owners = operation.uses.owners().cloned();
            let held = queued.and_then(|()| self.handle.hold(owners));
            return held.map_err(|error| operation.blame(error, "submit"));
        }
        if let Action::Host(callback) = &mut operation.action {
            // So that its failure is this stream's alone. The effects keep it alive.
            *callback = callback.separate();
        }
        let effects = operation.effects(&operation.label);
        // SAFETY: these are its effects, and the checks above have refused all that belongs to a
        // graph.
        let submitted = unsafe { self.enqueue(&mut operation, effects.as_slice()) };
        submitted.map_err(|error| operation.blame(error, "submit"))
    }

    /// # Safety
    /// `effects` are those of the operation, which uses nothing of a graph. Their type gives each
    /// caller its own copy of this code.
    #[inline(always)]
    unsafe fn enqueue(
        &self,
        operation: &mut OperationData,
        effects: impl AsRef<[HostEffects]>,
    ) -> Result<()> {
        operation.check(self.handle.context())?;
        let operands = iter::from_fn(|| operation.uses.holds.pop().map(Hold::into_operand));
        // SAFETY: the operation is of this context, and these are its owners and effects.
        unsafe {
            self.handle.submit_declared(operands, effects.as_ref(), |driver, stream| {
                operation.action.enqueue(driver, stream)
            })
        }
    }

    /// Makes `event` stand for the work queued so far, by submitting an [`EventRecord`].
    pub fn record(&self, event: &Event) -> Result<()> {
        self.submit(EventRecord::new(event))
    }

    /// Makes later work on this stream wait for what `event` stands for now. The host does not
    /// wait.
    ///
    /// If a capture that is under way has recorded the event, this stream joins that capture, and
    /// the wait becomes an edge. Otherwise this submits an [`EventWait`].
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        if self.handle.context().has_captures() && recording::follow(&self.handle, event.id())? {
            return Ok(());
        }
        self.submit(EventWait::new(event))
    }

    /// Marks the end of the work queued so far, other libraries' too, to be waited for or awaited
    /// later.
    pub fn completion(&self) -> Result<Completion> {
        self.handle.completion()
    }

    /// Blocks until the work queued so far has finished.
    ///
    /// # Errors
    /// A device fault, or a failure of a host callback in that work that no wait has reported yet.
    pub fn synchronize(&self) -> Result<()> {
        self.handle.synchronize()
    }

    /// The context that the stream belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The stream in the layer below. Its `as_raw` lends the raw handle, which is valid while this
    /// exists.
    ///
    /// Nothing is held for the work that another library queues on that handle. But a
    /// [`completion`](Self::completion) covers such work, and reads and guards of
    /// [lent](crate::Buffer::address) memory wait for it.
    #[inline]
    pub fn handle(&self) -> &handles::Stream {
        &self.handle
    }
}
