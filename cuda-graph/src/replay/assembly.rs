//! A graph of an ordered program and its nodes' work, with no user objects.

use cuda_handles::{Error, ErrorKind, Result};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{
    compile::{Emitted, Task, Work},
    flow::Description,
    graph::{Graph, Node},
    program::{NodeId, Program},
};

pub(super) struct Assembly {
    /// By the program's node, and then by instance.
    nodes: Vec<SmallVec<[Node; 1]>>,
    /// Every block of a graph in which one allocates. The driver lets none of them be replaced.
    fixed: FxHashMap<NodeId, Task>,
    pub(super) emitted: Emitted,
    pub(super) graph: Graph,
}

/// What an assembly is for, with the one that its program has already.
pub(super) enum Purpose<'a> {
    First,
    Rebuild(&'a Assembly),
    /// It has the same kinds of nodes and edges.
    Drawing(&'a Assembly),
}

impl Assembly {
    pub(super) fn new(
        description: &Description,
        program: &Program,
        work: &[Work],
        purpose: Purpose<'_>,
    ) -> Result<Self> {
        let (mut graph, mut emitter) =
            (Graph::bare(&description.context)?, description.emitter(program, work)?);
        match purpose {
            Purpose::First => emitter.make_own(&description.context, None)?,
            Purpose::Rebuild(it) => emitter.make_own(&description.context, Some(&it.emitted))?,
            Purpose::Drawing(it) => emitter.repeat(&it.graph.definition, &it.emitted),
        }
        graph.edit(|graph, root| emitter.emit(graph, root, &[]))?;
        let emitted = emitter.emitted;
        let nodes = emitted
            .nodes
            .iter()
            .map(|node| node.instances.iter().map(|it| graph.definition.node(it.slot)).collect())
            .collect();
        let all = program.ids().zip(work).filter(|_| !graph.definition.allocations.is_empty());
        let blocks =
            all.filter(|(_, work)| matches!(work.task, Task::Block(_) | Task::Allocating(_)));
        let fixed = blocks.map(|(node, work)| (node, work.task.clone())).collect();
        Ok(Self { nodes, fixed, emitted, graph })
    }

    #[inline]
    pub(super) fn nodes(&self, node: NodeId) -> &[Node] {
        &self.nodes[node.0]
    }

    /// Of a block, which no unrolled loop holds.
    #[inline]
    pub(super) fn node(&self, node: NodeId) -> &Node {
        &self.nodes[node.0][0]
    }

    /// Returns the graph that a block's child node must be given to do `task`, if it needs one.
    pub(super) fn child_for<'a>(&self, node: NodeId, task: &'a Task) -> Result<Option<&'a Graph>> {
        match (self.fixed.get(&node), task) {
            (Some(fixed), _) if fixed.is_same(task) => Ok(None),
            (None, Task::Block(block)) => Ok(Some(block)),
            _ => {
                let cause = "a block has changed, and one of the replay's blocks allocates";
                Err(Error::new(ErrorKind::UpdateRefused, cause))
            }
        }
    }
}
