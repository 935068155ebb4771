//! Copies of graphs: clones, and those embedded as child nodes.
//!
//! The driver copies the nodes and the references to their user objects. The copy's nodes share the
//! original's versions, and each graph lets go of its own references.
#![allow(unsafe_code)]

use cuda_handles::{
    Error, ErrorKind, GraphEditor, Result,
    sys::{CUgraph_st, Version},
};
use rustc_hash::FxHashMap;

use super::{
    Graph,
    body::check_all_in_body,
    calls::{self, Dependencies},
    definition::{Content, Definition, NodePosition},
    node::{Node, removed},
    topology::{Copies, Link, RawNode, Topology},
};
use crate::{
    base::{error::invalid, id::Slot},
    op::{Action, OperationData, Ptr},
};

/// How deeply child nodes and conditional nodes can nest. The driver follows them by recursion.
pub(super) const MAX_DEPTH: usize = 128;

/// The first driver that can move a graph into a child node.
const FIRST_WITH_MOVES: Version = Version::new(12, 9);

pub(super) fn too_deep() -> Error {
    let cause = format!("child graphs and bodies nest at most {MAX_DEPTH} deep");
    invalid(cause)
}

/// The driver's handles for a copy of a graph: each node's, and its graph's if it is a child node.
struct Found(Vec<(Slot, RawNode, Option<Ptr<CUgraph_st>>)>);

impl Definition {
    pub(crate) fn expect_copyable(&self) -> Result<()> {
        self.expect_sound()?;
        self.expect_shareable("it cannot be cloned or embedded")
    }

    /// # Safety
    /// This graph is locked, and `copy` is a copy of it that neither has changed since.
    unsafe fn find_all_in(&self, copy: &GraphEditor<'_>) -> Result<Found> {
        let (mut found, mut graphs) = (Vec::new(), FxHashMap::<Slot, Ptr<_>>::default());
        for slot in self.topology.descendants(None) {
            let entry = &self.topology[slot];
            // SAFETY: the caller's promise. A child node is listed before its members.
            let (raw, inner) = unsafe {
                let graph =
                    &copy.nested(entry.parent.map_or(copy.as_raw(), |child| graphs[&child].0));
                let raw = calls::find_in_copy(graph, entry.raw)?;
                let is_child = self.topology.interior(slot).is_some();
                (raw, is_child.then(|| calls::child_graph(graph, raw)).transpose()?)
            };
            graphs.extend(inner.map(|inner| (slot, inner)));
            found.push((slot, raw, inner));
        }
        Ok(Found(found))
    }

    /// Enters the nodes of a copy of `original` that the driver has put within `parent`.
    fn commit_copy(
        &mut self,
        parent: Option<Slot>,
        original: &Self,
        Found(found): Found,
    ) -> Copies {
        self.foreign_sizes
            .insert(parent, original.foreign_sizes.values().flatten().copied().collect());
        self.has_foreign_objects |= original.has_foreign_objects;
        let mut slots = FxHashMap::default();
        for &(theirs, raw, inner) in &found {
            let parent = original.topology[theirs].parent.map(|child| slots[&child]).or(parent);
            let place = NodePosition { parent, ..NodePosition::default() };
            let ours = self.commit(raw, place, original.content(theirs).clone());
            inner.inspect(|&inner| Topology::edit(&mut self.topology).set_interior(ours, inner));
            slots.insert(theirs, ours);
        }
        let topology = Topology::edit(&mut self.topology);
        topology.has_gaps |= original.topology.has_gaps;
        let mut nodes = FxHashMap::default();
        for (theirs, ..) in found {
            let (entry, ours) = (&original.topology[theirs], slots[&theirs]);
            for link in &entry.after {
                topology.link(Link::from_raw(slots[&link.from], link.data()), ours);
            }
            nodes.insert(entry.serial, Some((ours, topology[ours].serial)));
        }
        for (&theirs, &ours) in &slots {
            let inner = original.topology.interior(theirs);
            if let Some(copies) = inner.and_then(|inner| inner.copies.as_deref()) {
                let twin = |copy: Option<(_, _)>| *nodes.get(&copy?.1)?;
                let twins = copies.nodes.iter().map(|(&serial, &copy)| (serial, twin(copy)));
                topology.set_copies(ours, Copies { of: copies.of, nodes: twins.collect() });
            }
        }
        Copies { of: original.shared.id, nodes }
    }

    fn commit_interior(
        &mut self,
        slot: Slot,
        child: &Self,
        (inner, found): (Ptr<CUgraph_st>, Found),
    ) {
        Topology::edit(&mut self.topology).set_interior(slot, inner);
        let copies = self.commit_copy(Some(slot), child, found);
        Topology::edit(&mut self.topology).set_copies(slot, copies);
    }

