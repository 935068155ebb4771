//! A graph of an ordered program and its nodes' work, with no user objects.

use cuda_handles::{Error, ErrorKind, Result};
use rustc_hash::FxHashMap;

use crate::{
    compile::{Emitted, Task, Work},
    flow::Description,
    graph::{Graph, Node},
    program::{NodeId, Program},
};

pub(super) struct Assembly {
    /// By the program's node.
    nodes: Vec<Option<Node>>,
    /// Every block of a graph in which one allocates. The driver lets none of them be replaced.
    fixed: FxHashMap<NodeId, Task>,
    pub(super) emitted: Emitted,
    pub(super) graph: Graph,
}

impl Assembly {
    /// If it is for a drawing, it has the kinds of nodes and edges that `original` has.
    pub(super) fn new(
        description: &Description,
        program: &Program,
        work: &[Work],
        original: Option<&Self>,
    ) -> Result<Self> {
        let (mut graph, mut emitter) =
            (Graph::bare(&description.context)?, description.emitter(program, work)?);
        emitter.original = original.map(|it| (&it.graph.definition, &it.emitted));
        graph.edit(|graph, root| emitter.emit(graph, root, &[]))?;
        let emitted = emitter.emitted;
        let nodes = emitted
            .nodes
            .iter()
            .map(|node| node.slot.map(|it| graph.definition.node(it)))
            .collect();
        let all = program.ids().zip(work).filter(|_| !graph.definition.allocations.is_empty());
        let blocks =
            all.filter(|(_, work)| matches!(work.task, Task::Block(_) | Task::Allocating(_)));
        let fixed = blocks.map(|(node, work)| (node, work.task.clone())).collect();
        Ok(Self { nodes, fixed, emitted, graph })
    }

    /// Of one that has a task.
    #[inline]
    pub(super) fn node(&self, node: NodeId) -> &Node {
        self.nodes[node.0].as_ref().expect("a task has a node")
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
