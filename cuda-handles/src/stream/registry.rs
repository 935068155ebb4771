//! The streams of a context that have work or that another library knows, and the pause that holds
//! back new work on all of them.
//!
//! A submission registers its stream as busy and then looks at the pause, both under the stream's
//! lock. Whoever pauses then lists the busy streams and takes each one's lock. So either the
//! submission sees the pause, or the pauser sees the submission.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, HashMap},
    ptr,
    sync::{
        Arc, Condvar, Mutex, PoisonError, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use cuda_sys::{CUresult, Driver};

use super::{failures::Failures, kind::Kind, queue::Queue, watch::LINGER};
use crate::{
    base::sync::{lock, try_lock},
    context::is_capturing,
    ownership::handle::{Boxed, Handle},
};

#[derive(Default)]
pub(super) struct QueueSet(Mutex<BTreeMap<usize, Weak<Boxed<Queue>>>>);

impl QueueSet {
    pub(super) fn insert(&self, queue: &Handle<Queue>) {
        lock(&self.0).insert(queue.address().get(), queue.downgrade());
    }

    pub(super) fn remove(&self, queue: &Handle<Queue>) {
        lock(&self.0).remove(&queue.address().get());
    }

    pub(super) fn forget_dropped(&self) {
        lock(&self.0).retain(|_, queue| queue.strong_count() > 0);
    }

    pub(super) fn list(&self) -> Vec<Handle<Queue>> {
        lock(&self.0).values().filter_map(Handle::upgrade).collect()
    }
}

#[derive(Default)]
pub(crate) struct Streams {
    /// Those that have had work lately.
    pub(super) busy: QueueSet,
    /// The latest of those that have left `busy`.
    last_work: Mutex<Option<Instant>>,
    /// Those that another library may be using.
    pub(super) shared: QueueSet,
    pub(crate) failures: Failures,
    /// Shared with each [`DefaultLauncher`](super::DefaultLauncher).
    pub(super) default_launchers: Arc<()>,
    is_paused: AtomicBool,
    /// Only orders the end of a pause with those who wait for it.
    pause: Mutex<()>,
    resumed: Condvar,
}

impl Streams {
    /// Whether none has had work lately.
    pub(crate) fn are_idle(&self) -> bool {
        lock(&self.busy.0).is_empty()
    }

    /// Whether they are idle, and would be so without a flush, which ends a watch early.
    pub(crate) fn have_rested(&self) -> bool {
        self.are_idle() && lock(&self.last_work).is_none_or(|last| last.elapsed() >= LINGER)
    }

    /// Notes that a stream's work has finished, and when the last of that was first seen.
    pub(super) fn retire(&self, queue: &Handle<Queue>, seen: Instant) {
        let last = &mut *lock(&self.last_work);
        *last = Some(seen).max(*last);
        self.busy.remove(queue);
    }

    /// Whether the end of the work in flight may release anything: an owner that only streams hold,
    /// or what the driver holds for a launch.
    pub(crate) fn may_release(&self) -> bool {
        let mut missing = HashMap::new();
        for queue in self.busy.list() {
            let Some(open) = try_lock(&queue.in_flight.open) else { return true };
            if open.room.last_retaining > queue.in_flight.done() {
                return true;
            }
            queue.in_flight.visit_owners(&open, |owner, count| {
                let others = missing.entry(owner.id()).or_insert_with(|| owner.references());
                *others = others.saturating_sub(count);
            });
        }
        missing.into_values().any(|others| others == 0)
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.is_paused.load(Relaxed)
    }

    /// Holds back submissions until the result is dropped. Only one thread at a time does.
    pub(crate) fn pause(&self) -> impl Drop {
        self.is_paused.store(true, Relaxed);
        scopeguard::guard((), |()| {
            let _pause = lock(&self.pause);
            self.is_paused.store(false, Relaxed);
            self.resumed.notify_all();
        })
    }

    /// For whoever has paused: whether the submissions that began before that have ended.
    pub(crate) fn have_stopped(&self) -> bool {
        self.busy.list().iter().all(|queue| try_lock(&queue.in_flight.open).is_some())
    }

    pub(super) fn await_resumption(&self) {
        let waited = self.resumed.wait_while(lock(&self.pause), |()| self.is_paused());
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    /// Whether another library is known to be capturing. The context must be current.
    pub(crate) fn has_foreign_capture(&self, driver: &Driver) -> bool {
        let is_capturing = |stream| {
            // SAFETY: it is the default stream, or one whose handle is held.
            unsafe { is_capturing(driver, stream) }.unwrap_or_else(|error| {
                // The default stream gives this error while any blocking stream is captured.
                error.code() == Some(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
            })
        };
        is_capturing(ptr::null_mut())
            || (self.shared.list().iter())
                .any(|queue| queue.kind == Kind::Explicit && is_capturing(queue.raw.0))
    }
}
