//! The kinds of memory that a buffer can be in.
#![allow(unsafe_code)]

use std::{any::Any, sync::Arc};

use cuda_handles::{
    Access, AccessMode, Context, DeviceMemory, Footprint, Owner, PinnedMemory, Result,
    sys::CUdeviceptr,
};

use super::kind::MemoryKind;
use crate::base::id::{AllocationId, ConditionId};

/// Where a [`Buffer`](crate::Buffer) lives. It is sealed.
pub trait Memory: Storage {}

/// The kinds of [`Memory`] in which a new [`Buffer`](crate::Buffer) can be made.
pub trait Allocate: Memory {
    #[doc(hidden)]
    fn zeroed(context: &Context, len: usize) -> Result<Self>;
    #[doc(hidden)]
    fn from_bytes(context: &Context, bytes: &[u8]) -> Result<Self>;
    /// # Safety
    /// Each byte is written before anything reads it.
    #[doc(hidden)]
    unsafe fn uninit(context: &Context, len: usize) -> Result<Self>;
}

/// The memory of a [`GraphBuffer`](crate::GraphBuffer).
#[derive(Clone, Debug)]
pub struct GraphMemory {
    pub(crate) id: AllocationId,
    pub(super) address: CUdeviceptr,
    /// The memory is its graph's, so this is all that there is to keep alive.
    pub(super) context: Arc<Context>,
}

/// The memory of an [`AnyBuffer`](crate::AnyBuffer).
#[derive(Clone, Debug)]
pub struct AnyMemory(pub(super) Either);

#[derive(Clone, Debug)]
pub(super) enum Either {
    Device(DeviceMemory),
    Pinned(PinnedMemory),
    /// Only a view has this.
    Graph(Box<GraphMemory>),
}

/// What an operand asks of the operation's target, beyond being kept alive. Outside this crate it has
/// no name.
#[derive(Clone, Debug, PartialEq)]
pub enum Requirement {
    /// No guard conflicts with this.
    Unguarded(Access),
    /// It runs while this is allocated.
    Allocated(AllocationId),
    /// It runs in the graph that has this condition.
    Declared(ConditionId),
}

/// Seals [`Memory`].
pub trait Storage: Clone + Send + Sync + 'static {
    fn kind(&self) -> MemoryKind;
    /// For work that declares its use of the memory.
    fn address(&self) -> CUdeviceptr;
    fn owner(&self) -> Owner;
    fn requirement(
        &self,
        bytes: impl FnOnce() -> Result<Footprint>,
        mode: AccessMode,
    ) -> Option<Result<Requirement>>;
    fn to_any(&self) -> AnyMemory;
    fn from_any(memory: &AnyMemory) -> Option<Self>;

    /// Notes that the address has been given out.
    fn lend(&self) {}

    #[inline]
    fn device(&self) -> Option<&DeviceMemory> {
        (self as &dyn Any).downcast_ref()
    }

    /// Whether both start with the same byte.
    fn is_same(&self, other: &Self) -> bool {
        self.address() == other.address()
    }
}

macro_rules! allocatable {
    ($memory:ident, $variant:ident, $kind:expr, $condition:expr) => {
        impl Memory for $memory {}

        impl Allocate for $memory {
            fn zeroed(context: &Context, len: usize) -> Result<Self> {
                $memory::zeroed(context, len)
            }

            fn from_bytes(context: &Context, bytes: &[u8]) -> Result<Self> {
                $memory::from_bytes(context, bytes)
            }

            unsafe fn uninit(context: &Context, len: usize) -> Result<Self> {
                // SAFETY: the caller's promise.
                unsafe { $memory::uninit(context, len) }
            }
        }

        impl Storage for $memory {
            fn kind(&self) -> MemoryKind {
                $kind(self)
            }

            #[inline]
            fn address(&self) -> CUdeviceptr {
                $memory::start(self)
            }

            #[inline]
            fn lend(&self) {
                $memory::address(self);
            }

            #[inline]
            fn owner(&self) -> Owner {
                $memory::owner(self)
            }

            #[inline]
            fn requirement(
                &self,
                bytes: impl FnOnce() -> Result<Footprint>,
                mode: AccessMode,
            ) -> Option<Result<Requirement>> {
                $condition(self, bytes, mode)
            }

            #[inline]
            fn to_any(&self) -> AnyMemory {
                AnyMemory(Either::$variant(self.clone()))
            }

            fn from_any(any: &AnyMemory) -> Option<Self> {
                if let Either::$variant(memory) = &any.0 { Some(memory.clone()) } else { None }
            }
        }
    };
}

fn unguarded(
    memory: &PinnedMemory,
    bytes: impl FnOnce() -> Result<Footprint>,
    mode: AccessMode,
) -> Option<Result<Requirement>> {
    Some(bytes().and_then(|bytes| memory.strided_access(bytes, mode)).map(Requirement::Unguarded))
}

fn device_kind(memory: &DeviceMemory) -> MemoryKind {
    if memory.is_pooled() { MemoryKind::Pool } else { MemoryKind::Device }
}

allocatable!(DeviceMemory, Device, device_kind, |_, _, _| None);
allocatable!(PinnedMemory, Pinned, |_| MemoryKind::Pinned, unguarded);
