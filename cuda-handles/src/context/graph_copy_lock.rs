//! The lock for calls that copy or destroy a graph.
//!
//! The driver lists a graph's clones, embedded copies and executables with that graph, and changes
//! those lists without a lock. So two such calls corrupt the heap even if each has its own objects
//! to itself, as when one thread instantiates a graph while another destroys an older executable.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::base::{sync::CheckedMutex, this_thread};

#[derive(Default)]
pub(crate) struct GraphCopyLock {
    /// The innermost of all locks.
    turn: CheckedMutex<()>,
    /// How many calls hold or want it that can wait for the device.
    stalls: AtomicUsize,
}

impl GraphCopyLock {
    pub(crate) fn changing<T>(&self, call: impl FnOnce() -> T) -> T {
        // A thread that has its turn already just goes on.
        let _turn = self.turn.lock();
        this_thread::locked(call)
    }

    /// As [`changing`](Self::changing), for a call that can wait for the device.
    pub(crate) fn stalling<T>(&self, call: impl FnOnce() -> T) -> T {
        self.stalls.fetch_add(1, Relaxed);
        scopeguard::defer!(self.stalls.fetch_sub(1, Relaxed););
        self.changing(call)
    }

    /// If so, the cleanup thread must not take the lock, or all other cleanup would wait too.
    pub(crate) fn is_stalled(&self) -> bool {
        self.stalls.load(Relaxed) > 0
    }
}
