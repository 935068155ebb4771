//! The slots that one replay has for an input or an output, and the outputs of one launch.

use std::{fmt, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{ReadGuard, Result};

use super::yields::Report;
use crate::{
    device::context::Context,
    flow::{Output, ParameterIndex, Parameters, RingKind, RingSlot, ring::RingPlan},
    memory::buffer::PinnedBuffer,
};

pub(super) struct Ring {
    pub(super) slots: Vec<RingSlot>,
    /// The one that the parameter is bound to.
    pub(super) current: usize,
    /// How many launches go by until the slots are searched for free ones again.
    searches_in: usize,
}

impl Ring {
    /// An input goes round all its slots. An output gets another only when all are leased.
    pub(super) fn new(plan: &RingPlan, context: &Context, input_slots: usize) -> Result<Self> {
        let count = if plan.kind == RingKind::Input { input_slots } else { 1 };
        let slots = (0..count).map(|_| plan.new_slot(context));
        Ok(Self { slots: slots.collect::<Result<_>>()?, current: 0, searches_in: 0 })
    }

    pub(super) fn bound(&self) -> &RingSlot {
        &self.slots[self.current]
    }

    /// Gives up free slots for as long as there are more than `count` in all, and returns a free
    /// one, the bound one if it can. The more are held beyond `count`, the less often this looks at
    /// them.
    #[inline]
    pub(super) fn sweep(&mut self, count: usize, on_drop: impl FnMut(&RingSlot)) -> Option<usize> {
        let is_free = !self.bound().is_leased();
        let burst_has_ended = is_free && self.current > 0 && !self.slots[0].is_leased();
        if let Some(later) = self.searches_in.checked_sub(1).filter(|_| !burst_has_ended) {
            self.searches_in = later;
            return is_free.then_some(self.current);
        }
        self.shrink_to(count, on_drop);
        self.searches_in = self.slots.len().saturating_sub(count) / 8;
        is_free.then_some(self.current).or_else(|| self.slots.iter().position(|s| !s.is_leased()))
    }

    #[inline]
    fn shrink_to(&mut self, count: usize, mut on_drop: impl FnMut(&RingSlot)) {
        let mut index = self.slots.len();
        while self.slots.len() > count && index > 0 {
            index -= 1;
            if index != self.current && !self.slots[index].is_leased() {
                on_drop(&self.slots.remove(index));
                self.current -= usize::from(index < self.current);
            }
        }
    }
}

/// The outputs and the status of one launch, from
/// [`Replay::launch_with_outputs`](crate::Replay::launch_with_outputs). No later launch writes them
/// for as long as this exists.
///
/// An output whose step was skipped is as the launch before left it, which takes a copy if that
/// launch's outputs are still held. A step can be skipped by a branch, a loop, a yield, a
/// [resume](crate::Replay::resume), or [its own closure](crate::Values::skip_if). Of an output
/// whose step has run, only the elements that it wrote have a meaning.
pub struct Outputs {
    pub(super) parameters: Arc<Parameters>,
    pub(super) slots: Vec<(ParameterIndex, RingSlot)>,
    /// Of a program with checkpoints.
    pub(super) report: Option<Report>,
}

impl Outputs {
    /// The elements of `output`.
    ///
    /// # Errors
    /// [`Yielded`](crate::ErrorKind::Yielded) if the launch ran nothing, because an earlier one
    /// yielded.
    pub fn read<T: Pod>(&self, output: Output<T>) -> Result<ReadGuard<'_, T>> {
        let name = self.parameters.name(self.parameters.index_of(output.0)?);
        self.expect_run().map_err(|error| error.reporting(format_args!("read output `{name}`")))?;
        self.slot_of(output)
    }

    pub(super) fn slot_of<T: Pod>(&self, output: Output<T>) -> Result<ReadGuard<'_, T>> {
        let index = self.parameters.index_of(output.0)?;
        let (_, slot) = &self.slots[self.slots.partition_point(|&(ours, _)| ours < index)];
        slot.buffer.downcast_ref::<PinnedBuffer<T>>().expect("the key has its ring's type").read()
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Outputs({})", self.slots.len())
    }
}
