//! What tells streams apart, and captures.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Unlike its address, a stream's id never goes to another. Each default is a new one.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(u64);

impl Default for StreamId {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// Tells a capture from all others in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CaptureId(pub(crate) u64);
