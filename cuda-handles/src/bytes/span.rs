//! The bytes that queued work uses, by address, so that two borrowings of one allocation conflict.

use std::{ops::Range, slice, sync::Arc};

/// How memory is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccessMode {
    /// Only read.
    Read,
    /// Written, and perhaps read.
    Write,
}

/// A range of addresses, and how work uses it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first byte.
    pub start: u64,
    /// The byte after the last.
    pub end: u64,
    /// How they are used.
    pub mode: AccessMode,
}

impl Span {
    /// That of work which has not declared what it uses. Such work can reach only the memory
    /// whose address has been given out.
    pub const UNKNOWN: Self = Self { start: 0, end: u64::MAX, mode: AccessMode::Write };

    /// The `len` bytes at `start`.
    #[inline]
    pub fn new(start: u64, len: usize, mode: AccessMode) -> Self {
        Self { start, end: start.saturating_add(len as u64), mode }
    }
}

/// One span, or a list that many launches share.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub enum Spans {
    /// One span.
    One(Span),
    /// Spans in any order.
    Many(Arc<[Span]>),
}

impl Spans {
    pub(crate) fn as_slice(&self) -> &[Span] {
        match self {
            Self::One(span) => slice::from_ref(span),
            Self::Many(spans) => spans,
        }
    }

    /// These without the bytes of `hole`. What is unknown stays so.
    pub(crate) fn without(&self, hole: Span) -> Self {
        let around = |&span: &Span| match span {
            Span::UNKNOWN => [span, Span { end: 0, ..span }],
            _ => [
                Span { end: span.end.min(hole.start), ..span },
                Span { start: span.start.max(hole.end), ..span },
            ],
        };
        Self::Many(self.as_slice().iter().flat_map(around).filter(|it| it.start < it.end).collect())
    }

    /// Lists are compared by identity.
    #[inline]
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::One(ours), Self::One(theirs)) => ours == theirs,
            (Self::Many(ours), Self::Many(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => false,
        }
    }
}

/// All the spans of one submission.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Reach<'a> {
    /// Those that it shares with other submissions.
    pub lists: &'a [Spans],
    /// Those that are not worth a list.
    pub loose: &'a [Span],
}

impl Reach<'_> {
    pub(crate) const UNKNOWN: Self = Self { lists: &[], loose: &[Span::UNKNOWN] };
}

/// Sorted ranges with gaps between them.
struct Ranges(Vec<Range<u64>>);

impl Ranges {
    fn of(spans: &[Span], mode: AccessMode) -> Self {
        let spans = spans.iter().filter(|span| span.mode == mode && span.start < span.end);
        let mut ranges = Vec::from_iter(spans.map(|span| span.start..span.end));
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            kept.end = if touches { kept.end.max(next.end) } else { kept.end };
            touches
        });
        Self(ranges)
    }

    fn meets(&self, span: &Span) -> bool {
        let first = self.0.partition_point(|range| range.end <= span.start);
        self.0.get(first).is_some_and(|range| range.start < span.end)
    }
}

/// What the host is about to read and write, in a form that is quick to compare with queued work.
pub(crate) struct Demand {
    read: Ranges,
    written: Ranges,
    /// Whether the address of any of it has been given out.
    pub(crate) is_lent: bool,
}

impl Demand {
    pub(crate) fn new(spans: &[Span], is_lent: bool) -> Self {
        let [read, written] = [AccessMode::Read, AccessMode::Write].map(|m| Ranges::of(spans, m));
        Self { read, written, is_lent }
    }

    fn reaches(&self, span: &Span) -> bool {
        self.is_lent || *span != Span::UNKNOWN
    }

    /// Whether the host reads what that work writes.
    pub(crate) fn reads_result_of(&self, work: &Spans) -> bool {
        let is_read = |span: &Span| span.mode == AccessMode::Write && self.read.meets(span);
        work.as_slice().iter().any(|span| is_read(span) && self.reaches(span))
    }

    /// Whether the host must come after that work.
    pub(crate) fn conflicts_with(&self, work: &Spans) -> bool {
        self.reads_result_of(work)
            || work.as_slice().iter().any(|span| self.written.meets(span) && self.reaches(span))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conflicts_are_those_of_each_pair_of_spans() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = |least| {
            let mode = if rng.bool() { AccessMode::Read } else { AccessMode::Write };
            Span::new(rng.u64(..100), rng.usize(least..12), mode)
        };
        for _ in 0..20_000 {
            let (ours, theirs) = ([(); 6].map(|()| random(0)), random(1));
            let conflicts = |span: &Span| {
                span.start.max(theirs.start) < span.end.min(theirs.end)
                    && span.mode.max(theirs.mode) == AccessMode::Write
            };
            let found = Demand::new(&ours, false).conflicts_with(&Spans::One(theirs));
            assert_eq!(found, ours.iter().any(conflicts), "{ours:?} {theirs:?}");
        }
    }
}
