//! Which nodes a graph has, and their edges. The nodes of embedded graphs and of bodies are in the
//! same table. So are bodies themselves, each as a member of its conditional node.
//!
//! An executable shares its graph's topology, and the graph copies it before the next change.
#![allow(unsafe_code)]

use std::sync::{
    Arc, OnceLock,
    atomic::{self, Ordering},
};

use cuda_handles::sys::{self, CUgraph_st, CUgraphEdgeData, CUgraphNode_st};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::{
    id::{GraphId, Serial, Slot},
    op::Ptr,
};

pub(crate) type RawNode = Ptr<CUgraphNode_st>;

/// What a node waits for in one that it depends on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EdgeKind {
    /// For it to finish.
    #[default]
    Completion,
    /// For each block of a kernel to run `griddepcontrol.launch_dependents`, or to end. The later
    /// kernel overlaps with it, and runs `griddepcontrol.wait` before it reads its results.
    Programmatic,
    /// As `Programmatic`, but only for each block to have started.
    Started,
}

/// An edge, seen from the node that waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link {
    pub(crate) from: Slot,
    port: u8,
    edge_type: u8,
}

pub(crate) type Links = SmallVec<[Link; 2]>;

const PROGRAMMATIC_PORT: u8 = sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8;
const STARTED_PORT: u8 = sys::CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER as u8;

impl Link {
    #[inline]
    pub(crate) fn new(from: Slot, kind: EdgeKind) -> Self {
        let programmatic =
            sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.0 as u8;
        let (port, edge_type) = match kind {
            EdgeKind::Completion => (0, 0),
            EdgeKind::Programmatic => (PROGRAMMATIC_PORT, programmatic),
            EdgeKind::Started => (STARTED_PORT, programmatic),
        };
        Self { from, port, edge_type }
    }

    pub(crate) fn from_raw(from: Slot, data: CUgraphEdgeData) -> Self {
        Self { from, port: data.from_port, edge_type: data.type_ }
    }

    pub(crate) fn data(self) -> CUgraphEdgeData {
        CUgraphEdgeData { from_port: self.port, type_: self.edge_type, ..Default::default() }
    }

    #[inline]
    pub(crate) fn kind(self) -> EdgeKind {
        match (self.port, self.edge_type) {
            (0, 0) => EdgeKind::Completion,
            (STARTED_PORT, _) => EdgeKind::Started,
            _ => EdgeKind::Programmatic,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) serial: Serial,
    /// Null for a body.
    pub(crate) raw: RawNode,
    /// The child node or the body that this is in, or a body's conditional node.
    pub(crate) parent: Option<Slot>,
    /// In the driver's order.
    pub(crate) after: Links,
    pub(crate) before: SmallVec<[Slot; 4]>,
}

/// Which node of a copy stands for which of the graph that was copied.
#[derive(Debug)]
pub(crate) struct Copies {
    pub(crate) of: GraphId,
    pub(crate) nodes: FxHashMap<Serial, (Slot, Serial)>,
}

impl Entry {
    #[inline]
    pub(crate) fn is_body(&self) -> bool {
        self.raw.0.is_null()
    }
}

/// What lies within a child node, a conditional node or a body.
#[derive(Clone, Debug)]
pub(crate) struct Interior {
    /// Null for a conditional node's.
    pub(crate) raw: Ptr<CUgraph_st>,
    /// In the order of their adding.
    pub(crate) members: Vec<Slot>,
    pub(crate) copies: Option<Arc<Copies>>,
}

/// Methods that take a slot need it to be taken.
#[derive(Clone, Debug, Default)]
pub(crate) struct Topology {
    entries: Vec<Option<Entry>>,
    vacant: Vec<Slot>,
    next_serial: Serial,
    interiors: FxHashMap<Slot, Interior>,
    pairing_order: OnceLock<Vec<Slot>>,
}

impl std::ops::Index<Slot> for Topology {
    type Output = Entry;

