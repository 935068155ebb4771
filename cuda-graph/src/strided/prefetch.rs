//! Asks for memory before it is needed. A core's own prefetcher stops at each page, and a loop that
//! does more than copy has too few loads in flight to hide that.
#![allow(unsafe_code)]

/// How many bytes ahead a loop asks.
pub(crate) const DISTANCE: usize = 4096;

/// The same for what it writes, which comes into the nearest and smallest cache.
pub(crate) const WRITE_DISTANCE: usize = 1024;

pub(crate) const CACHE_LINE: usize = 64;

#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is a hint, which takes any address, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The same for a line that is about to be written, so that the core need not ask again to own it.
#[inline(always)]
pub(crate) fn prefetch_to_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is a hint, which takes any address. A processor that does not have it skips it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
