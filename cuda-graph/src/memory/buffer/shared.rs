//! Pinned words that the host and the library's kernels use at the same time.
#![allow(unsafe_code)]

use std::{ptr, sync::atomic::AtomicU32};

use cuda_handles::{Owner, sys::CUdeviceptr};

use super::PinnedBuffer;

/// No guard waits for the work that uses them, and the host can still read them after a device fault.
#[derive(Clone, Debug)]
pub(crate) struct SharedWords(PinnedBuffer<u32>);

impl SharedWords {
    /// # Safety
    /// The host reaches these elements in no other way.
    pub(crate) unsafe fn of(buffer: PinnedBuffer<u32>) -> Self {
        Self(buffer)
    }

    pub(crate) fn words(&self) -> &[AtomicU32] {
        let start = ptr::with_exposed_provenance(self.0.start() as usize);
        // SAFETY: `self` holds the buffer, which is aligned and has the same address on the host. The caller
        // of `of` has promised that the host makes no other accesses than these atomic ones.
        unsafe { std::slice::from_raw_parts(start, self.0.len()) }
    }

    /// For a kernel whose launch keeps the [`owner`](Self::owner).
    pub(crate) fn address(&self, word: usize) -> CUdeviceptr {
        self.words()[word].as_ptr().addr() as CUdeviceptr
    }

    pub(crate) fn owner(&self) -> Owner {
        self.0.owner()
    }
}
