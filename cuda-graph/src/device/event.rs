//! Events, which order and time work across streams.
#![allow(unsafe_code)]

use std::time::Duration;

use cuda_handles::{self as handles, Custody, Result, sys::CUevent};

use super::context::Context;

/// A point in a stream, set by [`Stream::record`](crate::Stream::record), or in a graph, set at each
/// launch by an [`EventRecord`](crate::EventRecord). Until then it counts as done.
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

    /// Another library's event.
    ///
    /// # Safety
    /// As for [`handles::Event::from_raw`].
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

    /// The event in the layer below, which lends the raw one.
    pub fn handle(&self) -> &handles::Event {
        &self.0
    }
}
