//! What a node reads and writes, and whether two nodes conflict.

use cuda_handles::AccessMode::{self, Read, Write};
use smallvec::SmallVec;

use super::ScratchId;

/// Something that has bytes. Those of two resources never overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    /// By address, so that two borrowings of one allocation conflict.
    Memory,
    /// Wherever it comes to lie.
    Scratch(ScratchId),
    /// By offset, for scratch buffers that have been placed.
    Arena,
    /// Whichever slot the input or output with this parameter has.
    Slot(usize),
    /// The variables of a module.
    Globals(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Access {
    pub(crate) resource: Resource,
    pub(crate) start: u64,
    /// It lies behind `start`.
    pub(crate) end: u64,
    pub(crate) mode: AccessMode,
    /// Whether it only has the edges of one that touches these bytes: it touches none, or is a
    /// write with gaps.
    pub(crate) is_nominal: bool,
}

impl Access {
    /// Of a resource that is used only as a whole.
    pub(crate) fn whole(resource: Resource, mode: AccessMode) -> Self {
        Self { resource, start: 0, end: 1, mode, is_nominal: false }
    }
}

/// Why one node must come before another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Conflict {
    Barrier,
    /// The access of the first, and that of the second.
    Overlap([Access; 2]),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Accesses {
    /// Sorted.
    list: SmallVec<[Access; 3]>,
    /// If so, it may touch anything, and conflicts with every node.
    pub(crate) is_barrier: bool,
}

impl Accesses {
    #[inline]
    pub(crate) fn new(mut list: SmallVec<[Access; 3]>, is_barrier: bool) -> Self {
        if list.len() > 1 {
            list.sort_unstable();
            list.dedup_by(|next, kept| {
                let joins = (next.resource, next.mode, next.is_nominal)
                    == (kept.resource, kept.mode, kept.is_nominal)
                    && next.start <= kept.end;
                kept.end = if joins { kept.end.max(next.end) } else { kept.end };
                joins
            });
        }
        Self { list, is_barrier }
    }

    pub(crate) fn union<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        let (mut list, mut is_barrier) = (SmallVec::new(), false);
        for accesses in all {
            list.extend_from_slice(&accesses.list);
            is_barrier |= accesses.is_barrier;
        }
        Self::new(list, is_barrier)
    }

    pub(crate) fn map(&self, change: impl FnMut(Access) -> Access) -> Self {
        Self::new(self.iter().map(change).collect(), self.is_barrier)
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = Access> + Clone {
        self.list.iter().copied()
    }

    #[inline]
    pub(crate) fn of_scratch(&self) -> impl Iterator<Item = (ScratchId, Access)> {
        self.iter().filter_map(|access| match access.resource {
            Resource::Scratch(scratch) => Some((scratch, access)),
            _ => None,
        })
    }

    /// Takes time in proportion to both lists.
    pub(crate) fn conflict(&self, later: &Self) -> Option<Conflict> {
        if self.is_barrier || later.is_barrier {
            return Some(Conflict::Barrier);
        }
        let mut rest = [&self.list[..], &later.list[..]];
        // By side and mode, the access so far that ends last.
        let mut furthest = [[None::<Access>; 2]; 2];
        loop {
            let side = match rest.map(<[_]>::first) {
                [None, None] => return None,
                [Some(first), Some(second)] => usize::from(second < first),
                [first, _] => usize::from(first.is_none()),
            };
            let next = *rest[side].split_off_first()?;
            let modes = if next.mode == Write { &[Write, Read][..] } else { &[Write] };
            let others = modes.iter().filter_map(|&mode| furthest[1 - side][mode as usize]);
            for other in others {
                if other.resource == next.resource && next.start < other.end {
                    return Some(Conflict::Overlap(if side == 0 {
                        [next, other]
                    } else {
                        [other, next]
                    }));
                }
            }
            let kept = furthest[side][next.mode as usize].get_or_insert(next);
            if (kept.resource, kept.end) < (next.resource, next.end) {
                *kept = next;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_conflict_just_if_a_pair_of_their_accesses_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = || {
            Vec::from_iter((0..rng.usize(..5)).map(|_| {
                let (start, mode) = (rng.u64(..40), if rng.bool() { Read } else { Write });
                let resource = Resource::Slot(rng.usize(..2));
                Access { resource, start, end: start + rng.u64(1..12), mode, is_nominal: false }
            }))
        };
        for _ in 0..20_000 {
            let lists = [random(), random()];
            let meet = |a: &Access, b: &Access| {
                a.resource == b.resource
                    && a.start.max(b.start) < a.end.min(b.end)
                    && a.mode.max(b.mode) == Write
            };
            let expected = lists[0].iter().any(|a| lists[1].iter().any(|b| meet(a, b)));
            let [first, second] = lists.clone().map(|list| Accesses::new(list.into(), false));
            assert_eq!(first.conflict(&second).is_some(), expected, "{lists:?}");
        }
    }
}