    #[inline]
    fn index(&self, slot: Slot) -> &Entry {
        self.get(slot).expect("the slot is taken")
    }
}

impl Topology {
    /// For a change, which executables must not see.
    #[inline]
    pub(crate) fn edit(this: &mut Arc<Self>) -> &mut Self {
        let this = if Arc::strong_count(this) == 1 {
            atomic::fence(Ordering::Acquire);
            // SAFETY: there is no other reference, and never a weak one. This spares each new node
            // the atomic exchange of `make_mut`.
            unsafe { &mut *Arc::as_ptr(this).cast_mut() }
        } else {
            Arc::make_mut(this)
        };
        this.pairing_order.take();
        this
    }

    #[inline]
    pub(crate) fn get(&self, slot: Slot) -> Option<&Entry> {
        self.entries.get(slot.index())?.as_ref()
    }

    #[inline]
    fn entry_mut(&mut self, slot: Slot) -> &mut Entry {
        self.entries[slot.index()].as_mut().expect("the slot is taken")
    }

    /// The number of nodes, at every depth.
    pub(crate) fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    pub(crate) fn next_serial(&self) -> Serial {
        self.next_serial
    }

    /// Every node at every depth, in no useful order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Slot, &Entry)> {
        (0..).map(Slot).zip(&self.entries).filter_map(|(slot, entry)| Some((slot, entry.as_ref()?)))
    }

    pub(crate) fn interior(&self, child: Slot) -> Option<&Interior> {
        self.interiors.get(&child)
    }

    pub(crate) fn set_interior(&mut self, child: Slot, raw: Ptr<CUgraph_st>) {
        let interior = Interior { raw, members: Vec::new(), copies: None };
        self.interiors.insert(child, interior);
    }

    pub(crate) fn set_copies(&mut self, child: Slot, copies: Copies) {
        self.interiors.entry(child).and_modify(|interior| interior.copies = Some(Arc::new(copies)));
    }

    /// The nodes directly within `parent`, or in the outermost graph, in the order of their adding.
    pub(crate) fn members(&self, parent: Option<Slot>) -> Vec<Slot> {
        if let Some(child) = parent {
            return self.interior(child).map_or(Vec::new(), |interior| interior.members.clone());
        }
        let outermost = self.iter().filter(|(_, entry)| entry.parent.is_none());
        let mut members: Vec<_> = outermost.map(|(slot, _)| slot).collect();
        members.sort_unstable_by_key(|&slot| self[slot].serial);
        members
    }

    /// The same, followed by the members of each node that is listed.
    pub(crate) fn descendants(&self, parent: Option<Slot>) -> Vec<Slot> {
        self.expand(parent, |parent| self.members(parent))
    }

    fn expand(&self, parent: Option<Slot>, list: impl Fn(Option<Slot>) -> Vec<Slot>) -> Vec<Slot> {
        let (mut all, mut next) = (list(parent), 0);
        while let Some(&slot) = all.get(next).filter(|_| !self.interiors.is_empty()) {
            if self.interiors.contains_key(&slot) {
                all.extend(list(Some(slot)));
            }
            next += 1;
        }
        all
    }

    /// `parent`, and from there outwards all that it lies within.
    pub(crate) fn ancestors(&self, parent: Option<Slot>) -> impl Iterator<Item = Slot> {
        std::iter::successors(parent, |&slot| self[slot].parent)
    }

    /// How many child nodes and conditional nodes a node lies within.
    pub(crate) fn depth_of(&self, parent: Option<Slot>) -> usize {
        self.ancestors(parent).filter(|&slot| !self[slot].is_body()).count()
    }

    /// How deeply those nest.
    pub(crate) fn depth(&self) -> usize {
        self.interiors.keys().map(|&child| self.depth_of(Some(child))).max().unwrap_or(0)
    }

