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
    fn entries(self) -> usize {
        match self {
            Self::None => 0,
            Self::Entries(count) => count,
            Self::Launch => 3,
        }
    }
}

/// One of a stream's two limits.
#[derive(Default)]
struct Tally {
    /// The submissions that are not known to have finished, in order, with what each takes.
    list: VecDeque<(Seq, usize)>,
    taken: usize,
}

#[derive(Default)]
pub(super) struct Room {
    entries: Tally,
    launches: Tally,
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

impl Tally {
    #[inline]
    fn take(&mut self, seq: Seq, count: usize) {
        self.list.push_back((seq, count));
        self.taken += count;
    }

    #[cold]
    fn shortfall(&mut self, most: usize, done: Seq) -> Option<Shortfall> {
        let finished = self.list.drain(..self.list.partition_point(|&(seq, _)| seq <= done));
        self.taken -= finished.map(|(_, count)| count).sum::<usize>();
        let mut excess = self.taken.checked_sub(most).filter(|&excess| excess > 0)?;
        let &(needed, _) = self.list.iter().find(|(_, count)| {
            excess = excess.saturating_sub(*count);
            excess == 0
        })?;
        Some(Shortfall { needed, ample: self.list[self.list.len() / 2].0 })
    }
}

impl Room {
    #[inline(always)]
    pub(super) fn shortfall(&mut self, load: Load, done: impl Fn() -> Seq) -> Option<Shortfall> {
        let most = ENTRIES - load.entries();
        if self.entries.taken > most
            && let Some(shortfall) = self.entries.shortfall(most, done())
        {
            return Some(shortfall);
        }
        if load == Load::Launch && self.launches.taken >= LAUNCHES {
            return self.launches.shortfall(LAUNCHES - 1, done());
        }
        None
    }

    #[inline(always)]
    pub(super) fn take(&mut self, load: Load, seq: Seq) {
        if load != Load::None {
            self.entries.take(seq, load.entries());
        }
        if load == Load::Launch {
            self.launches.take(seq, 1);
            self.last_launch = seq;
        }
    }

    /// Forgets all submissions, which have finished.
    #[inline]
    pub(super) fn clear(&mut self) {
        for tally in [&mut self.entries, &mut self.launches] {
            tally.list.clear();
            tally.taken = 0;
        }
    }
}
