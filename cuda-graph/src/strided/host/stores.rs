//! Copies a run of bytes, through the cache or past it.
#![allow(unsafe_code)]

/// A destination of this size would only push other data out of the cache.
const STREAMING_BYTES: usize = 8 << 20;

/// A shorter run would be mostly partial cache lines.
const LONG_RUN: usize = 1024;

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
        self == Self::Streaming && run >= LONG_RUN
    }

    /// # Safety
    /// As for `ptr::copy_nonoverlapping`. The thread calls [`finish`](Self::finish) before anything
    /// else uses the destination.
    #[inline]
    pub(super) unsafe fn copy(self, from: *const u8, to: *mut u8, len: usize) {
        #[cfg(target_arch = "x86_64")]
        if len >= LONG_RUN && is_x86_feature_detected!("avx") {
            // SAFETY: the caller's promise, and the processor has the feature.
            return unsafe { copy_lines(from, to, len, self) };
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
unsafe fn copy_lines(from: *const u8, to: *mut u8, len: usize, stores: Stores) {
    use std::arch::x86_64::{__m256i, _mm256_stream_si256};

    use crate::strided::prefetch::{CACHE_LINE, DISTANCE, prefetch};

    let head = to.addr().wrapping_neg() % CACHE_LINE;
    let end = len - (len - head) % (2 * CACHE_LINE);
    // SAFETY: the three parts make up the run, and the middle one is aligned pairs of lines.
    unsafe {
        from.copy_to_nonoverlapping(to, head);
        for at in (head..end).step_by(2 * CACHE_LINE) {
            let ahead = |start: *const u8| {
                [0, CACHE_LINE].map(|line| prefetch(start.wrapping_add(at + line + DISTANCE)))
            };
            ahead(from);
            let (vectors, out) = (
                from.add(at).cast::<[__m256i; 4]>().read_unaligned(),
                to.add(at).cast::<__m256i>(),
            );
            if stores == Stores::Streaming {
                (0..4).for_each(|index| _mm256_stream_si256(out.add(index), vectors[index]));
            } else {
                ahead(to);
                out.cast::<[__m256i; 4]>().write(vectors);
            }
        }
        from.add(end).copy_to_nonoverlapping(to.add(end), len - end);
    }
}
