//! What has become of a program's nodes in a graph, and so what those must be given when their work
//! changes.

use std::borrow::Cow;

use cuda_handles::{Error, ErrorKind, GridWait, Result, sys::CUdeviceptr};
use smallvec::SmallVec;

use super::{
    gates::{Gates, Gating},
    overlap::{Obstacle, Overlap},
};
use crate::{
    base::id::{GraphId, Slot},
    op::{Action, Condition, KernelAction, Operation},
    passes::MAX_GUARD_COST,
    program::{Dependency, NodeId},
};

/// One node of the graph.
#[derive(Clone, Copy)]
pub(crate) struct Instance {
    pub(crate) slot: Slot,
    pub(super) gating: Gating,
    /// Whether a programmatic edge of the replay's own making leads to it.
    pub(super) starts_early: bool,
}

/// What has become of a program's node.
#[derive(Clone, Default)]
pub(crate) struct EmittedNode {
    /// One for each pass of an unrolled loop. A parallel or wired part has none, and neither has a
    /// gate.
    pub(crate) instances: SmallVec<[Instance; 1]>,
    /// Whether it runs as a kernel a copy or a fill that the driver could run.
    pub(crate) is_made_kernel: bool,
    /// Why one of the edges to it is not programmatic.
    pub(crate) obstacle: Option<Obstacle>,
}

/// What a graph has been given.
pub(crate) struct Emitted {
    pub(crate) nodes: Vec<EmittedNode>,
    /// The helpers' work has its [placeholders](Condition::placeholder) for the conditions.
    pub(super) description: GraphId,
    /// One that is only a gate has none.
    pub(super) conditions: Vec<Option<Condition>>,
    pub(crate) overlap: Option<Overlap>,
    pub(crate) gates: Option<Gates>,
    /// Only a replay's own graph does. The nodes of a capture are its maker's to read and update.
    pub(super) runs_twins: bool,
    /// The outermost nodes that nothing follows.
    pub(crate) ends: Vec<Slot>,
    /// The blocks that are still to be recorded into the graph, each between these two nodes.
    pub(crate) insertions: Vec<(NodeId, [Slot; 2])>,
    /// For a drawing: the graph's edges, each with the program's.
    pub(crate) edges: Vec<([Slot; 2], (Dependency, NodeId))>,
}

impl Emitted {
    /// Gives `take` the work that this instance of `node` must have to do `operation`, and the twin
    /// that runs in the place of its kernel. That stands apart, so that a patch need not clone the
    /// operation. A refusal calls for a new graph.
    #[inline(always)]
    pub(crate) fn resolve<T>(
        &self,
        (node, instance): (NodeId, usize),
        operation: &Operation,
        take: impl FnOnce(&Operation, Option<&KernelAction>) -> Result<T>,
    ) -> Result<T> {
        let Instance { gating, starts_early, .. } = self.nodes[node.0].instances[instance];
        self.place(node, gating, operation, |operation, twin| {
            match operation.0.action.as_kernel().map(|kernel| kernel.wait()) {
                Some(wait) if starts_early && wait != GridWait::First => {
                    Err(starts_too_early(wait))
                }
                _ => take(operation, twin),
            }
        })
    }

    /// As [`resolve`](Self::resolve), whatever its edges are.
    #[inline(always)]
    pub(super) fn place<T>(
        &self,
        node: NodeId,
        gating: Gating,
        operation: &Operation,
        take: impl FnOnce(&Operation, Option<&KernelAction>) -> Result<T>,
    ) -> Result<T> {
        let is_plain = self.conditions.is_empty() && !self.nodes[node.0].is_made_kernel;
        let (adapted, gate) =
            if is_plain { (None, None) } else { self.adapted(node, gating, operation) };
        let operation = adapted.as_ref().unwrap_or(operation);
        let twin = match &self.overlap {
            Some(overlap) if self.runs_twins => overlap.as_twin(operation, gate)?,
            _ => None,
        };
        take(operation, twin.as_ref())
    }

    /// What it becomes, if that is something else, and the gate that its twin must read.
    #[inline(never)]
    fn adapted(
        &self,
        node: NodeId,
        gating: Gating,
        operation: &Operation,
    ) -> (Option<Operation>, Option<CUdeviceptr>) {
        let (mut operation, is_made_kernel) =
            (Cow::Borrowed(operation), self.nodes[node.0].is_made_kernel);
        if is_made_kernel && let Some(overlap) = &self.overlap {
            overlap.as_kernel(operation.to_mut());
        }
        let gate = self.gates.as_ref().and_then(|gates| gates.apply(node, gating, &mut operation));
        if operation.0.uses.conditions().next().is_some() {
            operation.to_mut().0.resolve(self.description, &self.conditions);
        }
        // A copy or a fill that can run as a twin is a plain kernel to the graph, so that it can go
        // on to any size.
        if self.runs_twins
            && (is_made_kernel || gate.is_some())
            && let Some(launch) = operation.0.action.stand_in()
        {
            operation.to_mut().0.action = Action::Kernel(launch);
        }
        (if let Cow::Owned(operation) = operation { Some(operation) } else { None }, gate)
    }

    /// Refuses work that would waste too much time behind the closed gates of `node`. It would be
    /// right there all the same.
    #[inline]
    pub(crate) fn expect_short(&self, node: NodeId, operation: &Operation) -> Result<()> {
        if self.gates.is_some() && self.is_too_long(node, operation) {
            let cause = "a step stands behind a gate, and its grid has grown too large for that";
            return Err(Error::new(ErrorKind::UpdateRefused, cause));
        }
        Ok(())
    }

    #[inline(never)]
    fn is_too_long(&self, node: NodeId, operation: &Operation) -> bool {
        let EmittedNode { instances, is_made_kernel, .. } = &self.nodes[node.0];
        let is_gated = instances.iter().any(|it| it.gating.gate.is_some());
        self.overlap.as_ref().filter(|_| is_gated).is_some_and(|overlap| {
            overlap.gated_cost(operation, *is_made_kernel).is_ok_and(|cost| cost > MAX_GUARD_COST)
        })
    }
}

/// The two as one operation, as a graph takes it.
pub(crate) fn with_twin(operation: &Operation, twin: Option<&KernelAction>) -> Result<Operation> {
    let mut operation = operation.clone();
    if let Some(twin) = twin {
        operation.0.action = Action::Kernel(twin.clone());
    }
    Ok(operation)
}

#[cold]
fn starts_too_early(wait: GridWait) -> Error {
    let cause = format!("a step starts beside the one before it, and its new kernel {wait}");
    Error::new(ErrorKind::UpdateRefused, cause)
}
