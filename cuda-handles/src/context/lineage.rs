//! The lock for calls that copy or destroy a graph.
//!
//! The driver lists a graph's clones, embedded copies and executables with that graph, and changes
//! those lists without a lock. So two such calls corrupt the heap even if each has its own objects
//! to itself, as when one thread instantiates a graph while another destroys an older executable.

use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::Context;
use crate::{
    cleanup::{self, Watch, Watching},
    sync::lock,
};

#[derive(Default)]
pub(crate) struct Lineage {
    /// The innermost of all locks.
    turn: Mutex<()>,
    /// How many calls hold or want it that can wait for the device.
    stalls: AtomicUsize,
}

impl Lineage {
    pub(crate) fn changing<T>(&self, call: impl FnOnce() -> T) -> T {
        let _turn = lock(&self.turn);
        call()
    }

    /// As [`changing`](Self::changing), for a call that can wait for the device.
    pub(crate) fn stalling<T>(&self, call: impl FnOnce() -> T) -> T {
        self.stalls.fetch_add(1, Relaxed);
        scopeguard::defer!(self.stalls.fetch_sub(1, Relaxed););
        self.changing(call)
    }
}

/// Work of the cleanup thread that needs the lock.
struct Postponed<F>(Context, Option<F>);

impl<F: FnOnce() + Send> Watch for Postponed<F> {
    fn poll(&mut self, _: bool) -> Watching {
        if self.0.lineage().stalls.load(Relaxed) > 0 {
            return Watching::Continue;
        }
        self.1.take().into_iter().for_each(|work| work());
        Watching::Done
    }
}

impl Context {
    /// Runs `work` now, or once the lock is no longer held by a wait for the device. All other
    /// cleanup would be held up with it.
    pub(crate) fn when_not_stalled(self, work: impl FnOnce() + Send + 'static) {
        let mut postponed = Postponed(self, Some(work));
        if let Watching::Continue = postponed.poll(false) {
            cleanup::watch(postponed);
        }
    }
}
