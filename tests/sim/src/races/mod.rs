//! Finds conflicting accesses that nothing orders.
//!
//! Work declares each access just before it makes it, so whatever is ordered before it is in the
//! [`History`] already. Two accesses of one graph launch are compared by its [`Dependencies`], and any others
//! by the later one's [`Clock`].
//!
//! Every structure here is bounded. One that is full forgets an access or assumes an order, so it can hide a
//! race and never invents one.

mod clock;
mod dependencies;
mod history;
mod report;
mod tracker;

use std::sync::{Arc, OnceLock};

pub(crate) use self::{
    dependencies::Dependencies,
    history::{Actor, History, Mode},
    tracker::Tracker,
};
use crate::id::Id;

/// The work that is ordered before some point, by stream.
pub(crate) type Clock = clock::Clock<Id>;

/// The clock at the end of a stream's item, once that has run.
pub(crate) type Stamp = Arc<OnceLock<Clock>>;

#[derive(Default)]
pub(crate) struct Races {
    /// The latest tick. Each piece of work takes the next at its first access.
    now: u64,
    /// What any thread has seen finished. Threads can tell each other without the driver, so they share it.
    pub(crate) host: Clock,
    pub(crate) reports: report::Reports,
}

impl Races {
    /// The host has seen that this item is finished.
    pub(crate) fn see(&mut self, stamp: &Stamp) {
        stamp.get().inspect(|clock| self.host.join(clock));
    }

    /// The host has waited for a whole device.
    pub(crate) fn see_all(&mut self) {
        self.host.raise_floor(self.now);
    }
}
