//! Adds the nodes of an ordered program to a graph.

use std::{borrow::Cow, iter};

use cuda_handles::{Error, ErrorKind, GraphEditor, GridWait, Result};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::{
    overlap::{Obstacle, Overlap},
    work::{Task, Work},
};
use crate::{
    base::id::{GraphId, Slot},
    graph::{Definition, EdgeKind, Graph, Link, NodePosition},
    op::{Action, Condition, Operation},
    program::{Dependency, NodeId, Op, Program},
};

/// A node to wait for, with the program's edge that asks for it.
type Wait = (Slot, Option<(Dependency, NodeId)>);
type Waits = SmallVec<[Wait; 2]>;

/// What has become of a program's node.
#[derive(Clone, Copy, Default)]
pub(crate) struct EmittedNode {
    /// A parallel or wired part has none.
    pub(crate) slot: Option<Slot>,
    /// Whether it runs as a kernel a copy or a fill that the driver could run.
    pub(crate) is_made_kernel: bool,
    /// Whether a programmatic edge leads to it.
    starts_early: bool,
    /// Why one of the edges to it is not programmatic.
    pub(crate) obstacle: Option<Obstacle>,
}

/// What a graph has been given.
pub(crate) struct Emitted {
    pub(crate) nodes: Vec<EmittedNode>,
    /// The helpers' work has its [placeholders](Condition::placeholder) for the conditions.
    description: GraphId,
    conditions: Vec<Condition>,
    pub(crate) overlap: Option<Overlap>,
    /// The outermost nodes that nothing follows.
    pub(crate) ends: Vec<Slot>,
    /// For a drawing: the graph's edges, each with the program's.
    pub(crate) edges: Vec<([Slot; 2], (Dependency, NodeId))>,
}

impl Emitted {
    /// `operation`, as the graph's node must be given it. That can be refused, and then needs a new graph.
    #[inline]
    pub(crate) fn resolved<'a>(
        &self,
        node: NodeId,
        operation: &'a Operation,
    ) -> Result<Cow<'a, Operation>> {
        let (mut operation, node) = (Cow::Borrowed(operation), &self.nodes[node.0]);
        if !self.conditions.is_empty() && operation.0.uses.conditions().next().is_some() {
            operation.to_mut().0.resolve(self.description, &self.conditions);
        }
        if node.is_made_kernel
            && let Some(overlap) = &self.overlap
        {
            overlap.as_kernel(operation.to_mut());
        }
        match operation.0.action.as_kernel().map(|kernel| kernel.wait()) {
            Some(wait) if node.starts_early && wait != GridWait::First => {
                Err(starts_too_early(wait))
            }
            _ => Ok(operation),
        }
    }
}

#[cold]
fn starts_too_early(wait: GridWait) -> Error {
    let cause = format!("a step starts beside the one before it, and its new kernel {wait}");
    Error::new(ErrorKind::UpdateRefused, cause)
}

/// All that can be done before the graph is locked.
pub(crate) struct Emitter<'a> {
    program: &'a Program,
    work: &'a [Work],
    /// Of the blocks that allocate.
    recordings: FxHashMap<NodeId, Graph>,
    /// Whether short copies and fills run as kernels. They can join no chain unless another kernel waits.
    makes_kernels: bool,
    /// For a drawing: the graph of this program whose choices it repeats, though the work may have changed since.
    pub(crate) original: Option<(&'a Definition, &'a Emitted)>,
    pub(crate) emitted: Emitted,
}

impl<'a> Emitter<'a> {
    /// The helpers' work has the placeholders of `description`.
    pub(crate) fn new(
        program: &'a Program,
        work: &'a [Work],
        description: GraphId,
        overlap: Option<Overlap>,
    ) -> Result<Self> {
        let mut recordings = FxHashMap::default();
        for (node, work) in program.ids().zip(work) {
            if let Task::Allocating(block) = &work.task {
                recordings.insert(node, block.recording().map_err(|e| blame(e, program, node))?);
            }
        }
        let (nodes, (conditions, ends, edges)) =
            (vec![EmittedNode::default(); work.len()], Default::default());
        let waits = |work: &Work| match &work.task {
            Task::Operation(it) => {
                it.0.action.as_kernel().is_some_and(|it| it.function.wait() == GridWait::First)
            }
            _ => false,
        };
        let makes_kernels = overlap.is_some() && work.iter().any(waits);
        let emitted = Emitted { nodes, description, conditions, overlap, ends, edges };
        Ok(Self { program, work, recordings, makes_kernels, original: None, emitted })
    }

