//! Inputs and outputs: parameters that a replay itself moves from one pinned slot to another, so
//! that the host can be several launches ahead.

use std::{fmt, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{Owner, ReadGuard, Result};

use super::parameter::{Bound, Parameter, ParameterIndex, Values};
use crate::{buffer::PinnedBuffer, context::Context, id::GraphId};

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
            #[doc = concat!("The pinned slot that `", stringify!($getter), "` has for the next launch.")]
            pub fn $getter<T: Pod>(&self, $getter: $key<T>) -> Result<&'a PinnedBuffer<T>> {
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
pub(super) struct Slot {
    pub(super) buffer: Bound,
    pub(super) owner: Owner,
    /// Shared with the [`Outputs`] that have yet to be read from it.
    lease: Arc<()>,
}

impl Slot {
    pub(super) fn is_leased(&self) -> bool {
        Arc::strong_count(&self.lease) > 1
    }
}

pub(super) struct RingPlan {
    pub(super) parameter: ParameterIndex,
    len: usize,
    /// Of an input. An output has one slot for each result that is waiting to be read, and one more.
    input_slots: Option<usize>,
    allocate: fn(&Context, usize) -> Result<Slot>,
}

fn allocate<T: Pod>(context: &Context, len: usize) -> Result<Slot> {
    let buffer = PinnedBuffer::<T>::zeroed(context, len)?;
    Ok(Slot { owner: buffer.owner(), buffer: Arc::new(buffer), lease: Arc::default() })
}

impl RingPlan {
    pub(super) fn input<T: Pod>(parameter: ParameterIndex, len: usize) -> Self {
        Self { input_slots: Some(1), ..Self::output::<T>(parameter, len) }
    }

    pub(super) fn output<T: Pod>(parameter: ParameterIndex, len: usize) -> Self {
        Self { parameter, len, input_slots: None, allocate: allocate::<T> }
    }

    pub(super) fn set_input_slots(&mut self, slots: usize) {
        self.input_slots = self.input_slots.and(Some(slots));
    }

    pub(super) fn is_output(&self) -> bool {
        self.input_slots.is_none()
    }

    pub(super) fn new_slot(&self, context: &Context) -> Result<Slot> {
        (self.allocate)(context, self.len)
    }

    pub(super) fn first_slots(&self, context: &Context) -> Result<Ring> {
        let slots = (0..self.input_slots.unwrap_or(1)).map(|_| self.new_slot(context));
        Ok(Ring { slots: slots.collect::<Result<_>>()?, current: 0 })
    }
}

pub(super) struct Ring {
    pub(super) slots: Vec<Slot>,
    /// The one that the parameter is bound to.
    pub(super) current: usize,
}

impl Ring {
    pub(super) fn bound(&self) -> &Slot {
        &self.slots[self.current]
    }
}

/// What one launch wrote to the replay's outputs, from [`Replay::step`](crate::Replay::step). No
/// later launch touches it for as long as this exists.
pub struct Outputs {
    pub(super) replay: GraphId,
    pub(super) slots: Vec<(ParameterIndex, Slot)>,
}

impl Outputs {
    /// The elements of `output`.
    pub fn read<T: Pod>(&self, output: Output<T>) -> Result<ReadGuard<'_, T>> {
        let find = |index| {
            self.slots.iter().find(|(ours, _)| *ours == index).map(|(_, slot)| &slot.buffer)
        };
        output.0.value_in(self.replay, find)?.read()
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Outputs({})", self.slots.len())
    }
}
