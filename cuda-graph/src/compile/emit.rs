//! Adds the nodes of an ordered program to a graph.

use std::{iter, sync::Arc};

use cuda_handles::{Error, ErrorKind, GraphEditor, GridWait, Result};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    block::{Block, Body},
    emitted::{Emitted, EmittedNode, Instance, with_twin},
    expand::Expanded,
    gates::{Gates, Gating},
    overlap::Overlap,
    work::{Task, Work},
};
use crate::{
    base::id::{ConditionIndex, GraphId, Slot},
    device::context::Context,
    graph::{Definition, EdgeKind, Graph, Link, NodePosition},
    op::{Action, Operation},
    passes::Form,
    program::{Cause, Dependency, NodeId, Op, Program},
};

/// A node to wait for, with the program's edge that asks for it.
type Wait = (Slot, Option<(Dependency, NodeId)>);
type Waits = SmallVec<[Wait; 2]>;

/// Where the nodes of a region go.
#[derive(Clone, Copy, Default)]
struct Scope {
    /// The body that holds them.
    parent: Option<Slot>,
    gating: Gating,
    /// Whether the caller has let other nodes run beside them.
    is_in_parallel: bool,
}

/// All that can be done before the graph is locked.
pub(crate) struct Emitter<'a> {
    program: &'a Program,
    work: &'a [&'a Work],
    expanded: &'a Expanded<'a>,
    /// Of the blocks that are moved into the graph.
    recordings: FxHashMap<NodeId, Arc<Graph>>,
    /// Whether short copies and fills run as kernels. They can join no chain unless another kernel
    /// waits.
    makes_kernels: bool,
    /// For a drawing: the graph of this program whose choices it repeats, though the work may have
    /// changed since.
    original: Option<(&'a Definition, &'a Emitted)>,
    pub(crate) emitted: Emitted,
}

impl<'a> Emitter<'a> {
    /// The helpers' work has the placeholders of `description`.
    pub(crate) fn new(
        expanded: &'a Expanded<'a>,
        description: GraphId,
        overlap: Option<Overlap>,
    ) -> Result<Self> {
        let (program, work) = (&*expanded.program, &*expanded.work);
        let mut recordings = FxHashMap::default();
        for (node, work) in program.ids().zip(work) {
            if let Some(recording) = work.block().and_then(|it| it.take_recording()) {
                recordings.insert(node, recording.map_err(|e| blame(e, program, node))?);
            }
        }
        let (nodes, (conditions, ends, insertions, edges)) =
            (vec![EmittedNode::default(); work.len()], Default::default());
        let waits = |work: &&Work| match &work.task {
            Task::Operation(it) => {
                it.0.action.as_kernel().is_some_and(|it| it.function.wait() == GridWait::First)
            }
            _ => false,
        };
        let makes_kernels = overlap.is_some() && work.iter().any(waits);
        let emitted = Emitted {
            nodes,
            description,
            conditions,
            overlap,
            gates: None,
            runs_twins: false,
            ends,
            insertions,
            edges,
        };
        Ok(Self { program, work, expanded, recordings, makes_kernels, original: None, emitted })
    }

    /// For a replay's own graph, which runs twins and has gates. Another could have several
    /// executables, which would share those. `earlier` is the graph that it replaces.
    pub(crate) fn make_own(&mut self, context: &Context, earlier: Option<&Emitted>) -> Result<()> {
        let overlap = self
            .emitted
            .overlap
            .as_ref()
            .filter(|it| it.has_gates() && !self.program.conditions.is_empty());
        let earlier = earlier.and_then(|it| it.gates.as_ref());
        let choose = |overlap| Gates::new(context, (self.program, self.work), overlap, earlier);
        (self.emitted.gates, self.emitted.runs_twins) = (overlap.map(choose).transpose()?, true);
        Ok(())
    }

    /// For a drawing of the graph that this program has already.
    pub(crate) fn repeat(&mut self, graph: &'a Definition, emitted: &'a Emitted) {
        (self.original, self.emitted.gates) = (Some((graph, emitted)), emitted.gates.clone());
    }

