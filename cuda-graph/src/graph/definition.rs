//! What a graph knows of its nodes.
//!
//! Each version of a node is immutable, and has a user object of its own that shares it. The driver
//! copies the graph's references to clones, parents, executables and launches.
//!
//! Methods that take the editor of the outermost graph need it to be this one's.
#![allow(unsafe_code)]

use std::{
    mem,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cuda_handles::{
    self as handles, Attachment, Error, ErrorKind, GraphEditor, Launches, OwnerId, Result,
};
use rustc_hash::FxHashMap;

use super::{
    allocations::Allocations,
    conditions::Conditions,
    foreign_uses::Catalogued,
    node::{Node, NodeName, Shared, removed},
    topology::{EdgeKind, Link, Links, RawNode, Topology},
};
use crate::{
    base::{
        error::invalid,
        id::{GraphId, Serial, Slot},
    },
    op::{Action, OperationData, Version},
};

#[derive(Clone)]
pub(super) struct Content {
    pub(super) version: Version,
    /// The graph's reference to the version, unless that has no owners.
    pub(super) attachment: Option<Attachment>,
}

/// Where a new node goes.
#[derive(Default)]
pub(crate) struct NodePosition {
    pub(crate) parent: Option<Slot>,
    pub(crate) after: Links,
}

/// An executable's sole use of its graph. It ends by leaving its launches here, for the next to
/// follow.
pub(crate) type Turn = Arc<OnceLock<Launches>>;

pub(crate) struct Definition {
    /// By slot.
    pub(super) contents: Vec<Option<Content>>,
    pub(crate) topology: Arc<Topology>,
    pub(crate) allocations: Allocations,
    pub(crate) conditions: Conditions,
    /// The latest.
    pub(super) turn: Mutex<Option<Turn>>,
    /// The owners that were named for other libraries' nodes, which do not hold them one by one: by
    /// the child node that they came with, if any.
    pub(super) foreign_sizes: FxHashMap<Option<Slot>, Vec<(OwnerId, usize)>>,
    /// The nodes that another library has captured with a catalog of its kernels.
    pub(crate) catalogued: FxHashMap<Slot, Arc<Catalogued>>,
    /// Why the driver's graph may differ from this. It can then no longer run.
    pub(super) damage: Option<Error>,
    /// If so, its own nodes have [no user objects](super::bare).
    pub(crate) is_bare: bool,
    /// Whether it may have user objects that belong to no node, as another library's work brings.
    pub(crate) has_foreign_objects: bool,
    /// If so, no node can be taken back.
    pub(crate) is_being_captured: bool,
    /// Whether another library has the raw handle, and so can run whatever the nodes use.
    is_lent: AtomicBool,
    pub(crate) shared: Arc<Shared>,
}

impl Drop for Definition {
    fn drop(&mut self) {
        self.shared.handle.set_node_count(self.topology.len());
        if self.is_bare {
            self.shared.handle.context().drop_later(mem::take(&mut self.contents));
        }
    }
}

impl Definition {
    pub(crate) fn new(handle: handles::Graph) -> Self {
        let (contents, topology, allocations, damage, is_being_captured) = Default::default();
        Self {
            contents,
            topology,
            allocations,
            conditions: Conditions::default(),
            turn: Mutex::default(),
            foreign_sizes: FxHashMap::default(),
            catalogued: FxHashMap::default(),
            damage,
            is_bare: false,
            has_foreign_objects: false,
            is_being_captured,
            is_lent: AtomicBool::new(false),
            shared: Shared::new(GraphId::new(), handle),
        }
    }

    /// The slot must be taken.
    #[inline]
    pub(super) fn content(&self, slot: Slot) -> &Content {
        self.contents[slot.index()].as_ref().expect("the slot is taken")
    }

    #[inline]
    pub(crate) fn version(&self, slot: Slot) -> &Version {
        &self.content(slot).version
    }

    /// By slot.
    pub(crate) fn versions(&self) -> impl Iterator<Item = Option<&Version>> {
        self.contents.iter().map(|content| Some(&content.as_ref()?.version))
    }

    /// Of every node, at every depth.
    pub(crate) fn actions(&self) -> impl Iterator<Item = &Action> {
        self.versions().flatten().map(|version| &version.action)
    }

    /// Whether another library has given it a node of a type that this one does not read.
    pub(crate) fn has_unknown_node(&self) -> bool {
        self.actions().any(|action| matches!(action, Action::Other(_)))
    }

    /// Whether it has a conditional node, of ours or of another library's.
    pub(crate) fn has_conditional(&self) -> bool {
        self.actions().any(|action| action.node_type() == Action::Body.node_type())
    }

    /// Each owner with its size, some of them several times.
    pub(crate) fn sizes(&self) -> impl Iterator<Item = (OwnerId, usize)> {
        let owners = self.versions().flatten().flat_map(|version| version.uses.owners());
        owners
            .map(|owner| (owner.id(), owner.bytes()))
            .chain(self.foreign_sizes.values().flatten().copied())
    }

    #[inline]
    pub(crate) fn name(&self, slot: Slot) -> NodeName {
        NodeName { serial: self.topology[slot].serial, label: self.version(slot).label.clone() }
    }

    #[inline(always)]
    pub(crate) fn node(&self, slot: Slot) -> Node {
        Node {
            name: self.name(slot),
            slot,
            raw: self.topology[slot].raw,
            graph: self.shared.clone(),
        }
    }

    #[inline]
    pub(super) fn has(&self, slot: Slot, serial: Serial) -> bool {
        self.topology.get(slot).is_some_and(|entry| entry.serial == serial)
    }

    /// For an error that names the node already.
    pub(crate) fn slot_of(&self, node: &Node) -> Result<Slot> {
        self.find(node, || "it".into())
    }

    #[inline]
    pub(super) fn find(&self, node: &Node, subject: impl FnOnce() -> String) -> Result<Slot> {
        if !Arc::ptr_eq(&node.graph, &self.shared) {
            Err(Error::new(ErrorKind::WrongGraph, subject() + " belongs to another graph"))
        } else if self.has(node.slot, node.name.serial) {
            Ok(node.slot)
        } else {
            Err(removed(&subject()))
        }
    }

    /// The place behind `after`, in the graph that those nodes are in. A body stands for its start.
    #[inline(always)]
    pub(super) fn place_after(&self, after: &[&Node]) -> Result<NodePosition> {
        if let [node] = after
            && Arc::ptr_eq(&node.graph, &self.shared)
            && self.has(node.slot, node.name.serial)
            && !self.topology[node.slot].is_body()
        {
            let link = Link::new(node.slot, EdgeKind::Completion);
            return Ok(NodePosition {
                parent: self.topology[node.slot].parent,
                after: Links::from_buf_and_len([link; 2], 1),
            });
        }
        self.place_after_any(after)
    }

    #[inline(never)]
    fn place_after_any(&self, after: &[&Node]) -> Result<NodePosition> {
        let mut place = NodePosition::default();
        for (index, node) in after.iter().enumerate() {
            let subject = || format!("its dependency, {},", node.name);
            let slot = self.find(node, subject)?;
            let entry = &self.topology[slot];
            let parent = if entry.is_body() {
                Some(slot)
            } else {
                place.after.push(Link::new(slot, EdgeKind::Completion));
                entry.parent
            };
            if mem::replace(&mut place.parent, parent) != parent && index > 0 {
                let cause = subject() + " is not in the same child graph or body as the others";
                return Err(Error::new(ErrorKind::WrongGraph, cause));
            }
        }
        if after.len() > 1 {
            let mut slots: Vec<_> = after.iter().map(|node| node.slot).collect();
            slots.sort_unstable();
            if let Some(pair) = slots.windows(2).find(|pair| pair[0] == pair[1]) {
                let cause = format!("its dependency, {}, is listed twice", self.name(pair[0]));
                return Err(invalid(cause));
            }
        }
        Ok(place)
    }

    /// The editor of the graph within `parent`, which is no conditional node.
    #[inline]
    pub(super) fn editor<'a>(
        &self,
        root: &'a GraphEditor<'_>,
        parent: Option<Slot>,
    ) -> GraphEditor<'a> {
        let inner = parent.and_then(|child| self.topology.interior(child));
        // SAFETY: an inner graph lasts as long as its node, and no editor is kept across a removal.
        unsafe { root.nested(inner.map_or(root.as_raw(), |inner| inner.raw.0)) }
    }

    /// Notes that another library has the raw handle.
    pub(crate) fn lend(&self) {
        if !self.is_lent.swap(true, Relaxed) {
            self.versions().flatten().for_each(|version| version.uses.lend());
        }
    }

    #[inline]
    pub(super) fn lend_if_shared(&self, version: &Version) {
        if self.is_lent.load(Relaxed) {
            version.uses.lend();
        }
    }

    pub(crate) fn expect_sound(&self) -> Result<()> {
        self.damage.clone().map_or(Ok(()), Err)
    }

    /// Enters an empty node that the driver has, behind nodes that this does not know.
    pub(crate) fn adopt_empty(&mut self, raw: RawNode) -> Slot {
        let version = OperationData::of(Action::Empty).into_version();
        self.commit(raw, NodePosition::default(), Content { version, attachment: None })
    }

    /// Enters a node that the driver has.
    #[inline]
    pub(super) fn commit(&mut self, raw: RawNode, place: NodePosition, content: Content) -> Slot {
        self.lend_if_shared(&content.version);
        let slot = Topology::edit(&mut self.topology).insert(raw, place.parent, place.after);
        match self.contents.get_mut(slot.index()) {
            Some(vacant) => *vacant = Some(content),
            None => self.contents.push(Some(content)),
        }
        slot
    }
}
