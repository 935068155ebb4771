//! All that a builder has been given, which a replay and its instances share.

use std::sync::{Arc, OnceLock};

use cuda_handles::{CallbackResult, Error, ErrorKind, Result};
use rustc_hash::FxHashMap;

use super::{
    Output, Parameter, ParameterIndex, Parameters, Predicate, Values, ring::RingPlan,
    scratch::ScratchPlan,
};
use crate::{
    base::{budget::Budget, sync::get_or_make},
    compile::{self, Block, Emitter, Expanded, HelperKernels, Overlap},
    device::context::Context,
    exec::InstantiateOptions,
    graph::{FIRST_WITH_SWITCH, Graph},
    memory::buffer::{DeviceBuffer, PinnedBuffer},
    op::Operation,
    passes::Target,
    program::{Checkpoint, Label, Program, Resource, ScratchId, StepId},
    stream::capture::{Capture, CaptureOptions},
};

/// How many launches ahead of the device the host can write an input by default.
const SLOTS: usize = 16;

type Describe = dyn Fn(&Values<'_>) -> Result<Operation> + Send + Sync;
type Record = dyn Fn(&Capture, &Values<'_>) -> CallbackResult + Send + Sync;

pub(super) struct BlockRecipe {
    pub(super) label: Arc<str>,
    pub(super) options: CaptureOptions,
    pub(super) record: Box<Record>,
}

/// How a step's work is made from the parameters' values.
#[derive(Clone)]
pub(super) enum Recipe {
    Operation(Arc<Describe>),
    Block(Arc<BlockRecipe>),
    Graph(Arc<Block>),
}

impl Recipe {
    pub(super) fn operation<O: Into<Operation>>(
        describe: impl Fn(&Values<'_>) -> Result<O> + Send + Sync + 'static,
    ) -> Self {
        Self::Operation(Arc::new(move |values| describe(values).map(Into::into)))
    }

    pub(super) fn block(
        label: Arc<str>,
        options: CaptureOptions,
        record: impl Fn(&Capture, &Values<'_>) -> CallbackResult + Send + Sync + 'static,
    ) -> Self {
        Self::Block(Arc::new(BlockRecipe { label, options, record: Box::new(record) }))
    }

    pub(super) fn graph(graph: &Graph) -> Result<Self> {
        let copy = graph.definition.expect_copyable().and_then(|()| graph.try_clone()?.stripped());
        (copy.and_then(Block::of_graph).map(|block| Self::Graph(Arc::new(block))))
            .map_err(|error| graph.blame_embedding(error))
    }
}

/// What a program that can stop has for its helpers.
#[derive(Clone, Copy)]
pub(crate) struct Yielding {
    pub(super) stop: Parameter<DeviceBuffer<u64>>,
    pub(crate) status: Output<u64>,
    /// They pass on the status of the launch before.
    pub(super) prelude: [StepId; 2],
}

/// A way into a program. Each has a graph of its own.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    Top,
    At(Label),
    /// At the top, or nowhere if the launch before has yielded.
    UnlessYielded,
}

pub(crate) struct Description {
    pub(crate) context: Context,
    pub(crate) parameters: Arc<Parameters>,
    /// As it was written.
    pub(crate) program: Program,
    pub(super) steps: Vec<Recipe>,
    pub(super) words: Vec<Predicate>,
    pub(super) checkpoints: FxHashMap<Label, Checkpoint>,
    /// Those that the program declares, and then one for the temporaries of each of `blocks`.
    pub(crate) scratch: Vec<ScratchPlan>,
    /// In order.
    pub(super) blocks: Vec<StepId>,
    /// How many of the parameters the builder was given. The rest are the library's own.
    pub(super) given_parameters: usize,
    /// In the order of their parameters.
    pub(crate) rings: Vec<RingPlan>,
    pub(crate) yielding: Option<Yielding>,
    pub(super) monitor: Option<Parameter<PinnedBuffer<u32>>>,
    /// How many an input has, and an output keeps.
    pub(crate) slots: usize,
    pub(crate) budget: Budget,
    pub(crate) options: InstantiateOptions,
    pub(crate) optimizes: bool,
    /// Once a helper needs them.
    kernels: OnceLock<HelperKernels>,
}

impl Description {
    pub(super) fn new(context: &Context) -> Self {
        let (program, steps, words, scratch, rings, yielding, budget, options, kernels) =
            Default::default();
        let (context, parameters) = (context.clone(), Arc::new(Parameters::new()));
        Self {
            context,
            parameters,
            program,
            steps,
            words,
            checkpoints: FxHashMap::default(),
            scratch,
            blocks: Vec::new(),
            given_parameters: 0,
            rings,
            yielding,
            monitor: None,
            slots: SLOTS,
            budget,
            options,
            optimizes: true,
            kernels,
        }
    }

    pub(super) fn kernels(&self) -> Result<&HelperKernels> {
        get_or_make(&self.kernels, || HelperKernels::load(&self.context))
    }

    pub(crate) fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// Whether the builder was given it. The others are the library's own.
    pub(crate) fn is_given(&self, step: StepId) -> bool {
        self.yielding.is_none_or(|it| !it.prelude.contains(&step))
    }

    pub(crate) fn word_count(&self) -> usize {
        self.words.len()
    }

    pub(crate) fn declared_scratch(&self) -> &[ScratchPlan] {
        &self.scratch[..self.scratch.len() - self.blocks.len()]
    }

    /// The scratch buffer for what the block of `step` allocates.
    pub(super) fn temporaries_of(&self, step: StepId) -> ScratchId {
        ScratchId(self.declared_scratch().len() + self.blocks.partition_point(|it| it.0 < step.0))
    }

    /// Where a resume at `label` starts.
    pub(crate) fn start_at(&self, label: Label) -> Start {
        Start::At(self.checkpoints.get(&label).and_then(|it| it.resume_point).unwrap_or(label))
    }

    /// The flag of the checkpoint with this label, if there is one.
    pub(crate) fn flag(
        &self,
        label: Label,
        values: &Values<'_>,
    ) -> Result<Option<DeviceBuffer<u8>>> {
        let Some(checkpoint) = self.checkpoints.get(&label) else { return Ok(None) };
        Ok(self.words[checkpoint.flag.0].get(values, &self.context)?.as_word().cloned())
    }

    pub(crate) fn lower(&self, start: Start) -> Result<Program> {
        let may_be_stopped = start == Start::UnlessYielded;
        let has_switch = self.context.handle().driver().version() >= FIRST_WITH_SWITCH;
        let (reports, can_be_cancelled) = (self.yielding.is_some(), self.monitor.is_some());
        let target = Target { has_switch, reports, may_be_stopped, can_be_cancelled };
        let label = if let Start::At(label) = start { Some(label) } else { None };
        let prelude =
            self.yielding.as_ref().filter(|_| may_be_stopped).map_or(&[][..], |it| &it.prelude);
        compile::lower(&self.program, label, prelude, target)
            .ok_or_else(|| Error::new(ErrorKind::NotFound, "it has no such label"))
    }

    /// For one of its ordered programs, whose nodes have been described.
    pub(crate) fn emitter<'a>(
        &self,
        expanded: &'a Expanded<'a>,
        may_overlap: bool,
    ) -> Result<Emitter<'a>> {
        let overlap =
            if self.optimizes && may_overlap { Overlap::of(&self.context)? } else { None };
        Emitter::new(expanded, self.parameters.id, overlap)
    }

    /// Of a scratch buffer, an input or an output.
    pub(crate) fn name_of(&self, resource: Resource) -> Option<String> {
        let parameter = match resource {
            Resource::Scratch(scratch) => self.scratch[scratch.0].parameter,
            Resource::Slot(index) => ParameterIndex(index),
            _ => return None,
        };
        Some(self.parameters.name(parameter).into())
    }
}