    fn form(&self, condition: ConditionIndex) -> Option<Form> {
        self.emitted.gates.as_ref().map(|gates| gates.forms[condition.0])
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
        // The nodes of a capture are its maker's to update, as the copies and fills that they were
        // given as.
        self.makes_kernels &= graph.is_bare;
        for (index, (label, initial)) in self.program.conditions.iter().enumerate() {
            let has_node = self.form(ConditionIndex(index)) != Some(Form::Gate);
            let condition = has_node.then(|| graph.add_condition(root, label[..].into(), *initial));
            self.emitted.conditions.push(condition.transpose()?);
        }
        let entry = after.iter().map(|&slot| (slot, None)).collect();
        self.emitted.ends =
            self.region((graph, root), &self.program.root, Scope::default(), &entry)?;
        Ok(())
    }

    /// Returns the nodes that end it. Its recursion is as deep as the program nests.
    fn region(
        &mut self,
        (graph, root): (&mut Definition, &GraphEditor<'_>),
        region: &[NodeId],
        scope: Scope,
        entry: &Waits,
    ) -> Result<Vec<Slot>> {
        let program = self.program;
        // Of the nodes that have bodies.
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
            match program[id].op {
                Op::Conditional(_, condition) => {
                    inner_ends.insert(
                        id,
                        self.conditional((graph, root), (id, condition), scope, waits)?,
                    );
                }
                Op::Parallel | Op::Wired | Op::Imported(_) => {
                    let is_in_parallel = scope.is_in_parallel || program[id].op == Op::Parallel;
                    // Else each of its starts would have an edge from each end before.
                    let starts = program[id]
                        .bodies
                        .iter()
                        .flatten()
                        .filter(|&&it| program[it].after.is_empty());
                    let has_one_start =
                        matches!(program[id].op, Op::Imported(_)) && starts.count() == 1;
                    if waits.len() > 1 && !has_one_start {
                        let join =
                            add(graph, root, position(scope.parent, &waits), Operation::empty())?;
                        self.list(&waits, join);
                        waits = Waits::from_elem((join, waits[0].1), 1);
                    }
                    for body in &program[id].bodies {
                        let ends = self.region(
                            (graph, root),
                            body,
                            Scope { is_in_parallel, ..scope },
                            &waits,
                        )?;
                        inner_ends.entry(id).or_default().extend(ends);
                    }
                }
                _ => {
                    let is_inserted = self.work[id.0]
                        .block()
                        .is_some_and(|it| matches!(it.body, Body::Inserted(..)));
                    let is_wired_beside = is_inserted
                        && program[id].lane.is_none()
                        && !program.runs_alone(region, id);
                    let is_in_parallel = scope.is_in_parallel || is_wired_beside;
                    self.node((graph, root), id, Scope { is_in_parallel, ..scope }, &waits)?;
                }
            }
        }
        Ok(program.ends(region).flat_map(|id| self.ends_of(id, &inner_ends)).collect())
    }

