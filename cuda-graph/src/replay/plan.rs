//! The description that a replay and its instances share, and the work that a step of it gives.

use std::{
    cell::RefCell,
    sync::{Arc, Mutex},
};

use cuda_handles::{CallbackResult, Error, Result};

use super::{
    parameter::{Bound, Reads, Unasked, Values},
    ring::{Output, RingPlan},
    status::Label,
};
use crate::{
    base::{
        budget::Budget,
        id::{ConditionIndex, GraphId},
        sync::lock,
    },
    device::context::Context,
    exec::InstantiateOptions,
    graph::{Graph, fits_in_body},
    op::{ConditionalKind, Operation, OperationData},
    stream::capture::{Capture, CaptureOptions},
};

/// How many steps were added before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StepIndex(pub(crate) usize);

type Describe = dyn Fn(&Values<'_>) -> Result<Operation> + Send + Sync;
type Record = dyn Fn(&Capture, &Values<'_>) -> CallbackResult + Send + Sync;

pub(crate) struct Block {
    label: Arc<str>,
    options: CaptureOptions,
    record: Box<Record>,
}

#[derive(Clone)]
pub(crate) enum Source {
    Operation(Arc<Describe>),
    Block(Arc<Block>),
    Conditional(ConditionalKind, ConditionIndex),
}

impl Source {
    pub(crate) fn operation<O: Into<Operation>>(
        describe: impl Fn(&Values<'_>) -> Result<O> + Send + Sync + 'static,
    ) -> Self {
        Self::Operation(Arc::new(move |values| describe(values).map(Into::into)))
    }

    pub(crate) fn block(
        label: Arc<str>,
        options: CaptureOptions,
        record: impl Fn(&Capture, &Values<'_>) -> CallbackResult + Send + Sync + 'static,
    ) -> Self {
        Self::Block(Arc::new(Block { label, options, record: Box::new(record) }))
    }
}

/// A conditional step, and which of its bodies.
pub(crate) type Within = Option<(StepIndex, usize)>;

pub(crate) struct StepPlan {
    pub(crate) source: Source,
    /// Earlier steps, in the same body.
    pub(crate) after: Vec<StepIndex>,
    pub(crate) within: Within,
    /// How many steps the caller gave before this one, which is what errors call it.
    pub(crate) number: usize,
    /// Whether it is the caller's step of that number, and not one of the library's.
    pub(crate) is_given: bool,
    /// Whether it is a kernel that can be started beside the one before it, and then waits for that itself.
    pub(crate) can_overlap: bool,
}

/// The nodes and conditions of one graph. Kernels take the conditions as
/// [placeholders](crate::Condition::placeholder).
#[derive(Default)]
pub(crate) struct Wiring {
    pub(crate) steps: Vec<StepPlan>,
    /// The label and the initial value of each.
    pub(crate) conditions: Vec<(Arc<str>, u32)>,
}

/// What a step does, given the parameters' values.
#[derive(Clone)]
pub(super) enum Work {
    Operation(Operation),
    /// It is embedded as a child node.
    Block(Arc<Graph>),
    /// It is moved into a child node, and so each graph needs a recording of its own.
    Allocating(Arc<Allocating>),
    /// It never changes.
    Conditional(ConditionalKind, ConditionIndex),
}

impl Work {
    #[inline(always)]
    pub(super) fn parts(&self) -> Option<&OperationData> {
        if let Self::Operation(operation) = self { Some(&operation.0) } else { None }
    }

    /// Whether a conditional node can skip it.
    pub(super) fn fits_in_body(&self) -> bool {
        match self {
            Self::Operation(operation) => fits_in_body(&operation.0.action),
            Self::Block(block) => block.definition.actions().all(fits_in_body),
            Self::Allocating(_) => false,
            Self::Conditional(..) => true,
        }
    }

    /// Whether both do the same. A block does so only if it is the very same recording.
    #[inline(always)]
    pub(super) fn is_same(&self, other: &Self) -> bool {
        let has_other_owner = |(old, new): (&OperationData, &OperationData)| {
            old.uses.owners().zip(new.uses.owners()).any(|(old, new)| old != new)
        };
        !self.parts().zip(other.parts()).is_some_and(has_other_owner) && self.is_same_in_full(other)
    }

    #[inline(never)]
    fn is_same_in_full(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Operation(old), Self::Operation(new)) => old.0.is_same(&new.0),
            (Self::Block(old), Self::Block(new)) => Arc::ptr_eq(old, new),
            (Self::Allocating(old), Self::Allocating(new)) => Arc::ptr_eq(old, new),
            (Self::Conditional(..), _) => true,
            _ => false,
        }
    }
}

/// A block whose recording has allocations.
pub(super) struct Allocating {
    block: Arc<Block>,
    /// Those that it asked for, and placeholders.
    values: Vec<Bound>,
    /// Until a graph takes it.
    first: Mutex<Option<Graph>>,
}

impl Allocating {
    pub(super) fn recording(&self, plan: &Plan) -> Result<Graph> {
        let first = lock(&self.first).take();
        first.map_or_else(|| Ok(plan.capture(&self.block, &self.values)?.0), Ok)
    }
}

/// A way into a program that has a graph of its own.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    At(Label),
    /// At the top, or nowhere if the launch before has yielded.
    UnlessYielded,
}

/// What a replay knows of its program.
pub(crate) struct Program {
    /// If it has checkpoints.
    pub(crate) status: Option<Output<u64>>,
    pub(crate) wire: Box<dyn Fn(Start) -> Result<Wiring> + Send + Sync>,
}

pub(super) struct Plan {
    pub(super) id: GraphId,
    pub(super) context: Context,
    pub(super) wiring: Wiring,
    pub(super) program: Option<Program>,
    /// By parameter.
    pub(super) names: Vec<&'static str>,
    pub(super) rings: Vec<RingPlan>,
    /// How many an input has, and an output keeps.
    pub(super) slots: usize,
    pub(super) budget: Budget,
    pub(super) options: InstantiateOptions,
}

impl Plan {
    /// Runs the step's closure, which leaves in `values` the parameters that it has asked for.
    #[inline(always)]
    pub(super) fn describe(
        &self,
        step: StepIndex,
        source: &Source,
        values: &Values<'_>,
    ) -> Result<Work> {
        match source {
            Source::Operation(describe) => describe(values)
                .map(Work::Operation)
                .map_err(|error| self.blame(error, "describe", step)),
            Source::Conditional(kind, condition) => Ok(Work::Conditional(*kind, *condition)),
            Source::Block(block) => self.record(block, values),
        }
    }

    #[cold]
    pub(super) fn blame(&self, error: Error, verb: &str, step: StepIndex) -> Error {
        error.reporting(format_args!("{verb} step {}", self.wiring.steps[step.0].number))
    }

    #[inline]
    pub(super) fn values<'a>(&self, all: &'a [Bound]) -> Values<'a> {
        Values { replay: self.id, all, is_block: false, known: None, reads: RefCell::default() }
    }

    /// Also returns the parameters that the block has asked for.
    fn capture(
        &self,
        Block { label, options, record }: &Block,
        all: &[Bound],
    ) -> Result<(Graph, Reads)> {
        let values = Values { is_block: true, ..self.values(all) };
        let (graph, ()) =
            Graph::capture_with(&self.context, options.clone(), |c| record(c, &values)).map_err(
                |e| e.reporting(format_args!("record `{label}`")).with_label(Some(label)),
            )?;
        Ok((graph.label(label.clone()), values.reads.into_inner()))
    }

    #[inline(never)]
    fn record(&self, block: &Arc<Block>, values: &Values<'_>) -> Result<Work> {
        let (graph, reads) = self.capture(block, values.all)?;
        values.reads.borrow_mut().extend_from_slice(&reads);
        if graph.definition.allocations.is_empty() {
            return Ok(Work::Block(Arc::new(graph)));
        }
        let mut asked = vec![Arc::new(Unasked) as Bound; values.all.len()];
        reads.iter().for_each(|read| asked[read.0] = values.all[read.0].clone());
        let (block, first) = (block.clone(), Mutex::new(Some(graph)));
        Ok(Work::Allocating(Arc::new(Allocating { block, values: asked, first })))
    }
}
