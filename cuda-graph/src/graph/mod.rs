//! Graph definitions.

mod alloc;
mod allocations;
mod ancestry;
mod attributes;
mod bare;
mod body;
pub(crate) mod calls;
mod child;
mod conditional;
mod conditions;
mod definition;
mod dot;
mod edges;
mod foreign_uses;
mod import;
mod insertion;
mod node;
mod read;
mod slot_set;
mod topology;
mod transaction;
mod turns;

use std::{fmt, sync::Arc};

use cuda_handles::{self as handles, GraphEditor, Result};

pub(crate) use self::{
    attributes::RareAttributes,
    body::{check_all_in_body, check_in_body, check_within, fits_in_body},
    conditional::{FIRST_WITH_SWITCH, MAX_CASES},
    conditions::Conditions,
    definition::{Definition, NodePosition, Turn},
    dot::{Annotations, Highlight},
    foreign_uses::{Catalogued, ForeignUses},
    import::Importer,
    insertion::Insertion,
    node::NodeName,
    topology::{Link, RawNode, Topology, starts_early},
};
pub use self::{edges::Edge, node::Node, topology::EdgeKind};
use crate::{
    base::id::Slot,
    device::context::Context,
    op::{Change, NodeLabel, NodeParams, Operation, OperationBox},
};

/// The definition of a CUDA graph: nodes that do work, and the edges that order them.
/// [`instantiate`](Self::instantiate) makes an [`Executable`](crate::Executable) of it, which you
/// launch.
///
/// You give a `Graph` its edges yourself, and it runs exactly as you wire it, with no optimization.
/// Most programs want a [`Replay`](crate::Replay) instead, which can infer the edges.
///
/// A graph owns what its nodes use. No change to it affects the executables that exist already.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let x = DeviceBuffer::<u32>::zeroed(&context, 2)?;
/// let y = DeviceBuffer::<u32>::zeroed(&context, 2)?;
///
/// let mut graph = Graph::new(&context)?;
/// let fill = graph.add(Fill::new(&x, 7)?, &[])?;
/// graph.add(Transfer::new(&x, &y)?, &[&fill])?;
/// graph.instantiate()?.launch(&stream)?;
/// assert_eq!(y.to_vec()?, [7, 7]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Nodes
/// | Node | Made by |
/// |---|---|
/// | kernel | [`add`](Self::add) of a [`Launch`](crate::Launch) |
/// | copy | `add` of a [`Transfer`](crate::Transfer) |
/// | fill | `add` of a [`Fill`](crate::Fill) |
/// | host callback | `add` of a [`HostCall`](crate::HostCall) |
/// | event record, event wait | `add` of an [`EventRecord`](crate::EventRecord) or an [`EventWait`](crate::EventWait) |
/// | empty | `add` of [`Operation::empty`] |
/// | child graph | [`embed`](Self::embed) |
/// | conditional | [`add_if`](Self::add_if), [`add_if_else`](Self::add_if_else), [`add_while`](Self::add_while), [`add_switch`](Self::add_switch) |
/// | allocation, free | [`allocate`](Self::allocate), [`free`](Self::free) |
///
/// A graph can also be [captured](Self::capture) from code that queues work on a stream.
///
/// # Reading and editing
/// | To | Call |
/// |---|---|
/// | list | [`nodes`](Self::nodes), [`edges`](Self::edges), [`dependencies`](Self::dependencies), [`dependents`](Self::dependents), [`children`](Self::children) |
/// | read a node | [`params`](Self::params) |
/// | change a node | [`update_node`](Self::update_node), [`change_node`](Self::change_node), [`update_child`](Self::update_child) |
/// | order two nodes | [`add_edge`](Self::add_edge) |
/// | remove | [`remove`](Self::remove), [`remove_edge`](Self::remove_edge) |
/// | copy | [`try_clone`](Self::try_clone) and then [`find`](Self::find), or `embed` and then [`find_in`](Self::find_in) |
/// | print | [`to_dot`](Self::to_dot) |
///
/// The nodes within a child node or a body are nodes of the outer graph, and can be read, updated,
/// disabled and removed like any other.
///
/// A removed node, and each node that was within it, gives [`Removed`](crate::ErrorKind::Removed)
/// from then on. A node of another graph gives [`WrongGraph`](crate::ErrorKind::WrongGraph).
///
/// # When a change fails
/// A change that fails leaves the graph as it was, with three exceptions, which all take a failure
/// of the driver. If it fails the fill of `allocate`, the allocation stays, unused. If it fails the
/// call that takes a change back, or twice fails to find the nodes that `update_child` has put in,
/// the graph refuses to be instantiated or copied from then on.
pub struct Graph {
    // Before the handle, so that the cleanup thread has the last reference to every owner.
    pub(crate) definition: Definition,
    pub(crate) handle: handles::Graph,
    pub(crate) label: NodeLabel,
    /// Of a clone.
    copies: Option<topology::Copies>,
    context: Context,
}

