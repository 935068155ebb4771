//! A set of footprints that finds those which overlap another without looking at all of them.
//!
//! Blocks of rows are told apart by their spans. Blocks of columns have spans that all overlap, and
//! are told apart by their phases: where they lie within the stride that they share. A search tries
//! both ways in step, and takes whichever ends first.

use std::{collections::BTreeMap, iter, ops::Range};

use crate::bytes::footprint::Footprint;

/// A group, the number of bits in a range's length, and its start.
type Key = (usize, u32, usize);

/// Ranges in groups, each with the entries that have it.
struct Intervals<T> {
    entries: BTreeMap<Key, Vec<T>>,
    /// A bit for each length of range that there has been.
    classes: u128,
}

impl<T> Default for Intervals<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), classes: 0 }
    }
}

fn key(group: usize, range: &Range<usize>) -> Key {
    (group, usize::BITS - range.len().leading_zeros(), range.start)
}

impl<T: PartialEq> Intervals<T> {
    fn insert(&mut self, key: Key, entry: T) {
        self.classes |= 1 << key.1;
        self.entries.entry(key).or_default().push(entry);
    }

    fn remove(&mut self, key: Key, entry: &T) {
        let Some(entries) = self.entries.get_mut(&key) else { return };
        entries.iter().position(|other| other == entry).map(|index| entries.swap_remove(index));
        if entries.is_empty() {
            self.entries.remove(&key);
        }
    }

    /// All of a group's entries whose ranges meet `range`, and a few that lie near it.
    fn near(&self, group: usize, range: Range<usize>) -> impl Iterator<Item = &T> {
        let without_lowest = |bits: &u128| Some(bits & bits.checked_sub(1)?);
        let sets = iter::successors(Some(self.classes & !1), without_lowest);
        let classes = sets.take_while(|&bits| bits != 0).map(u128::trailing_zeros);
        classes.flat_map(move |class| {
            let first = range.start.saturating_sub(usize::MAX >> (usize::BITS - class));
            let keys = (group, class, first)..(group, class, range.end);
            self.entries.range(keys).flat_map(|(_, entries)| entries)
        })
    }
}

/// Footprints, each with a tag. An equal pair can be there several times.
#[doc(hidden)]
pub struct FootprintSet<T> {
    by_span: Intervals<(Footprint, T)>,
    /// Grouped by stride.
    by_phase: Intervals<(Footprint, T)>,
}

impl<T> Default for FootprintSet<T> {
    fn default() -> Self {
        Self { by_span: Intervals::default(), by_phase: Intervals::default() }
    }
}

impl<T> std::fmt::Debug for FootprintSet<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FootprintSet").finish_non_exhaustive()
    }
}

impl<T: Clone + PartialEq> FootprintSet<T> {
    /// Adds a pair.
    pub fn insert(&mut self, bytes: &Footprint, tag: T) {
        if let Some((stride, phase)) = bytes.phase() {
            self.by_phase.insert(key(stride, &phase), (bytes.clone(), tag.clone()));
        }
        let group = usize::from(bytes.phase().is_some());
        self.by_span.insert(key(group, &bytes.span()), (bytes.clone(), tag));
    }

    /// Removes one such pair.
    pub(crate) fn remove(&mut self, bytes: &Footprint, tag: T) {
        let (entry, phase) = ((bytes.clone(), tag), bytes.phase());
        self.by_span.remove(key(phase.is_some().into(), &bytes.span()), &entry);
        if let Some((stride, phase)) = phase {
            self.by_phase.remove(key(stride, &phase), &entry);
        }
    }

    /// The pairs that overlap `bytes`, some of them more than once.
    pub fn overlapping<'a>(
        &'a self,
        bytes: &'a Footprint,
    ) -> impl Iterator<Item = &'a (Footprint, T)> {
        let by_span = || self.by_span.near(1, bytes.span());
        let by_phase = move |(stride, phase): (usize, Range<usize>)| {
            // A phase can reach into the next stride.
            let shifted = [
                phase.start.saturating_sub(stride)..phase.end.saturating_sub(stride),
                phase.start + stride..phase.end + stride,
                phase,
            ];
            let (lower, higher) = (..(stride, 0, 0), (stride + 1, 0, 0)..);
            let others =
                self.by_phase.entries.range(lower).chain(self.by_phase.entries.range(higher));
            (shifted.into_iter().flat_map(move |range| self.by_phase.near(stride, range)))
                .chain(others.flat_map(|(_, entries)| entries))
        };
        let phase = bytes.phase().filter(|phase| {
            let mut theirs = by_phase(phase.clone());
            by_span().any(|_| theirs.next().is_none())
        });
        let spans = phase.is_none().then(by_span).into_iter().flatten();
        let strided = phase.into_iter().flat_map(by_phase).chain(spans);
        self.by_span.near(0, bytes.span()).chain(strided).filter(|(other, _)| other.overlaps(bytes))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::bytes::footprint::Repeat;

    #[test]
    fn a_search_finds_just_what_overlaps() {
        let mut rng = fastrand::Rng::with_seed(1);
        for strides in [&[16][..], &[16, 24], &[0, 3, 16]] {
            let (mut set, mut all) = (FootprintSet::default(), Vec::<(Footprint, usize)>::new());
            for tag in 0..3000 {
                let (count, stride) = (rng.usize(1..40), strides[rng.usize(..strides.len())]);
                let repeats = [Repeat { count, stride }];
                let bytes = Footprint::new(rng.usize(..600), rng.usize(..5), repeats).unwrap();
                let expected = all.iter().filter(|(other, _)| other.overlaps(&bytes));
                assert_eq!(BTreeSet::from_iter(set.overlapping(&bytes)), expected.collect());
                set.insert(&bytes, tag);
                all.push((bytes, tag));
                if all.len() > 60 {
                    let (bytes, tag) = all.swap_remove(rng.usize(..all.len()));
                    set.remove(&bytes, tag);
                }
            }
        }
    }
}
