//! A point in one stream, for the host or work on another to follow.

use std::sync::{Arc, Weak};

use super::{Stream, in_flight::Fence, queue::Queue};
use crate::{
    base::{error::Result, sync::lock},
    effects::{
        access::{Patience, Seq},
        failure::QueuedRun,
    },
    ownership::{
        handle::{Boxed, Handle},
        owner::Owner,
    },
};

/// It costs no driver call to take one. A stream outlives its work, so this need not hold it.
#[derive(Clone)]
pub(crate) struct Position {
    queue: Weak<Boxed<Queue>>,
    seq: Seq,
}

impl Stream {
    /// The end of the work queued so far.
    pub(crate) fn position(&self) -> Position {
        Position::at_end(&self.0)
    }

    /// Moves `position` to the end of the submission that is under way on this thread.
    #[inline]
    pub(crate) fn mark(&self, position: &mut Option<Position>) {
        let seq = self.0.in_flight.submitted().next();
        match position {
            Some(same) if same.is_on(self) => same.seq = seq,
            _ => self.mark_anew(position, seq),
        }
    }

    #[cold]
    fn mark_anew(&self, position: &mut Option<Position>, seq: Seq) {
        *position = Some(Position::new(&self.0, seq));
    }
}

impl Position {
    pub(super) fn new(queue: &Handle<Queue>, seq: Seq) -> Self {
        Self { queue: queue.downgrade(), seq }
    }

    pub(super) fn at_end(queue: &Handle<Queue>) -> Self {
        Self::new(queue, queue.in_flight.submitted())
    }

    #[inline]
    pub(crate) fn is_on(&self, stream: &Stream) -> bool {
        self.queue.as_ptr().addr() == stream.0.address().get()
    }

    /// Returns whether the work before it has finished.
    pub(crate) fn reach(&self, patience: Patience) -> Result<bool> {
        Handle::upgrade(&self.queue).map_or(Ok(true), |queue| queue.reach(self.seq, patience))
    }

    /// Whether the work before it has finished or faulted.
    pub(crate) fn is_over(&self) -> bool {
        let Some(queue) = Handle::upgrade(&self.queue) else { return true };
        queue.reach(self.seq, Patience::Poll).unwrap_or_else(|_| queue.context.health().is_err())
    }

    /// An event behind this position, or `None` if the work before it has finished.
    pub(crate) fn fence(&self) -> Result<Option<Arc<Fence>>> {
        let Some(queue) = Handle::upgrade(&self.queue) else { return Ok(None) };
        if queue.in_flight.done() >= self.seq {
            return Ok(None);
        }
        if queue.in_flight.fence_from(self.seq).is_none() {
            queue.fence_now(Patience::Wait)?;
        }
        Ok(queue.in_flight.fence_from(self.seq).map(|(_, fence)| fence))
    }

    /// The runs of callbacks before it that have failed unreported, or may yet.
    pub(super) fn open_runs(&self) -> Result<Vec<Arc<QueuedRun>>> {
        let queue = Handle::upgrade(&self.queue);
        let Some(queue) = queue.filter(|queue| queue.context.streams().failures.are_possible())
        else {
            return Ok(Vec::new());
        };
        Ok(queue.in_flight.open_runs(&*queue.lock()?, self.seq))
    }

    /// Has the stream hold `owners` until it gets here. They come back if it has already.
    pub(crate) fn hold(&self, owners: Vec<Owner>) -> Vec<Owner> {
        let Some(queue) = Handle::upgrade(&self.queue) else { return owners };
        let open = &mut *lock(&queue.in_flight.open);
        if open.watched { queue.in_flight.hold_until(open, self.seq, owners) } else { owners }
    }
}
