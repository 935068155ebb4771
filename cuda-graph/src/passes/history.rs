//! The last node of each lane that has read or written a range of bytes.
//!
//! It is a segment tree over the ends of all ranges. So an access takes logarithmic time even if it covers many
//! smaller ones, as the read of a cache does whose rows were written one by one.

use std::iter;

use cuda_handles::AccessMode;

use super::schedule::Clock;
use crate::program::{Access, Resource};

/// By [`AccessMode`].
type Latest = [Clock; 2];

#[derive(Clone, Copy, Default)]
struct Segment {
    /// Of the accesses that cover all of it.
    covering: Latest,
    /// Of those, and of the ones that lie within it.
    touching: Latest,
}

pub(super) struct History {
    /// Sorted. Each leaf of the tree lies between two.
    ends: Vec<(Resource, u64)>,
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
        let mut ends =
            Vec::from_iter(all.flat_map(|it| [(it.resource, it.start), (it.resource, it.end)]));
        ends.sort_unstable();
        ends.dedup();
        Self { tree: vec![Segment::default(); 2 * ends.len().next_power_of_two()], ends }
    }

    /// The first and the last.
    fn leaves(&self, Access { resource, start, end, .. }: Access) -> [usize; 2] {
        let leaf = |at| self.tree.len() / 2 + self.ends.partition_point(|&it| it < (resource, at));
        [leaf(start), leaf(end) - 1]
    }

    /// The nodes up to the last of each lane that `access` conflicts with.
    pub(super) fn conflicts(&self, access: Access) -> Clock {
        let (leaves, mut found) = (self.leaves(access), Clock::default());
        let mut add = |[read, written]: Latest| {
            found = found.join(written);
            if access.mode == AccessMode::Write {
                found = found.join(read);
            }
        };
        parts(leaves, |index| add(self.tree[index].touching));
        around(leaves).for_each(|index| add(self.tree[index].covering));
        found
    }

    /// Notes an access of the node that has made `lane` this long.
    pub(super) fn note(&mut self, access: Access, lane: usize, len: u32) {
        let (leaves, mode) = (self.leaves(access), access.mode as usize);
        parts(leaves, |index| {
            let Segment { covering, touching } = &mut self.tree[index];
            (covering[mode].0[lane], touching[mode].0[lane]) = (len, len);
        });
        around(leaves).for_each(|index| self.tree[index].touching[mode].0[lane] = len);
    }
}
