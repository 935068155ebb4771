//! Buffers that exist only while their graph runs.

use std::sync::Arc;

use cuda_handles::{AccessMode, Context, Footprint, Owner, Result, sys::CUdeviceptr};

use super::{
    Buffer,
    kind::MemoryKind,
    memory::{AnyMemory, Either, GraphMemory, Memory, Requirement, Storage},
};
use crate::base::id::AllocationId;

/// A [`Buffer`] that each launch of one graph allocates and frees, from
/// [`Graph::allocate`](crate::Graph::allocate).
///
/// Only nodes of that graph which follow the allocation can use it. Every other target refuses it.
pub type GraphBuffer<T> = Buffer<T, GraphMemory>;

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

    fn requirement(
        &self,
        _: impl FnOnce() -> Result<Footprint>,
        _: AccessMode,
    ) -> Option<Result<Requirement>> {
        Some(Ok(Requirement::Allocated(self.id)))
    }

    fn to_any(&self) -> AnyMemory {
        AnyMemory(Either::Graph(Box::new(self.clone())))
    }

    fn from_any(any: &AnyMemory) -> Option<Self> {
        if let Either::Graph(memory) = &any.0 { Some(Self::clone(memory)) } else { None }
    }

    fn is_same(&self, other: &Self) -> bool {
        self.id == other.id
    }
}
