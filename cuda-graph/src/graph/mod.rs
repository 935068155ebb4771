//! Graph definitions.
//!
//! Each version of a node's parameters has one immutable bundle of owners, in a user object of its
//! own. The driver copies the graph's references to executables and launches.
#![allow(unsafe_code)]

mod node;
mod record;

use std::{fmt, mem, ptr};

use cuda_handles::{
    self as handles, Attachment, Error, ErrorKind, GraphEditor, Result,
    sys::{self, CUgraphNodeParams},
};
use smallvec::SmallVec;

pub use self::node::Node;
use self::node::{NodeName, RawNode};
pub(crate) use self::{
    node::{GraphId, NodeIndex, check_same_type},
    record::{Edges, Record, pairing_order},
};
use crate::{
    context::Context,
    op::{Operation, Parts},
};

/// A definition: operations and their order, to be [instantiated](Self::instantiate).
///
/// It owns what its nodes use. See the [crate's front page](crate) for an example.
pub struct Graph {
    // Before the handle, so that the cleanup thread has the last reference to any callback.
    pub(crate) records: Vec<Record>,
    pub(crate) id: GraphId,
    pub(crate) handle: handles::Graph,
    context: Context,
}

/// Attaches the operation's owners, which it gives up, and has `call` set a node's parameters. If
/// that fails, the owners are detached again.
#[inline]
fn apply(
    graph: &GraphEditor<'_>,
    operation: &mut Parts,
    call: impl FnOnce(&mut CUgraphNodeParams) -> Result<(), sys::Error>,
) -> Result<Attachment> {
    let owners = graph.attach(mem::take(&mut operation.uses.owners))?;
    match operation.action.with_node_params(graph.context(), call) {
        Ok(()) => Ok(owners),
        Err(error) => {
            // SAFETY: it was attached above, and no node came to use it.
            let _ = unsafe { graph.detach(owners) };
            Err(error.into())
        }
    }
}

impl Graph {
    /// An empty graph.
    pub fn new(context: &Context) -> Result<Self> {
        let handle = handles::Graph::new(context.handle())?;
        Ok(Self { records: Vec::new(), id: GraphId::new(), handle, context: context.clone() })
    }

    /// Adds a node that runs `operation` after the nodes in `after`.
    #[inline]
    pub fn add(&mut self, operation: impl Into<Operation>, after: &[&Node]) -> Result<Node> {
        let operation = &mut *operation.into().0;
        self.try_add(operation, after).map_err(|error| operation.blame(error, "add"))
    }

    fn try_add(&mut self, operation: &mut Parts, after: &[&Node]) -> Result<Node> {
        operation.check(self.handle.context())?;
        self.check_dependencies(after)?;
        let dependencies: SmallVec<[_; 8]> = after.iter().map(|node| node.raw.0).collect();
        let mut raw = ptr::null_mut();
        let owners = self.handle.edit(|graph| {
            // SAFETY: the graph is locked and has these nodes. `apply` attaches the operation's
            // owners, and its effects go in the record, from which executables take them.
            apply(graph, operation, |params| unsafe {
                let (first, count) = (dependencies.as_ptr(), dependencies.len());
                graph.driver().cuGraphAddNode(
                    &mut raw,
                    graph.as_raw(),
                    first,
                    ptr::null(),
                    count,
                    params,
                )
            })
        })?;

        let name = NodeName { index: NodeIndex(self.records.len()), label: operation.label.take() };
        self.records.push(Record {
            raw: RawNode(raw),
            after: after.iter().map(|node| node.name.index).collect(),
            shape: operation.action.shape(),
            effects: operation.effects(&name.label),
            name: name.clone(),
            owners,
        });
        Ok(Node { name, raw: RawNode(raw), graph_id: self.id, graph: self.handle.clone() })
    }

    fn check_dependencies(&self, after: &[&Node]) -> Result<()> {
        if let Some(node) = after.iter().find(|node| node.graph_id != self.id) {
            let cause = format!("its dependency, {}, belongs to another graph", node.name);
            return Err(Error::new(ErrorKind::WrongGraph, cause));
        }
        if after.len() > 1 {
            let mut names: SmallVec<[_; 8]> = after.iter().map(|node| &node.name).collect();
            names.sort_unstable_by_key(|name| name.index);
            if let Some(pair) = names.windows(2).find(|pair| pair[0].index == pair[1].index) {
                let cause = format!("its dependency, {}, is listed twice", pair[0]);
                return Err(Error::new(ErrorKind::InvalidArgument, cause));
            }
        }
        Ok(())
    }

    /// Replaces what `node` does by an operation of the same type, and lets go of what it used.
    /// Executables that exist already are not affected.
    pub fn update_node(&mut self, node: &Node, operation: impl Into<Operation>) -> Result<()> {
        let updated = self.try_update_node(node, &mut operation.into().0);
        updated.map_err(|error| node.name.blame_update(error, "a graph"))
    }

    fn try_update_node(&mut self, node: &Node, operation: &mut Parts) -> Result<()> {
        if node.graph_id != self.id {
            return Err(Error::new(ErrorKind::WrongGraph, "it belongs to another graph"));
        }
        operation.check(self.handle.context())?;
        let (record, shape) = (&mut self.records[node.name.index.0], operation.action.shape());
        check_same_type(record.shape, shape)?;
        let effects = operation.effects(&record.name.label);
        self.handle.edit(|graph| {
            // SAFETY: the node's graph is locked, and the rest is as in `try_add`.
            let owners = apply(graph, operation, |params| unsafe {
                graph.driver().cuGraphNodeSetParams(node.raw.0, params)
            })?;
            // The old bundle is still attached, so this runs no user code under the lock.
            (record.shape, record.effects) = (shape, effects);
            // SAFETY: the node no longer has the parameters that the old bundle was for.
            let _ = unsafe { graph.detach(mem::replace(&mut record.owners, owners)) };
            Ok(())
        })
    }

    /// The context that the graph belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes)", self.records.len())
    }
}
