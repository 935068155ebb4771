//! The cleanup thread's hold on a busy stream: it retires finished work that nobody waits for.

use std::time::{Duration, Instant};

use super::{in_flight::Open, queue::Queue};
use crate::{
    base::{error::Result, sync::try_lock},
    cleanup::{self, Watch, Watching},
    effects::access::{Patience, Seq},
    ownership::handle::Handle,
};

/// How long a stream stays watched after its last work. Starting a watch wakes the cleanup thread,
/// which costs as much as a launch, so a loop of launches and waits must not pay it each time.
pub(super) const LINGER: Duration = Duration::from_millis(50);

/// How often the driver is asked about a stream that keeps getting work and no wait. Each time can
/// put the submitting thread to sleep on one of the driver's locks.
const ACTIVE_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct StreamWatch {
    queue: Handle<Queue>,
    /// The last submission that was seen, and when it was first seen.
    latest: (Seq, Instant),
    /// The last progress that was seen, and when that changed or the driver was last asked.
    known: (Seq, Instant),
}

impl StreamWatch {
    #[cold]
    pub(super) fn start(queue: &Handle<Queue>, open: &mut Open) {
        open.watched = true;
        queue.context.streams().busy.insert(queue);
        let now = Instant::now();
        let latest = (queue.in_flight.submitted(), now);
        cleanup::watch(Self { queue: queue.clone(), latest, known: (queue.in_flight.done(), now) });
    }

    fn learn_progress(queue: &Queue) -> Result<()> {
        let in_flight = &queue.in_flight;
        queue.fence_now(Patience::Poll)?;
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
        let (queue, now) = (&*self.queue, Instant::now());
        let submitted = queue.in_flight.submitted();
        let is_active = submitted != self.latest.0;
        if is_active {
            self.latest = (submitted, now);
        }
        let done = queue.in_flight.done();
        if done != self.known.0 {
            self.known = (done, now);
        }
        if done < submitted && (flushing || !is_active || now - self.known.1 >= ACTIVE_INTERVAL) {
            self.known.1 = now;
            // A fault is noted in the context, and any other failure is tried again later.
            let _ = Self::learn_progress(queue);
        }
        queue.in_flight.release_finished();

        let faulted = queue.context.health().is_err();
        if !faulted && !flushing && now - self.latest.1 < LINGER {
            return Watching::Continue;
        }
        let is_over = |_: &_| faulted || queue.in_flight.done() == queue.in_flight.submitted();
        let Some(mut open) = try_lock(&queue.in_flight.open).filter(is_over) else {
            return Watching::Continue;
        };
        open.watched = false;
        queue.in_flight.seal(&mut open, None);
        queue.sweep_spans(&mut open);
        queue.context.streams().retire(&self.queue, self.latest.1);
        drop(open);

        queue.in_flight.release_finished();
        if faulted {
            queue.in_flight.release_after_fault();
        }
        Watching::Done
    }
}
