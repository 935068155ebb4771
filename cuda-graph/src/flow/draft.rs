//! What a program has been given while it is being written, and what it refuses.

use std::{marker::PhantomData, mem, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{Error, ErrorKind, Result};
use rustc_hash::FxHashSet;

use super::{
    Bound, Description, Parameter, ParameterIndex, Predicate, RingKind, Scratch,
    description::Recipe,
    loops::OpenLoop,
    ring::RingPlan,
    scratch::{Length, ScratchPlan},
};
use crate::{
    base::error::invalid,
    device::context::Context,
    graph::check_within,
    memory::buffer::{Allocate, Buffer},
    op::{Fill, Operation},
    program::{Label, NodeId, Op, Region, ScratchId, StepId, WordId},
};

const MAX_DEPTH: usize = 64;

/// A statement that has bodies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Construct {
    Parallel,
    /// A loop or a branch, by the name of its method.
    Conditional(&'static str),
    Checkpoint(Label),
}

impl Construct {
    fn name(self) -> String {
        match self {
            Self::Parallel => "parallel".into(),
            Self::Conditional(name) => name.into(),
            Self::Checkpoint(label) => format!("checkpoint {label}"),
        }
    }
}

pub(super) struct Draft {
    pub(super) description: Description,
    /// By parameter. Those of rings are placeholders.
    pub(super) values: Vec<Bound>,
    labels: FxHashSet<Label>,
    /// The same, in the order of their adding.
    label_order: Vec<Label>,
    /// Those that are being written, outermost first.
    open: Vec<Construct>,
    last_checkpoint: Option<Label>,
    /// The loops among `open`.
    pub(super) loops: Vec<OpenLoop>,
    /// How many have been begun.
    pub(super) loop_count: usize,
    pub(super) has_monitor: bool,
}

impl Draft {
    pub(super) fn new(context: &Context) -> Self {
        let (values, labels, label_order, open, last_checkpoint, loops) = Default::default();
        Self {
            description: Description::new(context),
            values,
            labels,
            label_order,
            open,
            last_checkpoint,
            loops,
            loop_count: 0,
            has_monitor: false,
        }
    }

    pub(super) fn parameter<V>(
        &mut self,
        name: Arc<str>,
        value: Bound,
    ) -> (Parameter<V>, ParameterIndex) {
        self.values.push(value);
        (
            Arc::make_mut(&mut self.description.parameters).declare(name),
            ParameterIndex(self.values.len() - 1),
        )
    }

    pub(super) fn ring<T: Pod, M: Allocate>(
        &mut self,
        name: Arc<str>,
        len: usize,
        kind: RingKind,
    ) -> Parameter<Buffer<T, M>> {
        let (parameter, index) = self.parameter(name, Arc::new(()));
        self.description.rings.push(RingPlan::new::<T, M>(index, len, kind));
        parameter
    }

    /// Adds its declaration to `region`, and a step that fills it if it `is_zeroed`.
    pub(super) fn scratch<T: Pod>(
        &mut self,
        region: &mut Region,
        name: Arc<str>,
        len: Length,
        is_zeroed: bool,
    ) -> Scratch<T> {
        let id = ScratchId(self.description.scratch.len());
        let (parameter, index) = self.parameter(name.clone(), Arc::new(id));
        self.description.scratch.push(ScratchPlan::new::<T>(index, len, is_zeroed));
        region.push(self.node(Op::Declare(id), Vec::new()));
        let (bytes, label) =
            (Scratch::<u8>(parameter, PhantomData), Arc::<str>::from(format!("zero {name}")));
        let zero =
            Recipe::operation(move |v| Ok(Fill::new(&v.scratch(bytes)?, 0)?.label(label.clone())));
        region.extend(is_zeroed.then(|| self.step(zero)));
        Scratch(parameter, PhantomData)
    }

    /// Once all steps have been given, gives each block a scratch buffer for what it allocates.
    pub(super) fn add_temporaries(&mut self) {
        for step in (0..self.description.steps.len()).map(StepId) {
            if let Recipe::Block(block) = &self.description.steps[step.0] {
                let (name, id) = (block.label.clone(), ScratchId(self.description.scratch.len()));
                let (_, index) = self.parameter::<ScratchId>(name, Arc::new(id));
                self.description.scratch.push(ScratchPlan::new::<u8>(
                    index,
                    Length::from(0usize),
                    false,
                ));
                self.description.blocks.push(step);
            }
        }
    }

    pub(super) fn node(&mut self, op: Op, bodies: Vec<Region>) -> NodeId {
        self.description.program.add(op, bodies)
    }

    pub(super) fn is_in_parallel(&self) -> bool {
        self.open.contains(&Construct::Parallel)
    }

    /// Whether a launch can end in another way than by running to its end.
    pub(super) fn can_stop(&self) -> bool {
        let has_cap = self.description.words.iter().any(|it| it.0.cap_label.is_some());
        self.last_checkpoint.is_some() || has_cap || self.has_monitor
    }

    /// Once all statements have been given, lists the checkpoints and checks their resume points.
    pub(super) fn list_checkpoints(&mut self) -> Result<()> {
        let Description { program, checkpoints, .. } = &mut self.description;
        let all = program.nodes.iter().filter_map(|node| match node.op {
            Op::Checkpoint(checkpoint) => Some(checkpoint),
            _ => None,
        });
        checkpoints.extend(all.clone().map(|it| (it.label, it)));
        for (label, point) in all.filter_map(|it| Some((it.label, it.resume_point?))) {
            if !self.labels.contains(&point) || checkpoints.contains_key(&point) {
                let cause = format!(
                    "checkpoint {label} resumes at label {point}, which is no resume point"
                );
                return Err(Error::new(ErrorKind::NotFound, cause)
                    .advising("add a `resume_point` with that label"));
            }
        }
        Ok(())
    }

    /// If `write` fails, none of its statements stays.
    pub(super) fn attempt<T>(&mut self, write: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let Description { steps, words, program, .. } = &self.description;
        let (steps, words, nodes, labels) =
            (steps.len(), words.len(), program.nodes.len(), self.label_order.len());
        let (last_checkpoint, loop_count) = (self.last_checkpoint, self.loop_count);
        let uncounted = self.loops.last().is_some_and(OpenLoop::lacks_count);
        write(self).inspect_err(|_| {
            self.description.steps.truncate(steps);
            self.description.words.truncate(words);
            self.description.program.nodes.truncate(nodes);
            self.label_order.drain(labels..).for_each(|label| _ = self.labels.remove(&label));
            (self.last_checkpoint, self.loop_count) = (last_checkpoint, loop_count);
            self.loops.last_mut().filter(|_| uncounted).map(mem::take);
        })
    }

    /// As [`attempt`](Self::attempt), for the inside of `construct`.
    pub(super) fn within<T>(
        &mut self,
        construct: Construct,
        write: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let depth = self.open.len();
        if depth >= MAX_DEPTH {
            return Err(invalid(format!("a program nests at most {MAX_DEPTH} deep")));
        }
        self.open.push(construct);
        let written = self.attempt(|draft| {
            if let Construct::Checkpoint(label) = construct {
                draft.claim(label)?;
                draft.last_checkpoint = Some(label);
            }
            write(draft)
        });
        self.open.truncate(depth);
        written
    }

    /// A step that is in no region.
    pub(super) fn recipe(&mut self, recipe: Recipe) -> StepId {
        self.description.steps.push(recipe);
        StepId(self.description.steps.len() - 1)
    }

    pub(super) fn step(&mut self, recipe: Recipe) -> NodeId {
        let step = self.recipe(recipe);
        self.node(Op::Step(step), Vec::new())
    }

    /// Refuses an operation that cannot be the next step.
    pub(super) fn check(&self, Operation(parts): &Operation) -> Result<()> {
        let path = || {
            let around = self.open.iter().filter(|&&construct| construct != Construct::Parallel);
            let path = Vec::from_iter(around.map(|construct| construct.name()));
            let after = self.last_checkpoint.filter(|_| path.is_empty());
            after.map_or(path, |label| vec![format!("after checkpoint {label}")])
        };
        (parts
            .check(self.description.context.handle())
            .and_then(|()| check_within(&parts.action, path)))
        .map_err(|error| parts.blame(error, "add"))
    }

    /// For the innermost construct.
    pub(super) fn word(&mut self, word: Predicate) -> Result<WordId> {
        let context = &self.description.context;
        word.0.numbers().try_for_each(|it| it.check_if_fixed(context)).map_err(|error| {
            let name = self.open.last().map(|construct| construct.name()).unwrap_or_default();
            error.reporting(format_args!("add `{name}`"))
        })?;
        self.description.words.push(word);
        Ok(WordId(self.description.words.len() - 1))
    }

    pub(super) fn claim(&mut self, label: Label) -> Result<()> {
        let refusal = if self.is_in_parallel() {
            invalid("it is within a parallel branch, where a launch can neither yield nor resume")
                .advising("put it before, after or around the `parallel`")
        } else if self.labels.insert(label) {
            self.label_order.push(label);
            return Ok(());
        } else {
            invalid("the program has that label already")
        };
        Err(refusal.reporting(format_args!("add label {label}")))
    }
}
