//! Which nodes of an ordered program can run together.
//!
//! The nodes of a region form a few chains, its lanes. So all that comes before a node is a count
//! for each lane, and whether one node follows another takes one comparison.

use std::{array, iter};

use crate::program::{Accesses, NodeId, Program};

/// The most lanes that a region gets. Decoders need no more, and the driver is slow to destroy an
/// executable with many branches.
pub(super) const WIDTH: usize = 4;

/// A number of nodes from the start of each lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Clock(pub(super) [u32; WIDTH]);

impl Clock {
    #[inline]
    pub(super) fn join(self, other: Self) -> Self {
        Self(array::from_fn(|lane| self.0[lane].max(other.0[lane])))
    }

    pub(super) fn meet(self, other: Self) -> Self {
        Self(array::from_fn(|lane| self.0[lane].min(other.0[lane])))
    }

    pub(super) fn covers(self, other: Self) -> bool {
        self.join(other) == self
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Timing {
    /// Its place in [`Schedule::regions`].
    pub(super) region: usize,
    pub(super) lane: usize,
    /// What has ended when it starts.
    pub(super) start: Clock,
}

impl Timing {
    /// What has ended when it has.
    pub(super) fn end(mut self) -> Clock {
        self.start.0[self.lane] += 1;
        self.start
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Lanes {
    /// The node whose body the region is.
    pub(super) parent: Option<NodeId>,
    /// How many regions are around it.
    pub(super) depth: usize,
    /// They are empty if the caller has wired the region.
    pub(super) lanes: [Vec<NodeId>; WIDTH],
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Schedule {
    /// By node.
    pub(super) timings: Vec<Timing>,
    /// Each comes before those within it.
    pub(super) regions: Vec<Lanes>,
    /// Whether any has more than one lane.
    pub(super) has_branches: bool,
}

impl Schedule {
    /// `node`, and those that it is within.
    #[inline]
    pub(crate) fn path(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        iter::successors(Some(node), |node| self.regions[self.timings[node.0].region].parent)
    }

    /// The nodes of its region that inferred edges leave free to run beside `node`.
    #[inline]
    fn beside(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        let Timing { region, lane, start } = self.timings[node.0];
        let others = self.regions[region].lanes.iter().zip(start.0).enumerate();
        others.filter(move |&(other, _)| other != lane).flat_map(move |(_, (nodes, ended))| {
            let is_free = move |it: &NodeId| self.timings[it.0].start.0[lane] <= start.0[lane];
            nodes[ended as usize..].iter().copied().take_while(is_free)
        })
    }

    /// Whether the edges are known to suffice, now that some nodes have other accesses. This looks
    /// only at what can run beside those, and gives up where ordering the program again would be
    /// quicker.
    #[inline]
    pub(crate) fn allows<'a>(
        &self,
        program: &Program,
        mut changed: impl Iterator<Item = NodeId>,
        accesses: impl Fn(NodeId) -> &'a Accesses,
    ) -> bool {
        let mut patience = 32 * program.nodes.len();
        !self.has_branches
            || changed.all(|node| {
                let mut is_in_the_way = |other| {
                    patience = patience.saturating_sub(1 + accesses(node).iter().count() / 4);
                    patience == 0 || accesses(node).conflict(accesses(other)).is_some()
                };
                let mut beside = self.path(node).flat_map(|outer| self.beside(outer));
                !beside.any(|other| program.any_within(other, &mut is_in_the_way))
            })
    }
}
