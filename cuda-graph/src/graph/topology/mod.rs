//! Which nodes a graph has, and their edges. The nodes of embedded graphs and of bodies are in the
//! same table. So are bodies themselves, each as a member of its conditional node.
//!
//! An executable shares its graph's topology, and the graph copies it before the next change.
#![allow(unsafe_code)]

mod cycles;
mod order;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{self, Ordering},
    },
};

use cuda_handles::sys::{self, CUgraph_st, CUgraphEdgeData, CUgraphNode_st};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::order::NodeOrder;
use crate::{
    base::id::{GraphId, Serial, Slot},
    op::Ptr,
};

pub(crate) type RawNode = Ptr<CUgraphNode_st>;

/// What a node waits for in a node that it depends on.
///
/// An ordinary edge leaves the GPU idle while it starts the next kernel. From compute capability
/// 9.0 on, the other two kinds let that kernel start early. A [`Replay`](crate::Replay) chooses
/// them by itself. Nothing optimizes a [`Graph`](crate::Graph), so there you make such an edge with
/// [`add_edge`](crate::Graph::add_edge).
///
/// Both ends of such an edge must run as kernels, and the later one must be known to run
/// `griddepcontrol.wait`. It is known to if [`Module::from_ptx`](crate::Module::from_ptx) has given
/// it the wait, if its own PTX has one anywhere, or if you have said so with
/// [`Kernel::assume_waits`](crate::Kernel::assume_waits). Otherwise the edge is refused, and so is
/// a later update of the node to a kernel that has no wait.
///
/// If you place the wait yourself, it must come before the kernel reads the earlier one's results,
/// and also before it overwrites what the earlier one uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EdgeKind {
    /// The later node starts when the earlier one has finished.
    #[default]
    Completion,
    /// The later kernel starts when each block of the earlier one has run
    /// `griddepcontrol.launch_dependents` or has ended.
    Programmatic,
    /// The later kernel starts when each block of the earlier one has started.
    Started,
}

/// An edge, seen from the node that waits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    pub(crate) from: Slot,
    /// Its position in that node's `before`, once it is in a topology.
    mirror: u32,
    port: u8,
    edge_type: u8,
}

/// An edge, seen from the node that is waited for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dependent {
    pub(crate) to: Slot,
    /// Its position in that node's `after`.
    mirror: u32,
}

pub(crate) type Links = SmallVec<[Link; 2]>;

const PROGRAMMATIC_PORT: u8 = sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8;
const STARTED_PORT: u8 = sys::CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER as u8;

/// Whether a node with these edges can start before one of its dependencies has finished.
#[inline]
pub(crate) fn starts_early(after: &[Link]) -> bool {
    after.iter().any(|link| link.kind() != EdgeKind::Completion)
}

impl EdgeKind {
    #[inline]
    pub(crate) fn of(data: CUgraphEdgeData) -> Self {
        match (data.from_port, data.type_) {
            (0, 0) => Self::Completion,
            (STARTED_PORT, _) => Self::Started,
            _ => Self::Programmatic,
        }
    }
}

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
        Self { from, mirror: 0, port, edge_type }
    }

    pub(crate) fn from_raw(from: Slot, data: CUgraphEdgeData) -> Self {
        Self { from, mirror: 0, port: data.from_port, edge_type: data.type_ }
    }

    #[inline]
    pub(crate) fn data(self) -> CUgraphEdgeData {
        CUgraphEdgeData { from_port: self.port, type_: self.edge_type, ..Default::default() }
    }

    #[inline]
    pub(crate) fn kind(self) -> EdgeKind {
        EdgeKind::of(self.data())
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
    pub(crate) before: SmallVec<[Dependent; 2]>,
}

/// Which node of a copy stands for which of the graph that was copied.
#[derive(Debug)]
pub(crate) struct Copies {
    pub(crate) of: GraphId,
    /// A node that was removed before the copy was itself copied has `None`.
    pub(crate) nodes: FxHashMap<Serial, Option<(Slot, Serial)>>,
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
    members: BTreeMap<Serial, Slot>,
    pub(crate) copies: Option<Arc<Copies>>,
}

/// As `push`, which makes its value on the stack. The copy from there has to wait for those stores.
#[inline(always)]
fn push_in_place<T>(list: &mut Vec<T>, make: impl FnOnce() -> T) {
    list.reserve(1);
    list.spare_capacity_mut()[0].write(make());
    // SAFETY: the element behind the last has just been initialized.
    unsafe { list.set_len(list.len() + 1) };
}

/// Methods that take a slot need it to be taken.
#[derive(Clone, Debug, Default)]
pub(crate) struct Topology {
    entries: Vec<Option<Entry>>,
    vacant: Vec<Slot>,
    next_serial: Serial,
    /// One that all edges follow. Until an edge leads to an older node, the order of adding serves.
    order: Option<Box<NodeOrder>>,
    interiors: FxHashMap<Slot, Interior>,
    pairing_order: OnceLock<Vec<Slot>>,
    /// Whether a node was ever removed from it, or from a graph that it has a copy of. The driver's
    /// numbers for the nodes then have gaps.
    pub(crate) has_gaps: bool,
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

    /// One, and one more for each further start of a graph and each further way out of a node. The
    /// driver can need a stream for each, and says nothing of how it reuses them.
    pub(crate) fn branches(&self) -> usize {
        let (mut started, mut branches) = (rustc_hash::FxHashSet::default(), 1);
        for (_, entry) in self.iter() {
            branches += entry.before.len().saturating_sub(1);
            branches += usize::from(entry.after.is_empty() && !started.insert(entry.parent));
        }
        branches
    }

