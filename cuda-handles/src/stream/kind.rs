//! The kinds of stream that a raw handle can stand for.
//!
//! The default stream and the per-thread stream have no handle of their own. An event on the first
//! would spoil the capture of any blocking stream, and no other thread can reach the second. So
//! each submission to them gets its fence at once, and the cleanup thread only asks about those.

use std::thread::{self, ThreadId};

use crate::base::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// From `cuStreamCreate`.
    Explicit,
    Default,
    PerThread(ThreadId),
}

impl Kind {
    #[inline]
    pub(super) fn is_implicit(&self) -> bool {
        !matches!(self, Self::Explicit)
    }

    /// Refuses a thread on which the raw handle stands for another stream.
    #[inline]
    pub(super) fn expect_reachable(&self) -> Result<()> {
        #[cold]
        fn check(owner: ThreadId) -> Result<()> {
            if owner == thread::current().id() {
                return Ok(());
            }
            Err(Error::new(ErrorKind::WrongThread, "it is the per-thread stream of another thread")
                .advising(
                    "take each thread's own with `from_raw`, and pass completions between them",
                ))
        }
        if let Self::PerThread(owner) = self { check(*owner) } else { Ok(()) }
    }
}
