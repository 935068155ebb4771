//! How much more a stream takes before the driver would block the caller.
//!
//! A thread that the driver blocks holds up other threads, and holds the stream's lock. So the library
//! keeps count, and waits for room itself.

use std::collections::VecDeque;

use crate::access::Seq;

/// How many entries a stream holds.
const ENTRIES: usize = 1021;

/// How many launches of graphs with user objects it holds.
const LAUNCHES: usize = 28;

/// What a submission takes of a stream's room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Load {
    /// An event's record, a wait for one, or no work at all.
    None,
    /// This many kernels, copies or other calls.
    Entries(usize),
    /// The launch of a graph with user objects.
    Launch,
}

impl Load {
    #[inline]
    fn amount(self) -> Amount {
        match self {
            Self::None => Amount::default(),
            Self::Entries(entries) => Amount { entries, launches: 0 },
            Self::Launch => Amount { entries: 3, launches: 1 },
        }
    }
}

/// A count against each of a stream's two limits.
#[derive(Clone, Copy, Default)]
struct Amount {
    entries: usize,
    launches: usize,
}

impl Amount {
    #[inline]
    fn plus(self, other: Self) -> Self {
        Self { entries: self.entries + other.entries, launches: self.launches + other.launches }
    }

    fn minus(self, other: Self) -> Self {
        Self { entries: self.entries - other.entries, launches: self.launches - other.launches }
    }

    #[inline]
    fn fits(self) -> bool {
        self.entries <= ENTRIES && self.launches <= LAUNCHES
    }
}

#[derive(Default)]
pub(super) struct Room {
    /// The submissions that are not known to have finished, in order.
    queued: VecDeque<(Seq, Amount)>,
    /// Their sum.
    taken: Amount,
    /// The latest launch of a graph with user objects.
    pub(super) last_launch: Seq,
}

/// Why a stream has no room.
#[derive(Clone, Copy)]
pub(super) struct Shortfall {
    /// The work that must finish first.
    pub(super) needed: Seq,
    /// Later work, to ask about first. If that has finished, the next submissions need not ask.
    pub(super) ample: Seq,
}

impl Room {
    #[inline(always)]
    pub(super) fn shortfall(&mut self, load: Load, done: Seq) -> Option<Shortfall> {
        let wanted = load.amount();
        if self.taken.plus(wanted).fits() { None } else { self.shortfall_of(wanted, done) }
    }

    #[cold]
    fn shortfall_of(&mut self, wanted: Amount, done: Seq) -> Option<Shortfall> {
        let finished = self.queued.drain(..self.queued.partition_point(|&(seq, _)| seq <= done));
        self.taken = finished.fold(self.taken, |taken, (_, amount)| taken.minus(amount));
        let mut left = Some(self.taken.plus(wanted)).filter(|left| !left.fits())?;
        let &(needed, _) = self.queued.iter().find(|&&(_, amount)| {
            left = left.minus(amount);
            left.fits()
        })?;
        Some(Shortfall { needed, ample: needed.max(self.queued[self.queued.len() / 2].0) })
    }

    #[inline(always)]
    pub(super) fn take(&mut self, load: Load, seq: Seq) {
        if load != Load::None {
            self.queued.push_back((seq, load.amount()));
            self.taken = self.taken.plus(load.amount());
        }
        if load == Load::Launch {
            self.last_launch = seq;
        }
    }

    /// Forgets all submissions, which have finished.
    #[inline]
    pub(super) fn clear(&mut self) {
        self.queued.clear();
        self.taken = Amount::default();
    }
}
