//! The gates of one graph, which [`passes::gate`] chooses, and the work that reads and sets them.
#![allow(unsafe_code)]

use std::borrow::Cow;

use cuda_handles::{DeviceMemory, Result, sys::CUdeviceptr};

use super::{
    helper,
    overlap::Overlap,
    work::{Task, Work},
};
use crate::{
    base::id::ConditionIndex,
    device::context::Context,
    op::{Field, Operation, Ungated},
    passes::{self, Form},
    program::{NodeId, Op, Program},
};

/// Where a node stands among the gates.
#[derive(Clone, Copy, Default)]
pub(super) struct Gating {
    /// The innermost one that it stands behind.
    pub(super) gate: Option<ConditionIndex>,
    /// Whether it is in a pass of an unrolled loop that sets the WHILE node's condition, and not
    /// the loop's gate.
    pub(super) sets_condition: bool,
}

#[derive(Clone)]
pub(crate) struct Gates {
    /// By condition.
    pub(crate) forms: Vec<Form>,
    /// By node.
    is_helper: Vec<bool>,
    /// One for each condition, if any is a gate. The launches of a graph's one executable run in
    /// turn, and so can share them.
    words: Option<DeviceMemory>,
}

impl Work {
    /// The time that it wastes behind a closed gate, as [`passes::gate`] counts it.
    pub(crate) fn gated_cost(&self, overlap: &Overlap) -> Result<u64, Ungated> {
        let Task::Operation(operation) = &self.task else { return Err(Ungated::NoKernel) };
        // Helpers wait, so a program that has any runs short copies and fills as kernels.
        overlap.gated_cost(operation, Overlap::prefers_kernel(&operation.0.action))
    }
}

impl Gates {
    pub(super) fn new(
        context: &Context,
        (program, work): (&Program, &[&Work]),
        overlap: &Overlap,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let forms = passes::gate(
            program,
            &|node| work[node.0].gated_cost(overlap).ok(),
            earlier.map(|it| &*it.forms),
        );
        let has_any = forms.iter().any(|form| !matches!(form, Form::Node(_)));
        // SAFETY: only the nodes behind a gate read it. Lowering puts a helper that sets it before
        // them, and that helper writes it even behind a closed gate.
        let allocate =
            || unsafe { DeviceMemory::uninit(context.handle(), forms.len() * size_of::<u32>()) };
        let words = has_any.then(allocate).transpose()?;
        let is_helper = program.nodes.iter().map(|node| matches!(node.op, Op::Helper(_))).collect();
        Ok(Self { forms, is_helper, words })
    }

    /// Has a helper read its gate, and set those among its conditions. For a step, returns the gate
    /// that its twin must read.
    pub(super) fn apply(
        &self,
        node: NodeId,
        gating: Gating,
        operation: &mut Cow<'_, Operation>,
    ) -> Option<CUdeviceptr> {
        let words = self.words.as_ref()?;
        let address =
            |it: ConditionIndex| words.address() + (it.0 * size_of::<u32>()) as CUdeviceptr;
        let as_gate = |condition: ConditionIndex| match self.forms[condition.0] {
            Form::Node(_) => None,
            Form::Unrolled(_) if gating.sets_condition => None,
            Form::Gate | Form::Unrolled(_) => Some(address(condition)),
        };
        let (gate, is_helper) = (gating.gate.map(address), self.is_helper[node.0]);
        if is_helper {
            helper::give_gates(&mut operation.to_mut().0, gate, as_gate);
        }
        if is_helper || gate.is_some() {
            operation.to_mut().0.uses.keep(Field::Whole, words.owner());
        }
        gate.filter(|_| !is_helper)
    }
}
