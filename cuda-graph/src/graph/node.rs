//! Handles to nodes, and the names that errors give them.

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use cuda_handles::{self as handles, Error, ErrorKind, Result};

use super::topology::RawNode;
use crate::{
    base::{
        id::{GraphId, Serial, Slot},
        sync::lock,
    },
    op::NodeLabel,
};

/// What the handles to a graph's nodes share with the graph.
pub(crate) struct Shared {
    pub(crate) id: GraphId,
    pub(crate) handle: handles::Graph,
    has_removals: AtomicBool,
    /// For each slot, the last node that was removed from it. Written under the graph's lock.
    removed: Mutex<Vec<Option<Serial>>>,
}

impl Shared {
    pub(super) fn new(id: GraphId, handle: handles::Graph) -> Arc<Self> {
        Arc::new(Self { id, handle, has_removals: false.into(), removed: Mutex::default() })
    }

    pub(super) fn note_removed(&self, slot: Slot, serial: Serial) {
        self.has_removals.store(true, Ordering::Relaxed);
        let removed = &mut *lock(&self.removed);
        removed.resize(removed.len().max(slot.index() + 1), None);
        removed[slot.index()] = Some(serial);
    }
}

#[derive(Clone, Debug)]
pub(crate) struct NodeName {
    pub(crate) serial: Serial,
    pub(crate) label: NodeLabel,
}

impl NodeName {
    /// Makes `error` say that this node could not undergo `verb` in `target`.
    #[cold]
    pub(crate) fn blame(&self, error: Error, verb: &str, target: &str) -> Error {
        error.reporting(format_args!("{verb} {self} in {target}")).with_label(self.label.as_deref())
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.label {
            Some(label) => write!(f, "node `{label}`"),
            None => write!(f, "node {}", self.serial.0),
        }
    }
}

/// A node of a [`Graph`](crate::Graph), and of the executables instantiated from that graph.
///
/// The driver needs the graph to update the node in an executable. So this keeps the graph alive,
/// and with it all that its nodes use. Once the node is removed, every use of this is an error of
/// kind [`Removed`](ErrorKind::Removed).
#[derive(Clone)]
pub struct Node {
    pub(crate) name: NodeName,
    pub(crate) slot: Slot,
    pub(crate) raw: RawNode,
    pub(crate) graph: Arc<Shared>,
}

#[cold]
pub(super) fn removed(subject: &str) -> Error {
    Error::new(ErrorKind::Removed, format!("{subject} has been removed from its graph"))
}

impl Node {
    /// The label of the operation that the node was added with. Errors name a node without one by
    /// its number, counted from 0 in the order of adding.
    pub fn label(&self) -> Option<&str> {
        self.name.label.as_deref()
    }

    /// The answer holds for as long as the graph is locked.
    #[inline]
    pub(crate) fn expect_present(&self) -> Result<()> {
        let is_removed = self.graph.has_removals.load(Ordering::Relaxed)
            && lock(&self.graph.removed).get(self.slot.index()) >= Some(&Some(self.name.serial));
        if is_removed { Err(removed("it")) } else { Ok(()) }
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        (self.graph.id, self.name.serial) == (other.graph.id, other.name.serial)
    }
}

impl Eq for Node {}

impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.serial.hash(state);
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.name)
    }
}
