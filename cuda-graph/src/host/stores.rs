//! Copies a run of bytes, through the cache or past it.
#![allow(unsafe_code)]

/// A destination of this size would only push other data out of the cache.
const STREAMING_BYTES: usize = 8 << 20;

/// A shorter run would be mostly partial cache lines.
const STREAMING_RUN: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    /// A slot of the ring is written this way, since the device reads it from the cache.
    Cached,
    /// This spares reading each line before it is written.
    Streaming,
}

impl Stores {
    pub(crate) fn for_destination_of(bytes: usize) -> Self {
        if bytes >= STREAMING_BYTES { Self::Streaming } else { Self::Cached }
    }

    pub(super) fn streams(self, run: usize) -> bool {
        self == Self::Streaming && run >= STREAMING_RUN
    }

    /// # Safety
    /// As for `ptr::copy_nonoverlapping`. The thread calls [`finish`](Self::finish) before anything
    /// else uses the destination.
    #[inline]
    pub(super) unsafe fn copy(self, from: *const u8, to: *mut u8, len: usize) {
        #[cfg(target_arch = "x86_64")]
        if self.streams(len) && is_x86_feature_detected!("avx") {
            // SAFETY: the caller's promise, and the processor has the feature.
            return unsafe { stream(from, to, len) };
        }
        // SAFETY: the caller's promise.
        unsafe { from.copy_to_nonoverlapping(to, len) }
    }

    /// Orders streaming stores as ordinary ones are.
    pub(super) fn finish(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streaming {
            // SAFETY: every x86-64 processor has it.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}

/// # Safety
/// As for [`Stores::copy`], of at least a cache line.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_stream_si256};
    const LINE: usize = 64;
    let head = to.addr().wrapping_neg() % LINE;
    let end = len - (len - head) % LINE;
    // SAFETY: the three parts make up the run, and the middle one is whole, aligned lines.
    unsafe {
        from.copy_to_nonoverlapping(to, head);
        for at in (head..end).step_by(LINE / 2) {
            _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
        }
        from.add(end).copy_to_nonoverlapping(to.add(end), len - end);
    }
}
