//! The last node of each lane that has read or written a range of bytes.
//!
//! It is a segment tree over the ends of all ranges. So an access takes logarithmic time even if it
//! covers many smaller ones, as the read of a cache does whose rows were written one by one.

use std::iter;

use cuda_handles::AccessMode;

use super::schedule::Clock;
use crate::program::{Access, Resource, ScratchId};

/// By [`AccessMode`].
type Latest = [Clock; 2];

#[derive(Clone, Copy, Default)]
struct Segment {
    /// Of the accesses that cover all of it.
    covering: Latest,
    /// Of those, and of the ones that lie within it.
    touching: Latest,
}

/// A byte of a resource as one number, which is quicker to sort and to find than the two.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position(u128);

impl Position {
    /// Where an access starts, and where it ends.
    fn of(Access { resource, start, end, .. }: Access) -> [Self; 2] {
        let (kind, number) = match resource {
            Resource::Memory => (0, 0),
            Resource::Scratch(ScratchId(number)) => (1, number),
            Resource::Arena => (2, 0),
            Resource::Slot(number) => (3, number),
            Resource::Globals(number) => (4, number),
        };
        // Each number is an index or an address, and so has three bits to spare.
        [start, end].map(|at| Self(((number as u128) << 3 | kind) << 64 | u128::from(at)))
    }
}

/// An access, as the first and the last of its leaves.
#[derive(Clone, Copy)]
pub(super) struct Located([usize; 2], AccessMode);

pub(super) struct History {
    /// Sorted. Each leaf of the tree lies between two.
    ends: Vec<Position>,
    /// The root is at 1, and the halves of each at twice its index.
    tree: Vec<Segment>,
}

/// The fewest segments that make up the leaves from `first` to `last`.
fn parts([mut first, last]: [usize; 2], mut visit: impl FnMut(usize)) {
    let mut end = last + 1;
    while first < end {
        if first % 2 == 1 {
            visit(first);
        }
        if end % 2 == 1 {
            visit(end - 1);
        }
        (first, end) = (first.div_ceil(2), end / 2);
    }
}

/// The segments around either of two leaves. Those around any of their [`parts`] are among them.
fn around(leaves: [usize; 2]) -> impl Iterator<Item = usize> {
    let distinct = leaves.into_iter().skip(usize::from(leaves[0] == leaves[1]));
    distinct.flat_map(|leaf| iter::successors(Some(leaf), |&it| (it > 1).then_some(it / 2)))
}

impl History {
    /// It can then be asked about any of `all`.
    pub(super) fn new(all: impl Iterator<Item = Access>) -> Self {
        let mut ends = Vec::from_iter(all.flat_map(Position::of));
        ends.sort_unstable();
        ends.dedup();
        Self { tree: vec![Segment::default(); 2 * ends.len().next_power_of_two()], ends }
    }

    pub(super) fn locate(&self, access: Access) -> Located {
        let leaf = |at| self.tree.len() / 2 + self.ends.partition_point(|&it| it < at);
        let [first, behind] = Position::of(access).map(leaf);
        Located([first, behind - 1], access.mode)
    }

    /// The nodes up to the last of each lane that an access conflicts with.
    pub(super) fn conflicts(&self, Located(leaves, mode): Located) -> Clock {
        let mut found = Clock::default();
        let mut add = |[read, written]: Latest| {
            found = found.join(written);
            if mode == AccessMode::Write {
                found = found.join(read);
            }
        };
        parts(leaves, |index| add(self.tree[index].touching));
        around(leaves).for_each(|index| add(self.tree[index].covering));
        found
    }

    /// Notes an access of the node that has made `lane` this long.
    pub(super) fn note(&mut self, Located(leaves, mode): Located, lane: usize, len: u32) {
        let mode = mode as usize;
        parts(leaves, |index| {
            let Segment { covering, touching } = &mut self.tree[index];
            (covering[mode].0[lane], touching[mode].0[lane]) = (len, len);
        });
        around(leaves).for_each(|index| self.tree[index].touching[mode].0[lane] = len);
    }
}
