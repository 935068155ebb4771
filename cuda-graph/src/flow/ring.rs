//! Inputs and outputs: parameters that a replay itself moves from one pinned slot to another, so
//! that the host can be several launches ahead.

use std::{fmt, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{Owner, Result};

use super::{Bound, Parameter, ParameterIndex, Values};
use crate::{
    device::context::Context,
    memory::buffer::{Allocate, Buffer, PinnedBuffer},
    op::Transfer,
};

macro_rules! key {
    ($(#[$doc:meta])* $key:ident, $getter:ident) => {
        $(#[$doc])*
        pub struct $key<T>(pub(crate) Parameter<PinnedBuffer<T>>);

        impl<T> Clone for $key<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $key<T> {}

        impl<T> fmt::Debug for $key<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($key)).field(&self.0).finish()
            }
        }

        impl<'a> Values<'a> {
            #[doc = concat!("The pinned slot that `", stringify!($getter), "` has for the next launch. A captured block cannot ask for it.")]
            pub fn $getter<T: Pod>(&self, $getter: $key<T>) -> Result<&'a PinnedBuffer<T>> {
                self.slot(stringify!($getter), $getter.0)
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
pub(crate) struct RingSlot {
    pub(crate) buffer: Bound,
    pub(crate) owner: Owner,
    /// Shared with the [`Outputs`] that have yet to be read from it.
    lease: Arc<()>,
}

impl RingSlot {
    pub(crate) fn is_leased(&self) -> bool {
        Arc::strong_count(&self.lease) > 1
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RingKind {
    Input,
    Output,
    /// Memory for the library's own steps, in one slot.
    Private,
}

pub(crate) struct RingPlan {
    pub(crate) parameter: ParameterIndex,
    len: usize,
    pub(crate) kind: RingKind,
    allocate: fn(&Context, usize) -> Result<RingSlot>,
    /// From one slot to another.
    pub(crate) copy: fn(&RingSlot, &RingSlot) -> Result<Transfer>,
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
    pub(crate) fn new<T: Pod, M: Allocate>(
        parameter: ParameterIndex,
        len: usize,
        kind: RingKind,
    ) -> Self {
        Self { parameter, len, kind, allocate: allocate::<T, M>, copy: copy::<T, M> }
    }

    pub(super) fn moved_to(&self, parameter: ParameterIndex) -> Self {
        Self { parameter, ..*self }
    }

    pub(crate) fn new_slot(&self, context: &Context) -> Result<RingSlot> {
        (self.allocate)(context, self.len)
    }
}
