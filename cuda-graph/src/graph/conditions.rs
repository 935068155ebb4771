//! The conditions that a graph has.
//!
//! Every condition is made on the outermost graph. The driver's handles repeat from graph to graph,
//! so only this library can notice one of the wrong graph.

use std::sync::Arc;

use cuda_handles::{Error, ErrorKind, Result};

use crate::{
    base::id::{ConditionId, GraphId, Serial, Slot},
    op::Uses,
};

#[derive(Clone)]
pub(super) struct Declared {
    pub(super) label: Arc<str>,
    /// The one that it was last given to, which may have been removed.
    pub(super) node: Option<(Slot, Serial)>,
}

/// By index.
#[derive(Clone, Default)]
pub(crate) struct Conditions(pub(super) Vec<Declared>);

impl Conditions {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// These are the conditions that `graph` has, or had when it was instantiated.
    pub(crate) fn expect(&self, graph: GraphId, id: &ConditionId) -> Result<()> {
        let cause = match id {
            _ if id.graph != graph => "belongs to another graph",
            _ if id.index.0 >= self.len() => "was made after the executable was instantiated",
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::WrongGraph, format!("condition `{}` {cause}", id.label)))
    }

    /// As [`expect`](Self::expect), for each condition that a kernel takes.
    #[inline(never)]
    pub(super) fn check(&self, graph: GraphId, uses: &Uses) -> Result<()> {
        uses.conditions().try_for_each(|id| self.expect(graph, id))
    }
}
