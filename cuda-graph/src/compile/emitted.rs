//! What has become of a program's nodes in a graph, and so what those must be given when their work changes.

use std::borrow::Cow;

use cuda_handles::{Error, ErrorKind, GridWait, Result};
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
    /// Whether a programmatic edge leads to it.
    pub(super) starts_early: bool,
}

/// What has become of a program's node.
#[derive(Clone, Default)]
pub(crate) struct EmittedNode {
    /// One for each pass of an unrolled loop. A parallel or wired part has none, and neither has a gate.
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
    /// For a drawing: the graph's edges, each with the program's.
    pub(crate) edges: Vec<([Slot; 2], (Dependency, NodeId))>,
}

/// The work that a node is given.
pub(crate) struct Resolved<'a> {
    pub(crate) operation: Cow<'a, Operation>,
    /// What runs in the place of its kernel. It stands apart, so that a patch need not clone the operation.
    pub(crate) twin: Option<KernelAction>,
}

impl Resolved<'_> {
    pub(crate) fn into_operation(self) -> Operation {
        let mut operation = self.operation.into_owned();
        if let Some(twin) = self.twin {
            operation.0.action = Action::Kernel(twin);
        }
        operation
    }
}

impl Emitted {
    /// `operation`, as this instance of `node` must be given it. That can be refused, and then needs a new graph.
    #[inline]
    pub(crate) fn resolved<'a>(
        &self,
        (node, instance): (NodeId, usize),
        operation: &'a Operation,
    ) -> Result<Resolved<'a>> {
        let Instance { gating, starts_early, .. } = self.nodes[node.0].instances[instance];
        let resolved = self.placed(node, gating, operation)?;
        match resolved.operation.0.action.as_kernel().map(|kernel| kernel.wait()) {
            Some(wait) if starts_early && wait != GridWait::First => Err(starts_too_early(wait)),
            _ => Ok(resolved),
        }
    }

    /// Refuses work that would waste too much time behind the closed gates of `node`. It would be right there all the same.
    #[inline]
    pub(crate) fn expect_short(&self, node: NodeId, operation: &Operation) -> Result<()> {
        let Some(overlap) = self.overlap.as_ref().filter(|_| self.gates.is_some()) else {
            return Ok(());
        };
        let EmittedNode { instances, is_made_kernel, .. } = &self.nodes[node.0];
        let is_long = || {
            let mut operation = Cow::Borrowed(operation);
            if *is_made_kernel {
                overlap.as_kernel(operation.to_mut());
            }
            operation.0.action.launch().is_some_and(|launch| overlap.cost(&launch) > MAX_GUARD_COST)
        };
        if instances.iter().any(|it| it.gating.gate.is_some()) && is_long() {
            let cause = "a step stands behind a gate, and its grid has grown too large for that";
            return Err(Error::new(ErrorKind::UpdateRefused, cause));
        }
        Ok(())
    }

    /// As [`resolved`](Self::resolved), whatever its edges are.
    #[inline]
    pub(super) fn placed<'a>(
        &self,
        node: NodeId,
        gating: Gating,
        operation: &'a Operation,
    ) -> Result<Resolved<'a>> {
        let (mut operation, is_made_kernel) =
            (Cow::Borrowed(operation), self.nodes[node.0].is_made_kernel);
        if is_made_kernel && let Some(overlap) = &self.overlap {
            overlap.as_kernel(operation.to_mut());
        }
        let gate = self.gates.as_ref().and_then(|gates| gates.apply(node, gating, &mut operation));
        if !self.conditions.is_empty() && operation.0.uses.conditions().next().is_some() {
            operation.to_mut().0.resolve(self.description, &self.conditions);
        }
        let Some(overlap) = self.overlap.as_ref().filter(|_| self.runs_twins) else {
            return Ok(Resolved { operation, twin: None });
        };
        // A copy or a fill that can run as a twin is a plain kernel to the graph, so that it can go on to any size.
        if (is_made_kernel || gate.is_some())
            && let Some(launch) = operation.0.action.stand_in()
        {
            operation.to_mut().0.action = Action::Kernel(launch);
        }
        let can_be_twin = gate.is_some() || operation.0.action.as_kernel().is_some();
        let twin = if can_be_twin { overlap.as_twin(&operation, gate)? } else { None };
        Ok(Resolved { operation, twin })
    }
}

#[cold]
fn starts_too_early(wait: GridWait) -> Error {
    let cause = format!("a step starts beside the one before it, and its new kernel {wait}");
    Error::new(ErrorKind::UpdateRefused, cause)
}
