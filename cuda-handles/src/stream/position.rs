//! A point in one stream for work on another to follow.

use std::sync::{Arc, Weak};

use super::{Stream, in_flight::Fence, queue::Queue};
use crate::{
    access::{Patience, Seq},
    error::Result,
    handle::{Boxed, Handle},
};

/// It costs no driver call to take one. A stream outlives its work, so this need not hold it.
#[derive(Clone)]
pub(crate) struct Position {
    queue: Weak<Boxed<Queue>>,
    seq: Seq,
}

impl Stream {
    /// Moves `position` to the end of the work queued so far.
    #[inline]
    pub(crate) fn mark(&self, position: &mut Option<Position>) {
        let seq = self.0.in_flight.submitted();
        match position {
            Some(same) if same.queue.as_ptr().addr() == self.0.address().get() => same.seq = seq,
            _ => *position = Some(Position { queue: self.0.downgrade(), seq }),
        }
    }
}

impl Position {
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
}
