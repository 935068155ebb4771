//! What tells graphs, nodes, allocations and conditions apart. The driver reuses its
//! addresses and handles.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

/// Of a graph, or of the description of a replay. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GraphId(u64);

impl GraphId {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A node's place in the tables of its graph and that graph's executables. Once the node is
/// removed, another can take it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot(pub(crate) u32);

impl Slot {
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// How many nodes were added to the graph before this one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Serial(pub(crate) u64);

/// Of a graph allocation. Outside this crate it has no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllocationId {
    pub(crate) graph: GraphId,
    /// How many allocations the graph had before.
    pub(crate) index: usize,
}

/// How many conditions the graph had before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConditionIndex(pub(crate) usize);

/// Of a condition. Outside this crate it has no name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConditionId {
    pub(crate) graph: GraphId,
    pub(crate) index: ConditionIndex,
    pub(crate) label: Arc<str>,
}
