//! The cleanup thread's hold on a busy stream: it retires finished work that nobody waits for.

use std::{
    sync::{MutexGuard, TryLockError},
    time::{Duration, Instant},
};

use super::{in_flight::Open, queue::Queue};
use crate::{
    access::{Patience, Seq},
    cleanup::{self, Watch, Watching},
    error::Result,
    handle::Handle,
};

/// How long a stream stays watched after its last work. Starting a watch wakes the cleanup thread,
/// which costs as much as a launch, so a loop of launches and waits must not pay it each time.
const LINGER: Duration = Duration::from_millis(50);

pub(super) struct StreamWatch {
    queue: Handle<Queue>,
    /// The last submission that was seen, and when it was first seen.
    latest: (Seq, Instant),
}

impl StreamWatch {
    #[cold]
    pub(super) fn start(queue: &Handle<Queue>, open: &mut Open) {
        open.watched = true;
        queue.context.spares().stream_became_busy();
        cleanup::watch(Self { queue: queue.clone(), latest: (open.submitted, Instant::now()) });
    }

    /// A submission can block in the driver, and the cleanup thread must not wait behind it.
    fn try_open(queue: &Queue) -> Option<MutexGuard<'_, Open>> {
        match queue.in_flight.open.try_lock() {
            Ok(open) => Some(open),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    fn learn_progress(queue: &Queue) -> Result<()> {
        let in_flight = &queue.in_flight;
        if let Some(mut open) = Self::try_open(queue) {
            queue.context.enter(|driver| queue.fence(driver, &mut open))?;
        }
        while let Some((end, fence)) = in_flight.fence_from(in_flight.done().next())
            && fence.reach(Patience::Poll)?
        {
            in_flight.advance(end);
        }
        Ok(())
    }
}

impl Watch for StreamWatch {
    fn poll(&mut self, flushing: bool) -> Watching {
        let queue = &*self.queue;
        // A fault is noted in the context, and any other failure is tried again at the next tick.
        let _ = Self::learn_progress(queue);
        queue.in_flight.release_finished();

        let Some(mut open) = Self::try_open(queue) else { return Watching::Continue };
        if open.submitted != self.latest.0 {
            self.latest = (open.submitted, Instant::now());
        }
        let faulted = queue.context.health().is_err();
        let finished = queue.in_flight.done() == open.submitted;
        if !(faulted || finished && (flushing || self.latest.1.elapsed() >= LINGER)) {
            return Watching::Continue;
        }
        open.watched = false;
        queue.in_flight.seal(&mut open, None);
        drop(open);

        queue.in_flight.release_finished();
        if faulted {
            queue.in_flight.release_after_fault();
        }
        queue.context.spares().stream_fell_idle();
        queue.context.release_if_idle();
        Watching::Done
    }
}
