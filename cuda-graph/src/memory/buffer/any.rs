//! Buffers whose kind of memory is known only at run time.

use bytemuck::Pod;
use cuda_handles::{
    AccessMode, DeviceMemory, Footprint, Owner, PinnedMemory, Result, sys::CUdeviceptr,
};

use super::{
    Buffer,
    kind::MemoryKind,
    memory::{AnyMemory, Either, Memory, Requirement, Storage},
};
use crate::device::{builtin::SCRATCH_BYTES, context::Context};

/// A [`DeviceBuffer`](crate::DeviceBuffer) or a [`PinnedBuffer`](crate::PinnedBuffer), made with
/// `from`. It is the type for a [`Parameter`](crate::Parameter) that can be either.
pub type AnyBuffer<T> = Buffer<T, AnyMemory>;

macro_rules! either {
    ($any:expr, $method:ident($($arg:expr),*)) => {
        match &$any.0 {
            Either::Device(memory) => Storage::$method(memory, $($arg),*),
            Either::Pinned(memory) => Storage::$method(memory, $($arg),*),
            Either::Graph(memory) => Storage::$method(&**memory, $($arg),*),
        }
    };
}

impl Memory for AnyMemory {}

impl Storage for AnyMemory {
    fn kind(&self) -> MemoryKind {
        either!(self, kind())
    }

    fn address(&self) -> CUdeviceptr {
        either!(self, address())
    }

    fn lend(&self) {
        either!(self, lend())
    }

    fn owner(&self) -> Owner {
        either!(self, owner())
    }

    fn requirement(
        &self,
        bytes: impl FnOnce() -> Result<Footprint>,
        mode: AccessMode,
    ) -> Option<Result<Requirement>> {
        either!(self, requirement(bytes, mode))
    }

    #[inline]
    fn device(&self) -> Option<&DeviceMemory> {
        if let Either::Device(memory) = &self.0 { Some(memory) } else { None }
    }

    fn to_any(&self) -> Self {
        self.clone()
    }

    fn from_any(memory: &Self) -> Option<Self> {
        Some(memory.clone())
    }

    fn is_same(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Either::Graph(ours), Either::Graph(theirs)) => ours.is_same(theirs),
            _ => self.address() == other.address(),
        }
    }
}

macro_rules! conversion {
    ($memory:ident, $variant:ident) => {
        impl<T> From<Buffer<T, $memory>> for AnyBuffer<T> {
            fn from(Buffer { memory, bytes, context, element }: Buffer<T, $memory>) -> Self {
                Self { memory: AnyMemory(Either::$variant(memory)), bytes, context, element }
            }
        }
    };
}

conversion!(DeviceMemory, Device);
conversion!(PinnedMemory, Pinned);

impl AnyMemory {
    #[inline]
    pub(crate) fn pinned(&self) -> Option<&PinnedMemory> {
        if let Either::Pinned(memory) = &self.0 { Some(memory) } else { None }
    }

    /// The same for clones, and for no other memory that is alive.
    #[inline]
    pub(crate) fn id(&self) -> usize {
        match &self.0 {
            Either::Device(memory) => memory.id(),
            Either::Pinned(memory) => memory.id(),
            Either::Graph(memory) => memory.address as usize,
        }
    }

    /// Another library's memory can be borrowed several times, in ranges that overlap.
    #[inline]
    pub(crate) fn shares_bytes_with(&self, other: &Self) -> bool {
        let end = |memory: &DeviceMemory| memory.start() + memory.len() as u64;
        match (&self.0, &other.0) {
            (Either::Device(a), Either::Device(b)) => a.start() < end(b) && b.start() < end(a),
            (Either::Pinned(a), Either::Pinned(b)) => {
                a.start() < b.start() + b.len() as u64 && b.start() < a.start() + a.len() as u64
            }
            _ => self.is_same(other),
        }
    }

    /// The driver has no node that does nothing and can later do something. So an operation on empty
    /// memory of this kind runs on this instead: the context's scratch memory on the same side.
    pub(crate) fn scratch(context: &Context, kind: MemoryKind) -> Result<Self> {
        let (builtins, handle) = (context.builtins(), context.handle());
        Ok(match kind {
            MemoryKind::Pinned => builtins.pinned_scratch(handle)?.to_any(),
            _ => builtins.device_scratch(handle)?.to_any(),
        })
    }
}

impl<T: Pod> AnyBuffer<T> {
    pub(crate) fn scratch_for(empty: &Buffer<T, impl Memory>) -> Result<Self> {
        let (context, len) = (empty.context(), SCRATCH_BYTES / size_of::<T>());
        Self::allocate(context, len, |_| AnyMemory::scratch(context, empty.kind()))
    }
}
