//! Handles to nodes, and the names that errors give them.
#![allow(unsafe_code)]

use std::{
    fmt,
    mem::discriminant,
    sync::atomic::{AtomicU64, Ordering},
};

use cuda_handles::{self as handles, Error, ErrorKind, Result, sys::CUgraphNode};

use crate::op::{Label, Shape};

/// Never reused, unlike the driver's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GraphId(u64);

impl GraphId {
    pub(super) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// How many nodes were added to the graph before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeIndex(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawNode(pub(crate) CUgraphNode);

// SAFETY: a node goes to the driver only while its graph is locked, on whichever thread.
unsafe impl Send for RawNode {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawNode {}

#[derive(Clone, Debug)]
pub(crate) struct NodeName {
    pub(crate) index: NodeIndex,
    pub(crate) label: Label,
}

impl NodeName {
    /// Makes `error` say that this node could not be updated in `target`.
    #[cold]
    pub(crate) fn blame_update(&self, error: Error, target: &str) -> Error {
        error
            .attempting(format_args!("update {self} in {target}"))
            .with_label(self.label.as_deref())
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.label {
            Some(label) => write!(f, "node `{label}`"),
            None => write!(f, "node {}", self.index.0),
        }
    }
}

/// Refuses to change a node from one type to another, which the driver cannot do anywhere.
#[inline]
pub(crate) fn check_same_type(old: Shape, new: Shape) -> Result<()> {
    if discriminant(&old) == discriminant(&new) {
        return Ok(());
    }
    let cause = format!("it is {old} and cannot become {new}; build a new graph");
    Err(Error::new(ErrorKind::UpdateRefused, cause))
}

/// A node of a [`Graph`](crate::Graph), and of the executables instantiated from that graph.
///
/// The driver needs the graph to update the node in an executable. So this keeps the graph alive,
/// and with it all that its nodes use.
#[derive(Clone)]
pub struct Node {
    pub(crate) name: NodeName,
    pub(crate) raw: RawNode,
    pub(crate) graph_id: GraphId,
    pub(crate) graph: handles::Graph,
}

impl Node {
    /// The label of the operation that the node was added with. Errors name a node without one by
    /// its number, counted from 0 in the order of adding.
    pub fn label(&self) -> Option<&str> {
        self.name.label.as_deref()
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        (self.graph_id, self.name.index) == (other.graph_id, other.name.index)
    }
}

impl Eq for Node {}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.name)
    }
}