    pub(crate) fn interior(&self, child: Slot) -> Option<&Interior> {
        self.interiors.get(&child)
    }

    pub(crate) fn set_interior(&mut self, child: Slot, raw: Ptr<CUgraph_st>) {
        let interior = Interior { raw, members: BTreeMap::new(), copies: None };
        self.interiors.insert(child, interior);
    }

    pub(crate) fn set_copies(&mut self, child: Slot, copies: Copies) {
        self.interiors.entry(child).and_modify(|interior| interior.copies = Some(Arc::new(copies)));
    }

    /// The nodes directly within `parent`, or in the outermost graph, in the order of their adding.
    pub(crate) fn members(&self, parent: Option<Slot>) -> Vec<Slot> {
        if let Some(child) = parent {
            let members = self.interior(child).map(|interior| interior.members.values());
            return members.map_or(Vec::new(), |members| members.copied().collect());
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
    pub(crate) fn insert(&mut self, raw: RawNode, parent: Option<Slot>, mut after: Links) -> Slot {
        let slot = self.vacant.pop().unwrap_or(Slot(self.entries.len() as u32));
        (0..).zip(&mut after).for_each(|(position, link)| self.mirror(link, slot, position));
        let (serial, before) = (self.next_serial, SmallVec::new());
        if let Some(interior) = parent.and_then(|child| self.interiors.get_mut(&child)) {
            interior.members.insert(serial, slot);
        }
        if let Some(order) = &mut self.order {
            order.push(slot);
        }
        self.next_serial.0 += 1;
        match self.entries.get_mut(slot.index()) {
            Some(vacant) => *vacant = Some(Entry { serial, raw, parent, after, before }),
            None => push_in_place(&mut self.entries, || {
                Some(Entry { serial, raw, parent, after, before })
            }),
        }
        slot
    }

    /// Enters the other end of the edge that `to` has, or is about to have, at `position`.
    #[inline]
    fn mirror(&mut self, link: &mut Link, to: Slot, position: u32) {
        let before = &mut self.entry_mut(link.from).before;
        link.mirror = before.len() as u32;
        before.push(Dependent { to, mirror: position });
    }

    pub(crate) fn link(&mut self, mut link: Link, to: Slot) {
        self.order_for(link.from, to);
        self.mirror(&mut link, to, self[to].after.len() as u32);
        self.entry_mut(to).after.push(link);
    }

    /// Where an edge is among those of `to`. It looks at the end that has fewer.
    fn position_of(&self, from: Slot, to: Slot) -> Option<usize> {
        let (before, after) = (&self[from].before, &self[to].after);
        if after.len() <= before.len() {
            return after.iter().position(|link| link.from == from);
        }
        before.iter().find(|dependent| dependent.to == to).map(|found| found.mirror as usize)
    }

    pub(crate) fn link_between(&self, from: Slot, to: Slot) -> Option<Link> {
        self.position_of(from, to).map(|position| self[to].after[position])
    }

    pub(crate) fn unlink(&mut self, from: Slot, to: Slot) {
        if let Some(position) = self.position_of(from, to) {
            self.unlink_at(to, position);
        }
    }

    /// As in the driver, the last of the node's edges takes the place of the one that goes.
    fn unlink_at(&mut self, to: Slot, position: usize) {
        let after = &mut self.entry_mut(to).after;
        let Link { from, mirror, .. } = after.swap_remove(position);
        if let Some(&moved) = after.get(position) {
            self.entry_mut(moved.from).before[moved.mirror as usize].mirror = position as u32;
        }
        let before = &mut self.entry_mut(from).before;
        before.swap_remove(mirror as usize);
        if let Some(&moved) = before.get(mirror as usize) {
            self.entry_mut(moved.to).after[moved.mirror as usize].mirror = mirror;
        }
    }

    /// Puts a node's edges in the order of `dependencies`.
    pub(crate) fn sort_links(&mut self, slot: Slot, dependencies: &[RawNode]) {
        let ranks: FxHashMap<_, _> = dependencies.iter().map(|raw| raw.0).zip(0..).collect();
        let mut after = std::mem::take(&mut self.entry_mut(slot).after);
        after.sort_by_key(|link| ranks.get(&self[link.from].raw.0).copied());
        for (position, link) in (0..).zip(&after) {
            self.entry_mut(link.from).before[link.mirror as usize].mirror = position;
        }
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
        while let Some(last) = self[slot].after.len().checked_sub(1) {
            self.unlink_at(slot, last);
        }
        while let Some(&Dependent { to, mirror }) = self[slot].before.last() {
            self.unlink_at(to, mirror as usize);
        }
        self.has_gaps = true;
        let Entry { parent, serial, .. } = self[slot];
        if let Some(interior) = parent.and_then(|child| self.interiors.get_mut(&child)) {
            interior.members.remove(&serial);
        }
        let mut removed = self.clear_interior(slot);
        removed.push(self.vacate(slot));
        removed
    }

    fn vacate(&mut self, slot: Slot) -> (Slot, Serial) {
        let serial = self[slot].serial;
        self.entries[slot.index()] = None;
        self.interiors.remove(&slot);
        self.order.iter_mut().for_each(|order| order.remove(slot));
        self.vacant.push(slot);
        (slot, serial)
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
