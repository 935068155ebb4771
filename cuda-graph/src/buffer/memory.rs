//! The kinds of memory that a buffer can be in.

use std::{fmt, ops::Range};

use cuda_handles::{
    Access, AccessMode, Context, DeviceMemory, Owner, PinnedMemory, Result, sys::CUdeviceptr,
};

use crate::builtin::Builtins;

/// Where a [`Buffer`](crate::Buffer) lives: on the device, or in pinned host memory.
pub trait Memory: Allocation {}

impl Memory for DeviceMemory {}
impl Memory for PinnedMemory {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Device,
    Pinned,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Device { "device memory" } else { "pinned memory" })
    }
}

/// Seals [`Memory`].
pub trait Allocation: Clone + Send + Sync + 'static {
    const PLACE: Place;

    fn zeroed(context: &Context, len: usize) -> Result<Self>;
    fn from_bytes(context: &Context, bytes: &[u8]) -> Result<Self>;
    fn scratch(builtins: &Builtins, context: &Context) -> Result<Self>;
    fn address(&self) -> CUdeviceptr;
    fn owner(&self) -> Owner;
    /// `None` for memory that the host has no references to.
    fn access(&self, bytes: Range<usize>, mode: AccessMode) -> Option<Result<Access>>;
}

macro_rules! allocation {
    ($memory:ident, $place:expr, $scratch:ident, $access:expr) => {
        impl Allocation for $memory {
            const PLACE: Place = $place;

            fn zeroed(context: &Context, len: usize) -> Result<Self> {
                $memory::zeroed(context, len)
            }

            fn from_bytes(context: &Context, bytes: &[u8]) -> Result<Self> {
                $memory::from_bytes(context, bytes)
            }

            fn scratch(builtins: &Builtins, context: &Context) -> Result<Self> {
                builtins.$scratch(context).cloned()
            }

            #[inline]
            fn address(&self) -> CUdeviceptr {
                $memory::address(self)
            }

            #[inline]
            fn owner(&self) -> Owner {
                $memory::owner(self)
            }

            #[inline]
            fn access(&self, bytes: Range<usize>, mode: AccessMode) -> Option<Result<Access>> {
                $access(self, bytes, mode)
            }
        }
    };
}

allocation!(DeviceMemory, Place::Device, device_scratch, |_, _, _| None);
allocation!(PinnedMemory, Place::Pinned, pinned_scratch, |memory, bytes, mode| {
    Some(PinnedMemory::access(memory, bytes, mode))
});
