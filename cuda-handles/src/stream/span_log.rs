//! Which bytes a stream's unfinished work uses.
//!
//! A submission only appends to this. The host does the searching, when it wants to use some
//! memory.

use crate::{
    bytes::span::{Span, Spans},
    effects::access::Seq,
};

/// How many of the latest entries a new one is compared with.
const LOOK_BACK: usize = 8;

#[derive(Default)]
pub(super) struct SpanLog {
    /// With the latest submission that uses them.
    entries: Vec<(Spans, Seq)>,
    /// Finished entries are swept out when there are this many, which keeps the cost constant.
    sweep_at: usize,
}

impl SpanLog {
    #[inline(always)]
    pub(super) fn note(&mut self, spans: &Spans, seq: Seq) {
        match self.entries.last_mut() {
            Some((known, last)) if known.is_same(spans) => *last = seq,
            _ => self.note_other(spans, seq),
        }
    }

    #[cold]
    fn note_other(&mut self, spans: &Spans, seq: Seq) {
        if !self.renew(|known| known.is_same(spans), seq) {
            self.entries.push((spans.clone(), seq));
        }
    }

    #[inline(always)]
    pub(super) fn note_one(&mut self, span: Span, seq: Seq) {
        if !self.renew(|known| matches!(known, Spans::One(known) if *known == span), seq) {
            self.entries.push((Spans::One(span), seq));
        }
    }

    /// Gives `seq` to one of the latest entries, if there is a match among them.
    #[inline(always)]
    fn renew(&mut self, is_match: impl Fn(&Spans) -> bool, seq: Seq) -> bool {
        let first = self.entries.len().saturating_sub(LOOK_BACK);
        for (known, last) in self.entries[first..].iter_mut().rev() {
            if is_match(known) {
                *last = seq;
                return true;
            }
        }
        false
    }

    #[inline]
    pub(super) fn needs_sweep(&self) -> bool {
        self.entries.len() > self.sweep_at
    }

    /// Takes out the entries of work up to `done`.
    pub(super) fn sweep(&mut self, done: Seq, mut finished: impl FnMut(Spans, Seq)) {
        let swept = self.entries.extract_if(.., |(_, seq)| *seq <= done);
        swept.for_each(|(spans, seq)| finished(spans, seq));
        self.sweep_at = 2 * self.entries.len() + LOOK_BACK;
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Spans> {
        self.entries.iter_mut().map(|(spans, _)| spans)
    }

    /// The latest submission after `since` whose spans are `is_wanted`.
    pub(super) fn latest(&self, since: Seq, is_wanted: impl Fn(&Spans) -> bool) -> Option<Seq> {
        let mut latest = since;
        for (spans, seq) in self.entries.iter().rev() {
            if *seq > latest && is_wanted(spans) {
                latest = *seq;
            }
        }
        (latest > since).then_some(latest)
    }
}