    #[inline]
    pub(crate) fn insert(&mut self, raw: RawNode, parent: Option<Slot>, after: Links) -> Slot {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            Slot(self.entries.len() as u32 - 1)
        });
        after.iter().for_each(|link| self.entry_mut(link.from).before.push(slot));
        if let Some(interior) = parent.and_then(|child| self.interiors.get_mut(&child)) {
            interior.members.push(slot);
        }
        let (serial, before) = (self.next_serial, SmallVec::new());
        self.next_serial.0 += 1;
        self.entries[slot.index()] = Some(Entry { serial, raw, parent, after, before });
        slot
    }

    pub(crate) fn link(&mut self, link: Link, to: Slot) {
        self.entry_mut(link.from).before.push(to);
        self.entry_mut(to).after.push(link);
    }

    /// As in the driver, the last of the node's edges takes the place of the one that goes.
    pub(crate) fn unlink(&mut self, from: Slot, to: Slot) {
        let after = &mut self.entry_mut(to).after;
        if let Some(position) = after.iter().position(|link| link.from == from) {
            after.swap_remove(position);
        }
        let before = &mut self.entry_mut(from).before;
        if let Some(position) = before.iter().rposition(|&other| other == to) {
            before.swap_remove(position);
        }
    }

    /// Puts a node's edges in the order of `dependencies`.
    pub(crate) fn sort_links(&mut self, slot: Slot, dependencies: &[RawNode]) {
        let ranks: FxHashMap<_, _> = dependencies.iter().map(|raw| raw.0).zip(0..).collect();
        let mut after = std::mem::take(&mut self.entry_mut(slot).after);
        after.sort_by_key(|link| ranks.get(&self[link.from].raw.0).copied());
        self.entry_mut(slot).after = after;
    }

    /// Takes out all that lies within a node, and returns it.
    pub(crate) fn clear_interior(&mut self, child: Slot) -> Vec<(Slot, Serial)> {
        let slots = self.descendants(Some(child));
        self.interiors.remove(&child);
        slots.into_iter().map(|slot| self.vacate(slot)).collect()
    }

    /// Takes out a node with its edges and all that lies within it, and returns those nodes.
    pub(crate) fn remove(&mut self, slot: Slot) -> Vec<(Slot, Serial)> {
        let Entry { parent, after, before, .. } = self[slot].clone();
        after.iter().for_each(|link| self.unlink(link.from, slot));
        before.iter().rev().for_each(|&to| self.unlink(slot, to));
        if let Some(interior) = parent.and_then(|child| self.interiors.get_mut(&child)) {
            interior.members.retain(|&member| member != slot);
        }
        let mut removed = self.clear_interior(slot);
        removed.push(self.vacate(slot));
        removed
    }

    fn vacate(&mut self, slot: Slot) -> (Slot, Serial) {
        let serial = self[slot].serial;
        self.entries[slot.index()] = None;
        self.interiors.remove(&slot);
        self.vacant.push(slot);
        (slot, serial)
    }

    /// Visits `starts` and what they depend on, over the edges that `follows` allows, until one
    /// `is_goal`.
    pub(crate) fn search_back(
        &self,
        starts: impl IntoIterator<Item = Slot>,
        follows: impl Fn(Link) -> bool,
        mut is_goal: impl FnMut(Slot) -> bool,
    ) -> bool {
        let (mut pending, mut seen) = (Vec::from_iter(starts), FxHashSet::default());
        while let Some(slot) = pending.pop() {
            if seen.insert(slot) {
                if is_goal(slot) {
                    return true;
                }
                let links = self[slot].after.iter().filter(|&&link| follows(link));
                pending.extend(links.map(|link| link.from));
            }
        }
        false
    }

    /// Whether the graph, and each that is embedded in it, is one line of nodes.
    pub(crate) fn is_chain(&self) -> bool {
        let mut has_root = FxHashSet::default();
        self.iter().all(|(_, Entry { parent, after, before, .. })| {
            before.len() <= 1 && (after.len() == 1 || after.is_empty() && has_root.insert(*parent))
        })
    }

    /// Lists the nodes so that those at the same position, in two graphs, are the ones that a whole
    /// update pairs.
    ///
    /// The driver pairs the nodes that nothing depends on in the order of their adding, and from
    /// there each pair's dependencies in the order of their edges. It does the same in child graphs
    /// and in bodies.
    pub(crate) fn pairing_order(&self) -> &[Slot] {
        self.pairing_order.get_or_init(|| {
            let is_listed = vec![std::cell::Cell::new(false); self.entries.len()];
            self.expand(None, |parent| {
                let (mut order, mut next) = (self.members(parent), 0);
                order.retain(|&slot| self[slot].before.is_empty());
                while let Some(&slot) = order.get(next) {
                    let dependencies = self[slot].after.iter().map(|link| link.from);
                    order
                        .extend(dependencies.filter(|from| !is_listed[from.index()].replace(true)));
                    next += 1;
                }
                order
            })
        })
    }
}