    /// # Safety
    /// This graph is locked, and the driver has just put a copy of it in `node`, which is of
    /// `graph`.
    unsafe fn find_all_within(
        &self,
        graph: &GraphEditor<'_>,
        node: RawNode,
    ) -> Result<(Ptr<CUgraph_st>, Found)> {
        // SAFETY: the caller's promise.
        unsafe {
            let inner = calls::child_graph(graph, node)?;
            Ok((inner, self.find_all_in(&graph.nested(inner.0))?))
        }
    }

    fn check_child(&self, parent: Option<Slot>, child: &Graph) -> Result<()> {
        child.definition.expect_copyable()?;
        self.check_place_of(parent, child)
    }

    fn check_place_of(&self, parent: Option<Slot>, child: &Graph) -> Result<()> {
        self.shared.handle.context().expect_same(child.handle.context().id(), "the child")?;
        check_all_in_body(&self.topology, parent, &child.definition, |slot| self.name(slot))?;
        let depth = self.topology.depth_of(parent) + 1 + child.definition.topology.depth();
        if depth > MAX_DEPTH { Err(too_deep()) } else { Ok(()) }
    }

    /// This locks `child` inside this graph's lock. The borrows rule out the opposite order.
    pub(crate) fn embed(
        &mut self,
        root: &GraphEditor<'_>,
        place: NodePosition,
        child: &Graph,
    ) -> Result<Slot> {
        self.check_child(place.parent, child)?;
        let graph = &self.editor(root, place.parent);
        let after = Dependencies::of(&self.topology, &place.after);
        // SAFETY: the dependencies are of that graph, and the child is locked throughout.
        let (raw, found) = child.handle.edit(|locked| unsafe {
            let raw = calls::add_child(graph, &after, locked, calls::COPIED)?;
            let found = child.definition.find_all_within(graph, raw);
            Ok((raw, found.inspect_err(|error| _ = self.undo_add(graph, raw, error))?))
        })?;
        Ok(self.commit_child(raw, place, child, found))
    }

    fn commit_child(
        &mut self,
        raw: RawNode,
        place: NodePosition,
        child: &Graph,
        found: (Ptr<CUgraph_st>, Found),
    ) -> Slot {
        let version =
            OperationData { label: child.label.clone(), ..OperationData::of(Action::Child) }
                .into_version();
        let slot = self.commit(raw, place, Content { version, attachment: None });
        self.commit_interior(slot, &child.definition, found);
        slot
    }

