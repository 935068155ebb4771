//! Inputs and outputs: parameters that a replay itself moves from one pinned slot to another, so
//! that the host can be several launches ahead.

use std::{fmt, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{Owner, ReadGuard, Result};

use super::{
    parameter::{Bound, Parameter, ParameterIndex, Values},
    yields::Report,
};
use crate::{
    base::{error::invalid, id::GraphId},
    device::context::Context,
    memory::buffer::{Allocate, Buffer, PinnedBuffer},
    op::Transfer,
};

macro_rules! key {
    ($(#[$doc:meta])* $key:ident, $getter:ident) => {
        $(#[$doc])*
        pub struct $key<T>(pub(super) Parameter<PinnedBuffer<T>>);

        impl<T> Clone for $key<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $key<T> {}

        impl<T> fmt::Debug for $key<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{} `{}`", stringify!($getter), self.0.name)
            }
        }

        impl<'a> Values<'a> {
            #[doc = concat!("The pinned slot that `", stringify!($getter), "` has for the next launch. A captured block cannot ask for it.")]
            pub fn $getter<T: Pod>(&self, $getter: $key<T>) -> Result<&'a PinnedBuffer<T>> {
                if self.is_block {
                    let cause = "it moves at each launch, so the block would be recorded again each \
                        time; copy it in a step of its own";
                    return Err(invalid(cause)
                        .reporting(format_args!("use {:?} in a captured block", $getter)));
                }
                self.get($getter.0)
            }
        }
    };
}

key! {
    /// Host data for each launch, from [`ReplayBuilder::input`](crate::ReplayBuilder::input).
    Input, input
}

key! {
    /// Results of each launch, from [`ReplayBuilder::output`](crate::ReplayBuilder::output).
    Output, output
}

#[derive(Clone)]
pub(super) struct RingSlot {
    pub(super) buffer: Bound,
    pub(super) owner: Owner,
    /// Shared with the [`Outputs`] that have yet to be read from it.
    lease: Arc<()>,
}

impl RingSlot {
    pub(super) fn is_leased(&self) -> bool {
        Arc::strong_count(&self.lease) > 1
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Input,
    Output,
    /// Device memory for the library's own steps, in one slot.
    Scratch,
}

pub(super) struct RingPlan {
    pub(super) parameter: ParameterIndex,
    len: usize,
    pub(super) role: Role,
    allocate: fn(&Context, usize) -> Result<RingSlot>,
    /// From one slot to another.
    pub(super) copy: fn(&RingSlot, &RingSlot) -> Result<Transfer>,
}

fn allocate<T: Pod, M: Allocate>(context: &Context, len: usize) -> Result<RingSlot> {
    let buffer = Buffer::<T, M>::zeroed(context, len)?;
    Ok(RingSlot { owner: buffer.owner(), buffer: Arc::new(buffer), lease: Arc::default() })
}

fn copy<T: Pod, M: Allocate>(from: &RingSlot, to: &RingSlot) -> Result<Transfer> {
    let [from, to] = [from, to].map(|slot| slot.buffer.downcast_ref::<Buffer<T, M>>());
    let (from, to) = from.zip(to).expect("a ring's slots are of its type");
    Transfer::new(&from.as_bytes(), &to.as_bytes())
}

impl RingPlan {
    pub(super) fn new<T: Pod, M: Allocate>(
        parameter: ParameterIndex,
        len: usize,
        role: Role,
    ) -> Self {
        Self { parameter, len, role, allocate: allocate::<T, M>, copy: copy::<T, M> }
    }

    pub(super) fn new_slot(&self, context: &Context) -> Result<RingSlot> {
        (self.allocate)(context, self.len)
    }

    /// An input goes round all its slots. An output gets another only when all are leased.
    pub(super) fn first_slots(&self, context: &Context, input_slots: usize) -> Result<Ring> {
        let slots = (0..if self.role == Role::Input { input_slots } else { 1 })
            .map(|_| self.new_slot(context));
        Ok(Ring { slots: slots.collect::<Result<_>>()?, current: 0, searches_in: 0 })
    }
}

pub(super) struct Ring {
    pub(super) slots: Vec<RingSlot>,
    /// The one that the parameter is bound to.
    pub(super) current: usize,
    /// How many launches go by until the slots are searched for free ones again.
    searches_in: usize,
}

impl Ring {
    pub(super) fn bound(&self) -> &RingSlot {
        &self.slots[self.current]
    }

    /// Gives up free slots for as long as there are more than `count` in all, and returns a free one, the
    /// bound one if it can. The more are held beyond `count`, the less often this looks at them.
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

/// The replay's outputs after one launch, from [`Replay::launch_with_outputs`](crate::Replay::launch_with_outputs). No
/// later launch touches them for as long as this exists. An output whose step was skipped, by a branch, a loop,
/// a yield or a [resume](crate::Replay::resume), is as the launch before left it. Otherwise only the elements that the
/// launch wrote have a meaning.
pub struct Outputs {
    pub(super) replay: GraphId,
    pub(super) slots: Vec<(ParameterIndex, RingSlot)>,
    /// Of a program with checkpoints.
    pub(super) report: Option<Report>,
}

impl Outputs {
    /// The elements of `output`.
    ///
    /// # Errors
    /// [`Yielded`](crate::ErrorKind::Yielded) if the launch ran nothing, because an earlier one yielded.
    pub fn read<T: Pod>(&self, output: Output<T>) -> Result<ReadGuard<'_, T>> {
        self.expect_run().map_err(|error| error.reporting(format_args!("read {output:?}")))?;
        self.slot_of(output)
    }

    pub(super) fn slot_of<T: Pod>(&self, output: Output<T>) -> Result<ReadGuard<'_, T>> {
        let find = |index: ParameterIndex| {
            let position = self.slots.binary_search_by_key(&index.0, |(ours, _)| ours.0).ok()?;
            Some(&self.slots[position].1.buffer)
        };
        output.0.value_in(self.replay, find)?.read()
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Outputs({})", self.slots.len())
    }
}
