//! Waiting, with a limit, for the work that a context's streams have.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{in_flight::Fence, position::Position};
use crate::{context::Context, effects::access::Patience};

/// Time enough for a stream with no work to pass a new event.
pub(crate) const GLANCE: Duration = Duration::from_micros(200);

/// The work that some streams had at one moment.
pub(crate) struct Drain {
    ours: Vec<Position>,
    shared: Vec<Arc<Fence>>,
    pub(crate) since: Instant,
}

impl Drain {
    /// This library's work, but for a submission that is under way.
    pub(crate) fn of(context: &Context) -> Self {
        let ours = context.streams().busy.list().iter().map(Position::at_end).collect();
        Self { ours, shared: Vec::new(), since: Instant::now() }
    }

    /// Adds other libraries' work, on the default stream and on each shared one that any thread can
    /// reach.
    pub(crate) fn with_shared(mut self, context: &Context) -> Self {
        let shared = context.streams().shared.list();
        let reachable = shared.iter().filter(|queue| !queue.kind.is_implicit());
        let fences = reachable.map(|queue| context.enter_relaxed(|driver| queue.record(driver)));
        // One that is being captured takes none.
        self.shared.extend(fences.chain([context.fence_default_stream()]).flatten());
        self
    }

    pub(crate) fn is_over(&mut self) -> bool {
        self.ours.retain(|end| !end.is_over());
        self.shared.retain(|fence| matches!(fence.reach(Patience::Poll), Ok(false)));
        self.ours.is_empty() && self.shared.is_empty()
    }
}
