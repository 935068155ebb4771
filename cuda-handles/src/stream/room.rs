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

/// The submissions that are not known to have finished, in order.
#[derive(Default)]
pub(super) struct Room {
    /// Each as often as it takes entries.
    entries: VecDeque<Seq>,
    launches: VecDeque<Seq>,
}

/// Why a stream has no room.
#[derive(Clone, Copy)]
pub(super) struct Shortfall {
    /// The work that must finish first.
    pub(super) needed: Seq,
    /// Later work, to ask about first. If that has finished, the next submissions need not ask.
    pub(super) ample: Seq,
}

#[cold]
fn shortfall(list: &mut VecDeque<Seq>, most: usize, done: Seq) -> Option<Shortfall> {
    list.drain(..list.partition_point(|&seq| seq <= done));
    let excess = list.len().checked_sub(most + 1)?;
    Some(Shortfall { needed: list[excess], ample: list[list.len() / 2] })
}

impl Room {
    #[inline]
    pub(super) fn shortfall(&mut self, load: Load, done: impl Fn() -> Seq) -> Option<Shortfall> {
        let most = ENTRIES - load.entries();
        if self.entries.len() > most
            && let Some(shortfall) = shortfall(&mut self.entries, most, done())
        {
            return Some(shortfall);
        }
        if load == Load::Launch && self.launches.len() >= LAUNCHES {
            return shortfall(&mut self.launches, LAUNCHES - 1, done());
        }
        None
    }

    #[inline]
    pub(super) fn take(&mut self, load: Load, seq: Seq) {
        (0..load.entries()).for_each(|_| self.entries.push_back(seq));
        if load == Load::Launch {
            self.launches.push_back(seq);
        }
    }

    /// The latest launch of a graph with user objects.
    #[inline]
    pub(super) fn last_launch(&self) -> Seq {
        self.launches.back().copied().unwrap_or_default()
    }
}
