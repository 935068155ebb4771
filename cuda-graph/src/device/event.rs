//! Events, which order and time work across streams.
#![allow(unsafe_code)]

use std::time::Duration;

use cuda_handles::{self as handles, Custody, Result, sys::CUevent};

use super::context::Context;

/// A point in the device's work, which the host or other streams can wait for, or time.
///
/// [`Stream::record`](crate::Stream::record) sets it in a stream, and an
/// [`EventRecord`](crate::EventRecord) in a graph sets it at each launch. Until then it counts as
/// done.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// # let x = DeviceBuffer::<u32>::zeroed(&context, 2)?;
/// let (start, end) = (Event::timed(&context)?, Event::timed(&context)?);
/// stream.record(&start)?;
/// stream.submit(Fill::new(&x, 7)?)?;
/// stream.record(&end)?;
/// end.wait()?;
/// println!("the fill took {:?}", end.elapsed_since(&start)?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Event(handles::Event);

/// Tells an event, of any library, from all others that are alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EventId(pub(crate) usize);

impl EventId {
    pub(crate) fn of(raw: CUevent) -> Self {
        Self(raw.addr())
    }
}

impl Event {
    /// An event that keeps no time, which is the cheaper kind.
    pub fn new(context: &Context) -> Result<Self> {
        handles::Event::new(context.handle()).map(Self)
    }

    /// An event for [`elapsed_since`](Self::elapsed_since).
    pub fn timed(context: &Context) -> Result<Self> {
        handles::Event::timed(context.handle()).map(Self)
    }

    /// Wraps another library's event. If the call fails, the event stays the caller's.
    ///
    /// # Safety
    /// `raw` is an event of `context`. If it is borrowed, it lives as long as the owner. If it is
    /// adopted, nothing else destroys it.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUevent,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { handles::Event::from_raw(context.handle(), raw, custody) }.map(Self)
    }

    /// The device's time from `earlier` to this event, or zero if that came later. Both must be
    /// [`timed`](Self::timed), recorded and done.
    pub fn elapsed_since(&self, earlier: &Event) -> Result<Duration> {
        self.0.elapsed_since(&earlier.0)
    }

    /// How [`NodeParams`](crate::NodeParams) name this event.
    pub fn id(&self) -> EventId {
        EventId::of(self.0.as_raw())
    }

    /// The event in the layer below. Its `as_raw` lends the raw handle, which is valid while this
    /// exists.
    pub fn handle(&self) -> &handles::Event {
        &self.0
    }
}
