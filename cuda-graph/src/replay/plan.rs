//! The description that a replay and its instances share, and the work that a step of it gives.

use std::{cell::RefCell, sync::Arc};

use cuda_handles::{CallbackResult, Result};

use super::{
    budget::Budget,
    parameter::{Bound, Reads, Values},
    ring::RingPlan,
};
use crate::{
    capture::{Capture, CaptureOptions},
    context::Context,
    exec::InstantiateOptions,
    graph::Graph,
    id::GraphId,
    op::Operation,
};

/// How many steps were added before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StepIndex(pub(super) usize);

type Describe = dyn Fn(&Values<'_>) -> Result<Operation> + Send + Sync;
type Record = dyn Fn(&Capture, &Values<'_>) -> CallbackResult + Send + Sync;

pub(super) struct Block {
    pub(super) label: Arc<str>,
    pub(super) options: CaptureOptions,
    pub(super) record: Box<Record>,
}

#[derive(Clone)]
pub(super) enum Source {
    Operation(Arc<Describe>),
    Block(Arc<Block>),
}

pub(super) struct StepPlan {
    pub(super) source: Source,
    /// Earlier steps.
    pub(super) after: Vec<StepIndex>,
}

/// What a step does, given the parameters' values.
pub(super) enum Work {
    Operation(Operation),
    /// It is embedded as a child node.
    Block(Box<Graph>),
}

pub(super) struct Plan {
    pub(super) id: GraphId,
    pub(super) context: Context,
    pub(super) steps: Vec<StepPlan>,
    /// By parameter.
    pub(super) names: Vec<&'static str>,
    pub(super) rings: Vec<RingPlan>,
    /// How many an input has, and an output keeps.
    pub(super) slots: usize,
    pub(super) budget: Budget,
    pub(super) options: InstantiateOptions,
}

impl Plan {
    /// Runs the step's closure. Also returns the parameters that it asked for.
    #[inline]
    pub(super) fn describe(
        &self,
        step: StepIndex,
        source: &Source,
        values: &[Bound],
    ) -> Result<(Work, Reads)> {
        let is_block = matches!(source, Source::Block(_));
        let values = Values { replay: self.id, all: values, is_block, reads: RefCell::default() };
        let work = match source {
            Source::Operation(describe) => Work::Operation(
                describe(&values)
                    .map_err(|e| e.attempting(format_args!("describe step {}", step.0)))?,
            ),
            Source::Block(block) => self.record(block, &values)?,
        };
        Ok((work, values.reads.into_inner()))
    }

    #[inline(never)]
    fn record(
        &self,
        Block { label, options, record }: &Block,
        values: &Values<'_>,
    ) -> Result<Work> {
        let (graph, ()) =
            Graph::capture_with(&self.context, options.clone(), |c| record(c, values)).map_err(
                |e| e.attempting(format_args!("record `{label}`")).with_label(Some(label)),
            )?;
        Ok(Work::Block(Box::new(graph.label(label.clone()))))
    }
}
