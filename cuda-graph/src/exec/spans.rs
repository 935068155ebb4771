//! The bytes that a launch uses, in lists that launches share.
//!
//! Changes tend to come to the same few nodes. Those have a list of their own, so that a launch
//! after a change does not look at all the others.

use std::{
    mem,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cuda_handles::{Span, Spans};
use smallvec::SmallVec;

/// Up to this many spans of the work that changes go to a launch as they are, with no list made of
/// them.
const FEW: usize = 8;

pub(crate) type SpanVec = SmallVec<[Span; FEW]>;

/// Of the work at each index: an executable's nodes, or a replay's steps.
#[derive(Default)]
pub(crate) struct SpanCache {
    changing: Vec<usize>,
    is_changing: Vec<bool>,
    /// How often the work has changed since the last launch.
    touches: usize,
    /// How much work was listed anew for launches though it had not changed.
    waste: usize,
    /// Whether any work has changed since the last launch. A list for one launch alone would not
    /// pay.
    is_fresh: AtomicBool,
    steady: OnceLock<Spans>,
    both: OnceLock<[Spans; 2]>,
}

impl SpanCache {
    pub(crate) fn new(len: usize) -> Self {
        Self { is_changing: vec![false; len], ..Self::default() }
    }

    /// Notes that the work at `index` has changed.
    #[inline(always)]
    pub(crate) fn touch(&mut self, index: usize) {
        if !self.is_changing[index] || self.both.get().is_some() {
            self.invalidate(index);
        }
        self.touches += 1;
        *self.is_fresh.get_mut() = true;
    }

    #[inline(never)]
    fn invalidate(&mut self, index: usize) {
        if self.both.take().is_some() {
            self.waste += self.changing.len().saturating_sub(mem::take(&mut self.touches));
            if self.waste > 4 * self.is_changing.len() {
                *self = Self::new(self.is_changing.len());
            }
        }
        if !mem::replace(&mut self.is_changing[index], true) {
            self.changing.push(index);
            self.steady.take();
        }
    }

    /// Notes that any work may have changed.
    pub(crate) fn clear(&mut self) {
        self.both.take();
        self.steady.take();
    }

    /// The list of all spans, if there is one already.
    #[inline(always)]
    pub(super) fn settled(&self) -> Option<&Spans> {
        self.steady.get().filter(|_| self.changing.is_empty())
    }

    /// Gives lists, and puts the spans that are in none of them in `loose`. `append` adds those of
    /// the work at an index.
    #[inline(always)]
    pub(crate) fn get(
        &self,
        loose: &mut SpanVec,
        append: impl Fn(usize, &mut SpanVec),
    ) -> &[Spans] {
        if self.is_fresh.load(Relaxed) {
            self.is_fresh.store(false, Relaxed);
            if let Some(steady) = self.steady.get().filter(|_| self.changing.len() <= FEW) {
                self.changing.iter().for_each(|&index| append(index, loose));
                loose.dedup();
                if loose.len() <= FEW {
                    return std::slice::from_ref(steady);
                }
                loose.clear();
            }
        }
        let both = self.both.get().unwrap_or_else(|| self.list_both(&append));
        if self.changing.is_empty() { &both[..1] } else { both }
    }

    #[cold]
    fn list_both(&self, append: &dyn Fn(usize, &mut SpanVec)) -> &[Spans; 2] {
        let list = |indices: &mut dyn Iterator<Item = usize>| {
            let mut spans = SpanVec::new();
            indices.for_each(|index| append(index, &mut spans));
            spans.sort_unstable_by_key(|span| (span.start, span.end, span.mode));
            spans.dedup();
            Spans::Many(spans[..].into())
        };
        self.both.get_or_init(|| {
            let steady = &mut (0..self.is_changing.len()).filter(|&index| !self.is_changing[index]);
            let steady = self.steady.get_or_init(|| list(steady)).clone();
            [steady, list(&mut self.changing.iter().copied())]
        })
    }
}
