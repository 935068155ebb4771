//! Advice to the system about the pages of ordinary memory.
#![allow(unsafe_code)]

/// A smaller allocation may come from the heap, where the advice would outlast it.
const LEAST_BYTES: usize = 32 << 20;

const HUGE_PAGE: usize = 2 << 20;

/// For untouched memory that is about to be written whole. It then faults in sooner, and is freed in a tenth of the time.
pub(crate) fn prefer_huge_pages(bytes: &mut [u8]) {
    if bytes.len() < LEAST_BYTES {
        return;
    }
    let skipped = bytes.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    let _pages = bytes[skipped..].as_chunks_mut::<HUGE_PAGE>().0.as_flattened_mut();
    // SAFETY: the pages are borrowed, and this advice changes none of their bytes. It may be refused.
    #[cfg(target_os = "linux")]
    let _ = unsafe { libc::madvise(_pages.as_mut_ptr().cast(), _pages.len(), libc::MADV_HUGEPAGE) };
}