    /// Puts the program behind `after`. `root` is the editor of `graph`.
    pub(crate) fn emit(
        &mut self,
        graph: &mut Definition,
        root: &GraphEditor<'_>,
        after: &[Slot],
    ) -> Result<()> {
        // Only ordinary edges count as keeping a graph's allocation alive.
        if !graph.allocations.is_empty() {
            self.emitted.overlap = None;
        }
        // The nodes of a capture are its maker's to update, as the copies and fills that they were given as.
        self.makes_kernels &= graph.is_bare;
        for (label, initial) in &self.program.conditions {
            self.emitted.conditions.push(graph.add_condition(root, label[..].into(), *initial)?);
        }
        let entry = after.iter().map(|&slot| (slot, None)).collect();
        self.emitted.ends = self.region((graph, root), &self.program.root, None, &entry)?;
        Ok(())
    }

    /// Returns the nodes that end it. Its recursion is as deep as the program nests.
    fn region(
        &mut self,
        (graph, root): (&mut Definition, &GraphEditor<'_>),
        region: &[NodeId],
        parent: Option<Slot>,
        entry: &Waits,
    ) -> Result<Vec<Slot>> {
        let program = self.program;
        // Of the parts that have no node of their own.
        let mut inner_ends = FxHashMap::<NodeId, Vec<Slot>>::default();
        // A drawing has its nodes as they were written.
        let order =
            if self.original.is_some() { region.into() } else { program.longest_first(region) };
        for &id in &*order {
            let mut waits = if program[id].after.is_empty() { entry.clone() } else { Waits::new() };
            for &dependency in &program[id].after {
                let ends = self.ends_of(dependency.from, &inner_ends);
                waits.extend(ends.map(|slot| (slot, Some((dependency, id)))));
            }
            if !matches!(program[id].op, Op::Parallel | Op::Wired) {
                let slot = self
                    .node((graph, root), id, parent, &waits)
                    .map_err(|e| blame(e, program, id))?;
                self.emitted.nodes[id.0].slot = Some(slot);
                for (body, slot) in
                    program[id].bodies.iter().zip(bodies(graph, slot, &program[id].op))
                {
                    self.region((graph, root), body, Some(slot), &Waits::new())?;
                }
                continue;
            }
            // Else each of its starts would have an edge from each end before.
            if waits.len() > 1 {
                let join = add(graph, root, position(parent, &waits), Operation::empty())?;
                self.list(&waits, join);
                waits = Waits::from_elem((join, waits[0].1), 1);
            }
            for body in &program[id].bodies {
                let ends = self.region((graph, root), body, parent, &waits)?;
                inner_ends.entry(id).or_default().extend(ends);
            }
        }
        let followed = region.iter().flat_map(|&id| &program[id].after).map(|it| it.from);
        let followed = FxHashSet::from_iter(followed);
        let last = region.iter().filter(|id| !followed.contains(id));
        Ok(last.flat_map(|&id| self.ends_of(id, &inner_ends)).collect())
    }

    fn ends_of(
        &self,
        node: NodeId,
        inner_ends: &FxHashMap<NodeId, Vec<Slot>>,
    ) -> impl Iterator<Item = Slot> {
        self.emitted.nodes[node.0]
            .slot
            .into_iter()
            .chain(inner_ends.get(&node).into_iter().flatten().copied())
    }

    fn list(&mut self, waits: &Waits, to: Slot) {
        if self.original.is_some() {
            self.emitted
                .edges
                .extend(waits.iter().filter_map(|&(from, edge)| Some(([from, to], edge?))));
        }
    }

    fn node(
        &mut self,
        (graph, root): (&mut Definition, &GraphEditor<'_>),
        id: NodeId,
        parent: Option<Slot>,
        waits: &Waits,
    ) -> Result<Slot> {
        let mut after = position(parent, waits);
        let slot = match (&self.program[id].op, &self.work[id.0].task) {
            (&Op::Conditional(kind, condition), _) => {
                graph.add_conditional(root, after, kind, &self.emitted.conditions[condition.0])?
            }
            (op, Task::Operation(operation)) => {
                self.emitted.nodes[id.0].is_made_kernel = match self.original {
                    Some((_, original)) => original.nodes[id.0].is_made_kernel,
                    None => self.makes_kernels && Overlap::prefers_kernel(&operation.0.action),
                };
                let mut operation = self.emitted.resolved(id, operation)?.into_owned();
                if let Op::Helper(helper) = op {
                    operation = operation.label(helper.to_string());
                }
                self.overlap(graph, (id, &operation.0.action), &mut after, waits);
                add(graph, root, after, operation)?
            }
            (_, Task::Block(block)) => {
                self.overlap(graph, (id, &Action::Child), &mut after, waits);
                graph.embed(root, after, block).map_err(|e| block.blame_embedding(e))?
            }
            _ => {
                self.overlap(graph, (id, &Action::Child), &mut after, waits);
                let block = &self.recordings[&id];
                graph.absorb(root, after, block).map_err(|error| match error.kind() {
                    ErrorKind::Unsupported => {
                        block.blame_embedding(error).advising("give the library memory that lasts")
                    }
                    _ => block.blame_embedding(error),
                })?
            }
        };
        self.list(waits, slot);
        Ok(slot)
    }

    /// Makes those edges of a new node programmatic that can be. Those from before the program stay as they are.
    fn overlap(
        &mut self,
        graph: &Definition,
        (id, action): (NodeId, &Action),
        NodePosition { parent, after }: &mut NodePosition,
        waits: &Waits,
    ) {
        if let Some((graph, original)) = self.original {
            let links = original.nodes[id.0].slot.iter().flat_map(|&it| &graph.topology[it].after);
            return iter::zip(after, links)
                .for_each(|(it, old)| *it = Link::new(it.from, old.kind()));
        }
        let Emitted { overlap: Some(overlap), nodes, .. } = &mut self.emitted else { return };
        // A helper has one thread, so it need not wait for a release.
        let is_helper = matches!(self.program[id].op, Op::Helper(_)) && waits.len() == 1;
        let kind = if is_helper { EdgeKind::Started } else { EdgeKind::Programmatic };
        for (link, &(from, _)) in after.iter_mut().zip(waits).filter(|(_, wait)| wait.1.is_some()) {
            match overlap.allows([&graph.version(from).action, action], parent.is_some()) {
                Ok(()) => (*link, nodes[id.0].starts_early) = (Link::new(from, kind), true),
                Err(obstacle) => nodes[id.0].obstacle = Some(obstacle),
            }
        }
    }
}

fn bodies(graph: &Definition, slot: Slot, op: &Op) -> Vec<Slot> {
    if matches!(op, Op::Conditional(..)) { graph.topology.members(Some(slot)) } else { Vec::new() }
}

fn position(parent: Option<Slot>, waits: &[Wait]) -> NodePosition {
    NodePosition {
        parent,
        after: waits.iter().map(|&(it, _)| Link::new(it, EdgeKind::Completion)).collect(),
    }
}

/// The work has its owners too, so none is dropped under the lock if this fails.
fn add(
    graph: &mut Definition,
    root: &GraphEditor<'_>,
    after: NodePosition,
    Operation(data): Operation,
) -> Result<Slot> {
    graph
        .add(root, after, data.into_version())
        .map_err(|(error, version)| version.blame(error, "add"))
}

#[cold]
fn blame(error: Error, program: &Program, node: NodeId) -> Error {
    match &program[node].op {
        Op::Step(step) => error.reporting(format_args!("add step {}", step.0)),
        op => error.reporting(format_args!("add `{op}`")),
    }
}
