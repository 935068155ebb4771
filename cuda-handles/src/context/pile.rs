//! A context's leftovers, and how far they have passed their share of the budget.

use std::{
    any::Any,
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    Context,
    usage::{Charge, Size},
};
use crate::base::error::Result;

/// How long after the pile has passed its limit those who would add to it stop waiting. The work
/// that keeps it from being released may be waiting for them.
const BACK_PRESSURE: Duration = Duration::from_secs(2);

/// If it then grows by its limit once more, they wait until it has been full for this long, and are
/// refused.
const PATIENCE: Duration = Duration::from_secs(10);

/// An object that nothing uses any more.
pub(crate) trait Release: Any + Send {
    /// For messages.
    fn name(&self) -> &'static str;

    /// Whether the driver stops other threads' launches while it waits.
    fn stalls_launches(&self) -> bool {
        true
    }

    /// After a success this is dropped. After a failure it may be tried again.
    fn release(&mut self, context: &Context) -> Result<()>;
}

pub(super) struct Leftover {
    pub(super) object: Box<dyn Release>,
    /// All that it keeps from being released.
    pub(super) size: Size,
    pub(super) _charge: Charge,
}

struct Full {
    since: Instant,
    /// When the back-pressure ended. What was dropped until then had been in use, however large it
    /// is.
    size: Size,
}

/// What a thread that would add to the pile has to do.
pub(super) enum Admission {
    Go,
    Wait(Duration),
    Refuse,
}

#[derive(Default)]
pub(super) struct Pile {
    /// The oldest first.
    leftovers: VecDeque<Leftover>,
    size: Size,
    full: Option<Full>,
    /// Whether a call that has failed is waiting for them.
    pub(super) is_wanted: bool,
    pub(super) is_watched: bool,
    /// When the pause that is under way will be given up. Nobody is refused before that.
    pub(super) pause_ends: Option<Instant>,
}

impl Pile {
    pub(super) fn len(&self) -> usize {
        self.leftovers.len()
    }

    /// Those of the fuller side.
    pub(super) fn bytes(&self) -> usize {
        self.size.most()
    }

    pub(super) fn push(&mut self, leftover: Leftover) {
        self.size = self.size.plus(leftover.size);
        self.leftovers.push_back(leftover);
    }

    fn remove(&mut self, index: usize) -> Option<Leftover> {
        let leftover = self.leftovers.remove(index)?;
        self.size = self.size.minus(leftover.size);
        Some(leftover)
    }

    pub(super) fn take_oldest(
        &mut self,
        is_wanted: impl Fn(&Leftover) -> bool,
    ) -> Option<Leftover> {
        self.remove(self.leftovers.iter().position(is_wanted)?)
    }

    pub(super) fn take_newest(
        &mut self,
        is_wanted: impl Fn(&Leftover) -> bool,
    ) -> Option<Leftover> {
        self.remove(self.leftovers.iter().rposition(is_wanted)?)
    }

    /// Notes whether it is past `limit`, and returns that.
    pub(super) fn measure(&mut self, limit: usize) -> bool {
        let size = self.size;
        if size.most() <= limit {
            self.full = None;
            return false;
        }
        let full = self.full.get_or_insert_with(|| Full { since: Instant::now(), size });
        if full.since.elapsed() < BACK_PRESSURE {
            full.size = size;
        }
        true
    }

    /// A release has got through, so the next is worth waiting for.
    pub(super) fn note_release(&mut self) {
        self.full = None;
    }

    pub(super) fn admission(&mut self, limit: usize) -> Admission {
        self.measure(limit);
        let Some(full) = &self.full else { return Admission::Go };
        let is_overfull = self.size.minus(full.size).most() > limit;
        let end = match is_overfull {
            true => (full.since + PATIENCE).max(self.pause_ends.unwrap_or(full.since)),
            false => full.since + BACK_PRESSURE,
        };
        match end.checked_duration_since(Instant::now()) {
            Some(left) => Admission::Wait(left),
            None if is_overfull => Admission::Refuse,
            None => Admission::Go,
        }
    }
}
