//! Buffers that exist only while their graph runs.

use std::{ops::Range, sync::Arc};

use cuda_handles::{AccessMode, Context, Owner, Result, sys::CUdeviceptr};

use super::{
    Buffer,
    memory::{Condition, Memory, MemoryKind, Storage},
};
use crate::id::AllocationId;

/// A [`Buffer`] that each launch of one graph allocates and frees, from
/// [`Graph::allocate`](crate::Graph::allocate).
///
/// Only nodes of that graph which follow the allocation can use it. Every other target refuses it.
pub type GraphBuffer<T> = Buffer<T, GraphMemory>;

/// The memory of a [`GraphBuffer`].
#[derive(Clone, Debug)]
pub struct GraphMemory {
    pub(crate) id: AllocationId,
    address: CUdeviceptr,
    /// The memory is its graph's, so this is all that there is to keep alive.
    context: Arc<Context>,
}

impl GraphMemory {
    pub(crate) fn new(context: &Context, id: AllocationId, address: CUdeviceptr) -> Self {
        Self { id, address, context: Arc::new(context.clone()) }
    }
}

impl Memory for GraphMemory {}

impl Storage for GraphMemory {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Graph
    }

    fn address(&self) -> CUdeviceptr {
        self.address
    }

    fn owner(&self) -> Owner {
        Owner::new(self.context.clone())
    }

    fn condition(&self, _: Range<usize>, _: AccessMode) -> Option<Result<Condition>> {
        Some(Ok(Condition::Allocated(self.id)))
    }

    fn is_same(&self, other: &Self) -> bool {
        self.id == other.id
    }
}
