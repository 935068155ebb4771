//! A graph of an ordered program and its nodes' work, with no user objects.

use std::sync::Arc;

use cuda_handles::{Error, ErrorKind, Result};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{
    compile::{Block, Body, Emitted, Expanded, Outline, Task, Work, with_twin},
    flow::Description,
    graph::{Graph, Node},
    op::Operation,
    probe::{Probes, Suspect},
    program::{NodeId, Program, Region},
};

/// What a graph has of a block.
enum Assembled {
    /// A recording with the same outline can take its place. An imported one has these nodes of the
    /// expanded program.
    Replaceable(Outline, Region),
    /// The driver lets none replace it: it has conditional nodes, or it is a child of a graph that
    /// allocates.
    Fixed(Arc<Block>),
}

pub(super) struct Assembly {
    /// By the expanded program's node, and then by instance.
    nodes: Vec<SmallVec<[Node; 1]>>,
    blocks: FxHashMap<NodeId, Assembled>,
    pub(super) emitted: Emitted,
    pub(super) graph: Graph,
    /// What its probes belong to, if it has any.
    pub(super) probes: Option<Arc<Probes>>,
    pub(super) suspects: Vec<Suspect>,
}

/// What an assembly is for, with the one that its program has already.
pub(super) enum Purpose<'a> {
    First(Option<&'a Arc<Probes>>),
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
        let probes = match purpose {
            Purpose::First(probes) => probes.cloned(),
            Purpose::Rebuild(it) | Purpose::Drawing(it) => it.probes.clone(),
        };
        let mut expanded = Expanded::of(program, work);
        let planned = probes.as_ref().map(|it| it.plan(description, &expanded)).transpose()?;
        let (probing, suspects) = planned.unwrap_or_default();
        if probes.is_some() {
            expanded.insert(&probing);
        }
        let (mut graph, mut emitter) = (
            Graph::bare(&description.context)?,
            description.emitter(&expanded, !probing.is_serial)?,
        );
        match purpose {
            Purpose::First(_) => emitter.make_own(&description.context, None)?,
            Purpose::Rebuild(it) => emitter.make_own(&description.context, Some(&it.emitted))?,
            Purpose::Drawing(it) => emitter.repeat(&it.graph.definition, &it.emitted),
        }
        graph.edit(|graph, root| emitter.emit(graph, root, &[]))?;
        let emitted = emitter.emitted;
        for &(node, between) in
            emitted.insertions.iter().filter(|_| !matches!(purpose, Purpose::Drawing(_)))
        {
            if let Some(Body::Inserted(_, record)) = work[node.0].block().map(|it| &it.body) {
                graph.insert(between, |insertion| record(Some(insertion)))?;
            }
        }
        let nodes = emitted
            .nodes
            .iter()
            .map(|node| node.instances.iter().map(|it| graph.definition.node(it.slot)).collect())
            .collect();
        let allocates = !graph.definition.allocations.is_empty();
        let assembled = |(node, work): (NodeId, &Work)| {
            let (block, parts) = (work.block()?, &expanded.program[node].bodies);
            let is_replaceable = match block.body {
                Body::Imported(_) => true,
                Body::Child(_) => !allocates,
                Body::Moved(..) | Body::Inserted(..) => false,
            };
            Some((
                node,
                match is_replaceable {
                    true => Assembled::Replaceable(block.outline(), parts.concat()),
                    false => Assembled::Fixed(block.clone()),
                },
            ))
        };
        let blocks = program.ids().zip(work).filter_map(assembled).collect();
        Ok(Self { nodes, blocks, emitted, graph, probes, suspects })
    }

    #[inline]
    pub(super) fn nodes(&self, node: NodeId) -> &[Node] {
        &self.nodes[node.0]
    }

    /// Of a block that is a child, which no unrolled loop holds.
    #[inline]
    pub(super) fn node(&self, node: NodeId) -> &Node {
        &self.nodes[node.0][0]
    }

    fn parts(&self, block: NodeId) -> &[NodeId] {
        if let Assembled::Replaceable(_, parts) = &self.blocks[&block] { parts } else { &[] }
    }

    /// Those of an imported block.
    pub(super) fn nodes_within(&self, block: NodeId) -> impl Iterator<Item = &Node> {
        self.parts(block).iter().flat_map(|&part| self.nodes(part))
    }

    /// Refuses a `block` that needs a new graph. Returns the graph that its child node must be
    /// given, if it needs one.
    pub(super) fn child_for<'a>(
        &self,
        node: NodeId,
        block: &'a Arc<Block>,
    ) -> Result<Option<&'a Graph>> {
        let cause = match (&self.blocks[&node], &block.body) {
            (Assembled::Fixed(fixed), _) if Arc::ptr_eq(fixed, block) => return Ok(None),
            (Assembled::Replaceable(outline, _), Body::Imported(_) | Body::Child(_)) => {
                block.expect_outline(self.graph.context(), outline)?;
                return Ok(if let Body::Child(child) = &block.body { Some(child) } else { None });
            }
            (_, Body::Child(_)) => {
                "has changed, in a graph that allocates or where it had a conditional node"
            }
            (_, Body::Imported(_)) => "is now imported",
            _ => "has changed",
        };
        Err(block.refuse(ErrorKind::UpdateRefused, cause))
    }

    fn save_operation(
        &mut self,
        id: NodeId,
        operation: &Operation,
        may_rebuild: bool,
    ) -> Result<()> {
        if may_rebuild {
            self.emitted.expect_short(id, operation)?;
        }
        for (instance, target) in self.nodes[id.0].iter().enumerate() {
            self.graph
                .update_node(target, self.emitted.resolve((id, instance), operation, with_twin)?)?;
        }
        Ok(())
    }

    /// Gives the graph the work of a node. Unless it `may_rebuild`, it takes work that a new graph
    /// would run faster.
    pub(super) fn save(&mut self, id: NodeId, task: &Task, may_rebuild: bool) -> Result<()> {
        let block = match task {
            Task::Operation(operation) => return self.save_operation(id, operation, may_rebuild),
            Task::None => return Ok(()),
            Task::Block(block) => block,
        };
        let blame = |error: Error| error.reporting(format_args!("update {}", block.name()));
        if let Some(child) = self.child_for(id, block)? {
            return self.graph.update_child(&self.node(id).clone(), child).map_err(blame);
        }
        let mut parts = self
            .parts(id)
            .to_vec()
            .into_iter()
            .zip(block.imported().into_iter().flat_map(|it| &it.parts));
        parts.try_for_each(|(part, work)| self.save(part, &work.task, may_rebuild)).map_err(blame)
    }
}
