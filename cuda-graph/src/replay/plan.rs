//! The description that a replay and its instances share, and the work that a step of it gives.

use std::{cell::RefCell, sync::Arc};

use cuda_handles::{CallbackResult, Error, Result};

use super::{
    budget::Budget,
    parameter::{Bound, Reads, Values},
    ring::RingPlan,
};
use crate::{
    capture::Capture, context::Context, exec::InstantiateOptions, graph::Graph, id::GraphId,
    op::Operation,
};

/// How many steps were added before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StepIndex(pub(super) usize);

type Describe = dyn Fn(&Values<'_>) -> Result<Operation> + Send + Sync;
type Record = dyn Fn(&Capture, &Values<'_>) -> CallbackResult + Send + Sync;

pub(super) enum Source {
    Operation(Box<Describe>),
    Block { label: Arc<str>, record: Box<Record> },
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
    pub(super) rings: Vec<RingPlan>,
    pub(super) budget: Budget,
    pub(super) options: InstantiateOptions,
}

impl Plan {
    /// Runs the step's closure. Also returns the parameters that it asked for.
    #[inline]
    pub(super) fn describe(&self, step: StepIndex, values: &[Bound]) -> Result<(Work, Reads)> {
        let values = Values { replay: self.id, all: values, reads: RefCell::default() };
        let work = match &self.steps[step.0].source {
            Source::Operation(describe) => describe(&values)
                .map(Work::Operation)
                .map_err(|error| error.attempting(format_args!("describe step {}", step.0))),
            Source::Block { label, record } => {
                Graph::capture(&self.context, |c| record(c, &values))
                    .map(|(graph, ())| Work::Block(Box::new(graph.label(label.clone()))))
                    .map_err(|e: Error| {
                        e.attempting(format_args!("record `{label}`")).with_label(Some(label))
                    })
            }
        };
        Ok((work?, values.reads.into_inner()))
    }
}
