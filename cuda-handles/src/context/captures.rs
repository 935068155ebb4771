//! What a context knows of its captures.
#![allow(unsafe_code)]

use std::{
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use cuda_sys::{CUstream, CUstreamCaptureStatus as Status, Driver};
use scopeguard::guard;

use crate::base::{
    error,
    stream_id::CaptureId,
    sync::{CheckedGuard, CheckedMutex, lock},
    this_thread,
};

/// How long foreign owners wait for a gap between captures before new captures wait for them.
const GRACE: Duration = Duration::from_millis(20);

/// How long a capture waits for them. A drop, or a capture that is under way, may be waiting for
/// the very thread that wants to capture.
const PATIENCE: Duration = Duration::from_secs(1);

/// After such a wait in vain, how long captures go first again.
const RESPITE: Duration = Duration::from_secs(10);

/// Also true of a capture that was invalidated.
///
/// # Safety
/// `stream` is a live stream of the current context.
#[inline]
pub(crate) unsafe fn is_capturing(
    driver: &Driver,
    stream: CUstream,
) -> Result<bool, cuda_sys::Error> {
    let mut status = Status::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller's promise, and `status` is a valid place.
    unsafe { driver.cuStreamIsCapturing(stream, &mut status) }?;
    Ok(status != Status::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// New captures wait while one of these exists.
#[derive(Clone, Default)]
pub(super) struct DropTurn(Arc<()>);

/// Captures and the drops of foreign owners take turns.
#[derive(Default)]
struct Turns {
    /// Each drop that captures wait for has a clone.
    dropping: DropTurn,
    /// From when on the owners that are waiting go first.
    due: Option<Instant>,
    /// The captures that are about to begin.
    waiting: usize,
}

#[derive(Default)]
pub(crate) struct Captures {
    /// Those that were begun through this library.
    under_way: AtomicUsize,
    /// Those of them that the driver has begun, and has not yet been asked to end.
    open: Mutex<Vec<CaptureId>>,
    /// Stands in for the locks of the graphs that are being captured.
    graphs: CheckedMutex<()>,
    turns: Mutex<Turns>,
    dropped: Condvar,
}

impl Captures {
    /// A stream joins a capture under its own lock, which orders this with whoever uses it next.
    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.under_way.load(Ordering::Relaxed) > 0
    }

    /// No lock may be held.
    pub(crate) fn begin(&self) {
        // The owners could only be waiting for this thread's own capture.
        let is_nested = error::is_capturing();
        let must_wait = |turns: &mut Turns| {
            Arc::strong_count(&turns.dropping.0) > 1
                || !is_nested && turns.due.is_some_and(|due| due <= Instant::now())
        };
        let mut turns = lock(&self.turns);
        turns.waiting += 1;
        let waited = self.dropped.wait_timeout_while(turns, PATIENCE, must_wait);
        let (mut turns, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        turns.waiting -= 1;
        if waited.timed_out() {
            (turns.dropping, turns.due) = (DropTurn::default(), Some(Instant::now() + RESPITE));
        }
        self.under_way.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn open(&self, id: CaptureId) {
        lock(&self.open).push(id);
    }

    pub(crate) fn close(&self, id: CaptureId) {
        lock(&self.open).retain(|&open| open != id);
    }

    /// Whether it is one of this library's, and is surely still under way.
    pub(crate) fn is_open(&self, id: CaptureId) -> bool {
        lock(&self.open).contains(&id)
    }

    /// Returns whether it was the last, and foreign owners are waiting.
    pub(super) fn end(&self) -> bool {
        let turns = lock(&self.turns);
        self.under_way.fetch_sub(1, Ordering::Relaxed) == 1 && turns.due.is_some()
    }

    /// Gives a turn if an owner can be dropped now. Either way, [`dropped`](Self::dropped) must
    /// follow.
    pub(super) fn may_drop(&self, has_foreign_capture: impl FnOnce() -> bool) -> Option<DropTurn> {
        let was_free = !self.any();
        let is_foreign = was_free && has_foreign_capture();
        let turns = &mut *lock(&self.turns);
        // Holding our captures back would not end another library's.
        turns.due = turns.due.filter(|_| !is_foreign).or(Some(Instant::now() + GRACE));
        (was_free && !is_foreign && !self.any()).then(|| turns.dropping.clone())
    }

    /// Has new captures wait as for a drop, unless one is under way or is waiting already.
    pub(super) fn keep_out(&self) -> Option<impl Drop> {
        let turns = lock(&self.turns);
        let turn = (turns.waiting == 0 && !self.any()).then(|| turns.dropping.clone())?;
        Some(guard(turn, |turn| {
            let _turns = lock(&self.turns);
            drop(turn);
            self.dropped.notify_all();
        }))
    }

    pub(super) fn dropped(&self, is_any_left: bool) {
        let turns = &mut *lock(&self.turns);
        turns.due = turns.due.filter(|_| is_any_left);
        self.dropped.notify_all();
    }

    pub(crate) fn lock(&self) -> error::Result<CheckedGuard<'_, ()>> {
        self.graphs.lock().ok_or_else(this_thread::reentered)
    }

    pub(crate) fn is_locked_here(&self) -> bool {
        self.graphs.is_locked_here()
    }
}
