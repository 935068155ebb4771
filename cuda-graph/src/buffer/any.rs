//! Buffers whose kind of memory is known only at run time.

use std::ops::Range;

use bytemuck::Pod;
use cuda_handles::{AccessMode, DeviceMemory, Owner, PinnedMemory, Result, sys::CUdeviceptr};

use super::{
    Buffer,
    memory::{Condition, Memory, MemoryKind, Storage},
};
use crate::{builtin::SCRATCH_BYTES, context::Context};

/// A [`DeviceBuffer`](crate::DeviceBuffer) or a [`PinnedBuffer`](crate::PinnedBuffer), made with
/// `from`. It is the type for a [`Parameter`](crate::Parameter) that can be either.
pub type AnyBuffer<T> = Buffer<T, AnyMemory>;

/// The memory of an [`AnyBuffer`].
#[derive(Clone, Debug)]
pub struct AnyMemory(Either);

#[derive(Clone, Debug)]
enum Either {
    Device(DeviceMemory),
    Pinned(PinnedMemory),
}

macro_rules! either {
    ($any:expr, $method:ident($($arg:expr),*)) => {
        match &$any.0 {
            Either::Device(memory) => Storage::$method(memory, $($arg),*),
            Either::Pinned(memory) => Storage::$method(memory, $($arg),*),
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

    fn owner(&self) -> Owner {
        either!(self, owner())
    }

    fn condition(&self, bytes: Range<usize>, mode: AccessMode) -> Option<Result<Condition>> {
        either!(self, condition(bytes, mode))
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

impl<T: Pod> AnyBuffer<T> {
    /// The driver has no node that does nothing and can later do something. So an operation on an
    /// empty buffer runs on this instead: the context's scratch memory on the same side.
    pub(crate) fn scratch_for<U: Pod>(empty: &Buffer<U, impl Memory>) -> Result<Self> {
        let context: &Context = empty.context();
        let (builtins, handle) = (context.builtins(), context.handle());
        Self::allocate(context, SCRATCH_BYTES / size_of::<T>(), |_| {
            Ok(AnyMemory(match empty.memory.kind() {
                MemoryKind::Pinned => Either::Pinned(builtins.pinned_scratch(handle)?.clone()),
                _ => Either::Device(builtins.device_scratch(handle)?.clone()),
            }))
        })
    }
}
