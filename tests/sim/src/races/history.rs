//! The latest accesses to each range of addresses.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use crate::id::Id;

const MAX_SEGMENTS: usize = 1 << 16;
const MAX_READERS: usize = 4;
/// A read leaves the segments as they are, so without a limit each would pay for all of them again.
const MAX_SEGMENTS_PER_READ: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    Write,
    Read,
    /// Like a read, it does not conflict with others of its kind.
    Atomic,
}

impl Mode {
    pub(crate) fn verb(self) -> &'static str {
        match self {
            Self::Write => "writes",
            Self::Read => "reads",
            Self::Atomic => "atomically updates",
        }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Actor {
    Kernel(Arc<str>),
    Copy,
    Fill,
}

/// One run of a piece of work.
pub(super) struct Origin {
    pub(super) actor: Actor,
    pub(super) stream: Id,
    pub(super) tick: u64,
    /// Of a graph's node: its launch, and its position in that.
    pub(super) node: Option<(Id, usize)>,
}

/// Bytes that have had the same accesses: the last write, and reads and atomics since.
#[derive(Clone)]
struct Segment {
    end: u64,
    writer: Option<Arc<Origin>>,
    readers: Vec<(Arc<Origin>, Mode)>,
}

/// An earlier access that is not ordered before the present one, and the bytes that they share.
pub(super) type Conflict = (Arc<Origin>, Mode, Range<u64>);

/// By their starts. They do not overlap.
#[derive(Default)]
pub(crate) struct History(BTreeMap<u64, Segment>);

impl History {
    pub(super) fn access(
        &mut self,
        origin: &Arc<Origin>,
        mode: Mode,
        bytes: Range<u64>,
        is_ordered: impl Fn(&Origin) -> bool,
    ) -> Vec<Conflict> {
        let mut conflicts = Vec::new();
        let mut check = |earlier: &Arc<Origin>, mode, bytes| {
            if !is_ordered(earlier) {
                conflicts.push((earlier.clone(), mode, bytes));
            }
        };
        self.split_around(&bytes);
        if mode == Mode::Write {
            while let Some((start, Segment { end, writer, readers })) = self.take_first(&bytes) {
                writer.iter().for_each(|writer| check(writer, Mode::Write, start..end));
                readers.iter().for_each(|(reader, mode)| check(reader, *mode, start..end));
            }
            let writer = Some(origin.clone());
            self.0.insert(bytes.start, Segment { end: bytes.end, writer, readers: Vec::new() });
        } else {
            let (mut gaps, mut next, mut end) = (Vec::new(), bytes.start, bytes.end);
            for (index, (&start, segment)) in self.0.range_mut(bytes).enumerate() {
                if index == MAX_SEGMENTS_PER_READ {
                    end = start;
                    break;
                }
                gaps.extend((next < start).then_some(next..start));
                next = segment.end;
                segment.writer.iter().for_each(|writer| check(writer, Mode::Write, start..next));
                let others = segment.readers.iter().filter(|(_, its_mode)| *its_mode != mode);
                others.for_each(|(other, its_mode)| check(other, *its_mode, start..next));
                // What follows this access follows those before it too.
                segment
                    .readers
                    .retain(|(reader, its_mode)| *its_mode != mode || !is_ordered(reader));
                segment.readers.truncate(MAX_READERS - 1);
                segment.readers.push((origin.clone(), mode));
            }
            for Range { start, end } in gaps.into_iter().chain((next < end).then_some(next..end)) {
                self.0.insert(
                    start,
                    Segment { end, writer: None, readers: vec![(origin.clone(), mode)] },
                );
            }
        }
        if self.0.len() > MAX_SEGMENTS {
            self.forget_older_half();
        }
        conflicts
    }

    /// For memory that is allocated or freed.
    pub(crate) fn forget(&mut self, bytes: Range<u64>) {
        self.split_around(&bytes);
        while self.take_first(&bytes).is_some() {}
    }

    fn split_around(&mut self, bytes: &Range<u64>) {
        for address in [bytes.start, bytes.end] {
            if let Some((_, segment)) = self.0.range_mut(..address).next_back()
                && segment.end > address
            {
                let rest = segment.clone();
                segment.end = address;
                self.0.insert(address, rest);
            }
        }
    }

    fn take_first(&mut self, bytes: &Range<u64>) -> Option<(u64, Segment)> {
        let start = *self.0.range(bytes.clone()).next()?.0;
        self.0.remove_entry(&start)
    }

    fn forget_older_half(&mut self) {
        let latest = |segment: &Segment| {
            let readers = segment.readers.iter().map(|(reader, _)| reader);
            segment.writer.iter().chain(readers).map(|origin| origin.tick).max()
        };
        let mut ticks = Vec::from_iter(self.0.values().map(latest));
        let median = *ticks.select_nth_unstable(self.0.len() / 2).1;
        self.0.retain(|_, segment| latest(segment) > median);
    }
}