    /// As [`embed`](Self::embed), for a capture that has allocations, which the driver cannot copy.
    /// It has no executable, and is not used again.
    pub(crate) fn absorb(
        &mut self,
        root: &GraphEditor<'_>,
        place: NodePosition,
        child: &Graph,
    ) -> Result<Slot> {
        self.check_place_of(place.parent, child)?;
        let (theirs, driver) = (&child.definition, root.driver().version());
        theirs.expect_sound()?;
        if driver < FIRST_WITH_MOVES {
            let cause =
                format!("it allocates, which needs CUDA {FIRST_WITH_MOVES} and not {driver}");
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        theirs.expect_no_conditions("it cannot be embedded")?;
        let graph = &self.editor(root, place.parent);
        let after = Dependencies::of(&self.topology, &place.after);
        let (raw, inner) = child.handle.edit(|locked| {
            theirs.seal(locked)?;
            // SAFETY: the dependencies are of that graph, and the child is disowned below.
            Ok((
                unsafe { calls::add_child(graph, &after, locked, calls::MOVED) }?,
                Ptr(locked.as_raw()),
            ))
        })?;
        // SAFETY: the new node owns it.
        unsafe { child.handle.disown() };
        let same = |slot| {
            (slot, theirs.topology[slot].raw, theirs.topology.interior(slot).map(|inner| inner.raw))
        };
        let found = Found(theirs.topology.descendants(None).into_iter().map(same).collect());
        self.allocations.note_child();
        Ok(self.commit_child(raw, place, child, (inner, found)))
    }

    pub(crate) fn expect_child(action: &Action) -> Result<()> {
        if *action == Action::Child {
            return Ok(());
        }
        Err(invalid(format!("it is {action}, not a child graph")))
    }

    fn replace_child(&mut self, root: &GraphEditor<'_>, slot: Slot, child: &Graph) -> Result<()> {
        Self::expect_child(&self.version(slot).action)?;
        self.allocations.expect_none("no child node can be given another graph")?;
        let (raw, parent) = (self.topology[slot].raw, self.topology[slot].parent);
        self.check_child(parent, child)?;
        let graph = &self.editor(root, parent);
        // SAFETY: the node is of that graph, and the child is locked throughout.
        let found = child.handle.edit(|locked| unsafe {
            calls::set_child(locked, raw)?;
            // The old graph is gone, so this cannot be taken back. But all that is left only reads.
            let find = || child.definition.find_all_within(graph, raw);
            Ok(find().or_else(|_| find()))
        })?;
        let removed = Topology::edit(&mut self.topology).clear_interior(slot);
        root.context().drop_later(self.forget(removed));
        let found = found.inspect_err(|error| self.note_damage(error))?;
        self.commit_interior(slot, &child.definition, found);
        Ok(())
    }

    fn copy_of(&self, copies: Option<&Copies>, original: &Node) -> Result<Node> {
        let copies = copies.filter(|copies| copies.of == original.graph.id);
        match copies.and_then(|copies| copies.nodes.get(&original.name.serial)) {
            Some(&Some((slot, serial))) if self.has(slot, serial) => Ok(self.node(slot)),
            Some(_) => Err(removed("its copy")),
            None => {
                Err(Error::new(ErrorKind::WrongGraph, "it was not in the graph that was copied"))
            }
        }
    }
}

impl Graph {
    /// A graph with the same nodes and edges, which owns what they use and changes independently.
    /// [`find`](Self::find) gives its nodes.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if the graph has allocations or conditions.
    pub fn try_clone(&self) -> Result<Self> {
        let clone = |root: &GraphEditor<'_>| {
            self.definition.expect_copyable()?;
            let handle = root.try_clone()?;
            // SAFETY: this graph has been locked since before it was copied.
            let found = handle.edit(|copy| unsafe { self.definition.find_all_in(copy) })?;
            let mut clone = Self::of(Definition::new(handle), self.context());
            clone.copies = Some(clone.definition.commit_copy(None, &self.definition, found));
            clone.label = self.label.clone();
            Ok(clone)
        };
        self.handle.edit(clone).map_err(|error| error.reporting("clone a graph"))
    }

    /// This clone's node for a node of the graph that it was [cloned](Self::try_clone) from.
    pub fn find(&self, original: &Node) -> Result<Node> {
        (self.definition.copy_of(self.copies.as_ref(), original))
            .map_err(|error| original.name.blame(error, "find", "a clone"))
    }

    /// Adds a child node, which runs a copy of `child` after the nodes in `after` and owns what
    /// that uses. The copy's nodes are nodes of this graph: see [`children`](Self::children) and
    /// [`find_in`](Self::find_in). Child nodes and conditional nodes nest up to 128 deep.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if `child` has allocations or conditions, or the new
    /// node is within a body that cannot hold one of its nodes.
    pub fn embed(&mut self, child: &Graph, after: &[&Node]) -> Result<Node> {
        let embedded = self.edit(|graph, root| graph.embed(root, graph.place_after(after)?, child));
        embedded
            .map(|slot| self.definition.node(slot))
            .map_err(|error| child.blame_embedding(error))
    }

    pub(crate) fn blame_embedding(&self, error: Error) -> Error {
        let name = self.label.as_ref().map_or("a graph".into(), |label| format!("graph `{label}`"));
        error.reporting(format_args!("embed {name}")).with_label(self.label.as_deref())
    }

    /// Gives a child node a copy of another graph, of any shape. The nodes that were within it are
    /// removed.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if either graph has allocations.
    pub fn update_child(&mut self, node: &Node, child: &Graph) -> Result<()> {
        self.edit(|graph, root| graph.replace_child(root, graph.slot_of(node)?, child))
            .map_err(|error| node.name.blame(error, "update", "a graph"))
    }

    /// The nodes directly within a child node or a body, in the order of their adding, or the
    /// bodies of a conditional node. Other nodes have none.
    pub fn children(&self, node: &Node) -> Result<Vec<Node>> {
        Ok(self.handles(self.definition.topology.members(Some(self.slot_to_read(node)?))))
    }

    /// The node within `child` for a node of the graph that was [embedded](Self::embed) there. That
    /// holds for the copies of a child node too, in clones and in other child nodes.
    pub fn find_in(&self, child: &Node, original: &Node) -> Result<Node> {
        let inner = self.definition.topology.interior(self.slot_to_read(child)?);
        (self.definition.copy_of(inner.and_then(|inner| inner.copies.as_deref()), original))
            .map_err(|error| original.name.blame(error, "find", &child.name.to_string()))
    }
}