    /// Returns the nodes that end it.
    fn conditional(
        &mut self,
        (graph, root): (&mut Definition, &GraphEditor<'_>),
        (id, condition): (NodeId, ConditionIndex),
        scope: Scope,
        mut waits: Waits,
    ) -> Result<Vec<Slot>> {
        let (program, form) = (self.program, self.form(condition));
        let bodies = &program[id].bodies;
        let next_pass = |ends: Vec<Slot>| {
            let edge = (Dependency { from: id, cause: Cause::NextPass }, id);
            Waits::from_iter(ends.into_iter().map(|slot| (slot, Some(edge))))
        };
        let passes = match form {
            Some(Form::Gate) => {
                let gating = Gating { gate: Some(condition), ..scope.gating };
                return self.region((graph, root), &bodies[0], Scope { gating, ..scope }, &waits);
            }
            Some(Form::Unrolled(passes)) => {
                let starts_itself = program.starts_itself(condition);
                let gate = if starts_itself { scope.gating.gate } else { Some(condition) };
                let first = Scope { gating: Gating { gate, sets_condition: true }, ..scope };
                waits = next_pass(self.region((graph, root), &bodies[0], first, &waits)?);
                Some(passes)
            }
            _ => None,
        };
        let slot = self.node((graph, root), id, scope, &waits)?;
        for (body, parent) in bodies.iter().zip(graph.topology.members(Some(slot))) {
            let mut waits = Waits::new();
            for pass in 1..=passes.unwrap_or(1) {
                let sets_condition = Some(pass) == passes;
                let gating = Gating { gate: (pass > 1).then_some(condition), sets_condition };
                let scope = Scope { parent: Some(parent), gating, ..scope };
                waits = next_pass(self.region((graph, root), body, scope, &waits)?);
            }
        }
        Ok(vec![slot])
    }

    /// As of the last time that it was emitted.
    fn ends_of(
        &self,
        node: NodeId,
        inner_ends: &FxHashMap<NodeId, Vec<Slot>>,
    ) -> impl Iterator<Item = Slot> {
        let has_bodies = !self.program[node].bodies.is_empty();
        let own = self.emitted.nodes[node.0].instances.last().filter(|_| !has_bodies);
        own.map(|it| it.slot)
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
        scope: Scope,
        waits: &Waits,
    ) -> Result<Slot> {
        let added = self.add_node((graph, root), id, scope, waits);
        let slot = added.map_err(|error| blame(error, self.program, id))?;
        let is_ours = |(link, wait): (&Link, &Wait)| {
            link.kind() != EdgeKind::Completion && !is_librarys(wait)
        };
        let starts_early = iter::zip(&graph.topology[slot].after, waits).any(is_ours);
        self.emitted.nodes[id.0].instances.push(Instance {
            slot,
            gating: scope.gating,
            starts_early,
        });
        let start =
            self.emitted.insertions.last().filter(|it| it.0 == id).map_or(slot, |it| it.1[0]);
        self.list(waits, start);
        Ok(slot)
    }

    fn add_node(
        &mut self,
        (graph, root): (&mut Definition, &GraphEditor<'_>),
        id: NodeId,
        scope: Scope,
        waits: &Waits,
    ) -> Result<Slot> {
        let mut after = position(scope.parent, waits);
        match (&self.program[id].op, &self.work[id.0].task) {
            (&Op::Conditional(kind, condition), _) => {
                let condition = self.emitted.conditions[condition.0].as_ref();
                graph.add_conditional(root, after, kind, condition.expect("only a gate has none"))
            }
            (op, Task::Operation(operation)) => {
                self.emitted.nodes[id.0].is_made_kernel = match self.original {
                    Some((_, original)) => original.nodes[id.0].is_made_kernel,
                    None => self.makes_kernels && Overlap::prefers_kernel(&operation.0.action),
                };
                let mut operation = self.emitted.place(id, scope.gating, operation, with_twin)?;
                if let Op::Helper(helper) = op {
                    operation = operation.label(helper.to_string());
                }
                if let (Some(ConditionIndex(gate)), Some(_)) = (scope.gating.gate, self.original) {
                    let name =
                        operation.0.label.as_deref().map_or_else(|| op.to_string(), String::from);
                    operation = operation.label(format!("{name}, behind gate c{gate}"));
                }
                self.overlap(graph, (id, &operation.0.action), &mut after, waits);
                let slot = add(graph, root, after, operation)?;
                let attributes = self.expanded.attributes.get(&id);
                attributes.map_or(Ok(()), |it| graph.set_rare_attributes(root, slot, it))?;
                Ok(slot)
            }
            (_, Task::Block(block)) => {
                self.overlap(graph, (id, &Action::Child), &mut after, waits);
                self.add_block((graph, root), (id, block), scope, after)
            }
            (_, Task::None) => unreachable!("only a node that has bodies has no task"),
        }
    }

    /// For one that is not imported.
    fn add_block(
        &mut self,
        (graph, root): (&mut Definition, &GraphEditor<'_>),
        (id, block): (NodeId, &Block),
        scope: Scope,
        after: NodePosition,
    ) -> Result<Slot> {
        let (added, child) = match &block.body {
            Body::Child(child) => (graph.embed(root, after, child), &**child),
            Body::Moved(..) => {
                let child = &*self.recordings[&id];
                let absorbed =
                    graph.absorb(root, after, child).map_err(|error| match error.kind() {
                        ErrorKind::Unsupported => error
                            .advising("give the library memory that lasts, or a `KernelCatalog`"),
                        _ => error,
                    });
                (absorbed, child)
            }
            // Its conditions would not be set anew for each pass of a loop, and work beside it
            // could hang.
            Body::Inserted(..) if scope.parent.is_some() || scope.is_in_parallel => {
                let cause = "has a conditional node, and so cannot have steps beside it, be in a loop or a branch, or be in or after a checkpoint";
                return Err(block
                    .refuse(ErrorKind::Unsupported, cause)
                    .advising("write its loop as part of the program"));
            }
            Body::Inserted(..) => {
                let empty = || Operation::empty().label(block.label.clone().unwrap_or_default());
                let start = add(graph, root, after, empty())?;
                let end = add(graph, root, position(scope.parent, &[(start, None)]), empty())?;
                self.emitted.insertions.push((id, [start, end]));
                return Ok(end);
            }
            Body::Imported(_) => unreachable!("its nodes are the program's"),
        };
        added.map_err(|error| child.blame_embedding(block.with_reason(error)))
    }

    /// Makes those edges of a new node programmatic that can be. Those from before the program stay
    /// as they are.
    fn overlap(
        &mut self,
        graph: &Definition,
        (id, action): (NodeId, &Action),
        NodePosition { parent, after }: &mut NodePosition,
        waits: &Waits,
    ) {
        if let Some((graph, original)) = self.original {
            let instance = original.nodes[id.0].instances[self.emitted.nodes[id.0].instances.len()];
            let links = &graph.topology[instance.slot].after;
            return iter::zip(after, links)
                .for_each(|(it, old)| *it = Link::new(it.from, old.kind()));
        }
        let Emitted { overlap: Some(overlap), nodes, .. } = &mut self.emitted else { return };
        // These have one thread, so they need not wait for a release.
        let is_single = match self.program[id].op {
            Op::Probe => action.as_kernel().is_some_and(|it| it.grid.block_count() == 1),
            ref op => matches!(op, Op::Helper(_)),
        };
        let kind =
            if is_single && waits.len() == 1 { EdgeKind::Started } else { EdgeKind::Programmatic };
        for (link, wait @ &(from, edge)) in
            after.iter_mut().zip(waits).filter(|(_, wait)| wait.1.is_some())
        {
            if is_librarys(wait) && overlap.keeps(parent.is_some()) {
                *link = Link::new(from, kind);
                continue;
            }
            // A product has no release, so a small kernel starts as soon as that has.
            let follows_product =
                edge.is_some_and(|(it, _)| self.expanded.products.contains(&it.from));
            let is_small = || action.launch().is_some_and(|it| overlap.is_small(&it));
            let kind = if follows_product && is_small() { EdgeKind::Started } else { kind };
            let follows_probe = edge.is_some_and(|(it, _)| self.program[it.from].op == Op::Probe);
            let ends = [&graph.version(from).action, action];
            match overlap.allows(ends, parent.is_some(), follows_probe) {
                Ok(()) => *link = Link::new(from, kind),
                Err(obstacle) => nodes[id.0].obstacle = Some(obstacle),
            }
        }
    }
}

/// Whether another library has made the edge programmatic.
fn is_librarys((_, edge): &Wait) -> bool {
    edge.is_some_and(|(dependency, _)| dependency.cause == Cause::Programmatic)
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