impl Graph {
    /// An empty graph.
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self::of(Definition::new(handles::Graph::new(context.handle())?), context))
    }

    pub(crate) fn of(definition: Definition, context: &Context) -> Self {
        let handle = definition.shared.handle.clone();
        Self { definition, handle, label: None, copies: None, context: context.clone() }
    }

    /// Names the graph in its [DOT](Self::to_dot) form, and the nodes that [embed](Self::embed) it.
    #[must_use]
    pub fn label(mut self, label: impl Into<Arc<str>>) -> Self {
        self.label = Some(label.into());
        self
    }

    #[inline]
    pub(crate) fn edit<T>(
        &mut self,
        edit: impl FnOnce(&mut Definition, &GraphEditor<'_>) -> Result<T>,
    ) -> Result<T> {
        self.handle.edit(|root| edit(&mut self.definition, root))
    }

    /// Adds a node that runs `operation` after the nodes in `after`. If those are within a
    /// [child node](Self::embed) or a [body](Self::add_if), so is the new one.
    #[inline]
    pub fn add(&mut self, operation: impl Into<Operation>, after: &[&Node]) -> Result<Node> {
        self.add_lowered(operation.into().0, after)
    }

    fn add_lowered(&mut self, operation: OperationBox, after: &[&Node]) -> Result<Node> {
        let mut version = Some(operation.into_version());
        let added = self.edit(|graph, root| {
            let place = graph.place_after(after)?;
            let taken = version.take().expect("the closure runs once");
            graph.add(root, place, taken).map_err(|(error, back)| {
                version = Some(back);
                error
            })
        });
        match (added, version) {
            (Ok(slot), _) => Ok(self.definition.node(slot)),
            (Err(error), version) => {
                Err(version.into_iter().fold(error, |error, v| v.blame(error, "add")))
            }
        }
    }

    /// Replaces the whole operation of `node` with another of the same type, and lets go of what
    /// the old one used. A copy's [unified](crate::OperandKind) operands stay unified.
    ///
    /// Executables that exist are not affected. To bring the change to one, give it a whole
    /// [update](crate::Executable::update), or instantiate the graph again.
    ///
    /// # Errors
    /// [`UpdateRefused`](crate::ErrorKind::UpdateRefused) if the node would need another type, in
    /// which case you can remove it and add another. The same if it stands behind a [programmatic
    /// edge](EdgeKind::Programmatic) and the new kernel is not known to wait.
    pub fn update_node(&mut self, node: &Node, operation: impl Into<Operation>) -> Result<()> {
        let operation = operation.into().0;
        self.replace(node, |_, _| Ok(operation))
    }

    /// Replaces the fields of `node` that `change` names, and keeps the others.
    pub fn change_node(&mut self, node: &Node, change: Change) -> Result<()> {
        self.replace(node, |graph, slot| {
            change.applied_to(graph.definition.version(slot), graph.handle.context())
        })
    }

    fn replace(
        &mut self,
        node: &Node,
        new: impl FnOnce(&Self, Slot) -> Result<OperationBox>,
    ) -> Result<()> {
        let replace = || {
            let slot = self.definition.slot_of(node)?;
            let version = self.definition.successor(slot, new(self, slot)?)?;
            self.edit(|graph, root| graph.replace(root, slot, &version))
        };
        replace().map_err(|error| node.name.blame(error, "update", "a graph"))
    }

    /// Removes `node` with its edges, and lets go of what it used. Its dependents no longer follow
    /// its dependencies.
    ///
    /// Executables that exist keep running the node, but take no more node updates for it. If it is
    /// a conditional node, its condition needs another node before the graph is instantiated again.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the graph has allocations.
    pub fn remove(&mut self, node: &Node) -> Result<()> {
        self.edit(|graph, root| graph.remove(root, graph.slot_of(node)?))
            .map_err(|error| node.name.blame(error, "remove", "a graph"))
    }

    /// The nodes, in the order of their adding, without those [within](Self::children) others.
    pub fn nodes(&self) -> Vec<Node> {
        self.handles(self.definition.topology.members(None))
    }

    fn handles(&self, slots: impl IntoIterator<Item = Slot>) -> Vec<Node> {
        slots.into_iter().map(|slot| self.definition.node(slot)).collect()
    }

    /// For a call that only reads.
    fn slot_to_read(&self, node: &Node) -> Result<Slot> {
        self.definition.slot_of(node).map_err(|error| node.name.blame(error, "read", "a graph"))
    }

    /// What `node` does now.
    pub fn params(&self, node: &Node) -> Result<NodeParams> {
        let params =
            self.definition.version(self.slot_to_read(node)?).describe(self.handle.context());
        params.map_err(|error| node.name.blame(error, "read", "a graph"))
    }

    /// The context that the graph belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes)", self.definition.topology.len())
    }
}
