//! How much more a stream takes before the driver would block the caller.
//!
//! A thread that the driver blocks holds up other threads, and holds the stream's lock. So the
//! library keeps count, and waits for room itself.

use std::collections::VecDeque;

use crate::effects::access::Seq;

/// How many entries a stream holds.
const ENTRIES: u64 = 1021;

/// How many launches of graphs with user objects it holds.
const LAUNCHES: u64 = 28;

/// What a submission takes of a stream's room.
#[derive(Clone, Copy)]
pub(crate) enum Load {
    /// This many kernels, copies or other calls. An event's record and a wait for one count as
    /// none.
    Calls(u64),
    /// The launch of a graph with user objects.
    Launch,
    /// The launch of a graph without them.
    BareLaunch,
}

impl Load {
    /// The entries of `calls` and a launch, up to all that a stream has.
    pub(super) fn launch_after(calls: usize) -> Self {
        Self::Calls((calls as u64).saturating_add(Self::BareLaunch.tally().entries).min(ENTRIES))
    }

    #[inline]
    pub(super) fn is_launch(self) -> bool {
        matches!(self, Self::Launch | Self::BareLaunch)
    }

    #[inline]
    fn tally(self) -> Tally {
        match self {
            Self::Calls(entries) => Tally { entries, launches: 0 },
            Self::Launch => Tally { entries: 3, launches: 1 },
            Self::BareLaunch => Tally { entries: 3, launches: 0 },
        }
    }
}

/// A count against each of a stream's two limits.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Tally {
    entries: u64,
    launches: u64,
}

impl Tally {
    #[inline]
    fn plus(self, other: Self) -> Self {
        Self { entries: self.entries + other.entries, launches: self.launches + other.launches }
    }

    #[inline]
    fn minus(self, other: Self) -> Self {
        Self { entries: self.entries - other.entries, launches: self.launches - other.launches }
    }

    #[inline]
    fn fits(self) -> bool {
        self.entries <= ENTRIES && self.launches <= LAUNCHES
    }
}

/// The host learns of progress only at fences and waits, so a submission just counts, and those
/// mark the count.
#[derive(Default)]
pub(super) struct Room {
    /// What all submissions so far have taken.
    taken: Tally,
    /// What those that are known to have finished have given back.
    freed: Tally,
    /// What was taken up to later submissions, in order.
    marks: VecDeque<(Seq, Tally)>,
    /// The latest launch of a graph.
    pub(super) last_launch: Seq,
    /// The latest of one with user objects.
    pub(super) last_retaining: Seq,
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
    /// `progress` gives the last submission that has finished, and the last of all.
    #[inline(always)]
    pub(super) fn shortfall(
        &mut self,
        load: Load,
        progress: impl FnOnce() -> (Seq, Seq),
    ) -> Option<Shortfall> {
        let wanted = self.taken.plus(load.tally());
        if wanted.minus(self.freed).fits() { None } else { self.shortfall_of(wanted, progress()) }
    }

    #[cold]
    fn shortfall_of(&mut self, wanted: Tally, (done, last): (Seq, Seq)) -> Option<Shortfall> {
        let finished = self.marks.partition_point(|&(seq, _)| seq <= done);
        self.freed = self.marks.drain(..finished).next_back().map_or(self.freed, |(_, sum)| sum);
        if wanted.minus(self.freed).fits() {
            return None;
        }
        let at = |index| self.marks.get(index).map_or(last, |&(seq, _)| seq);
        let needed = self.marks.partition_point(|&(_, sum)| !wanted.minus(sum).fits());
        Some(Shortfall { needed: at(needed), ample: at(needed.max(self.marks.len() / 2)) })
    }

    #[inline(always)]
    pub(super) fn take(&mut self, load: Load, seq: Seq) {
        self.taken = self.taken.plus(load.tally());
        match load {
            Load::Launch => (self.last_launch, self.last_retaining) = (seq, seq),
            Load::BareLaunch => self.last_launch = seq,
            Load::Calls(_) => {}
        }
    }

    /// Notes that the host may learn of the end of `last`, which is the latest submission.
    pub(super) fn mark(&mut self, last: Seq) {
        if self.taken != self.marks.back().map_or(self.freed, |&(_, sum)| sum) {
            self.marks.push_back((last, self.taken));
        }
    }
}
