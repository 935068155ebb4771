//! A point in a stream to wait for.

use super::queue::Queue;
use crate::{
    access::{Patience, Seq},
    error::{Error, Result},
    handle::Handle,
};

/// The end of the work that a stream had when [`completion`](crate::Stream::completion) was called,
/// and a value that is ready then.
///
/// It owns none of that work, so dropping or forgetting it changes nothing.
#[derive(Clone, Debug)]
pub struct Completion<T = ()> {
    pub(super) queue: Handle<Queue>,
    pub(super) end: Seq,
    pub(super) value: T,
}

impl Completion {
    /// Makes [`wait`](Self::wait) return `value`.
    pub fn giving<T>(self, value: T) -> Completion<T> {
        Completion { queue: self.queue, end: self.end, value }
    }
}

impl<T> Completion<T> {
    /// Blocks until the work has finished.
    ///
    /// # Errors
    /// A device fault, or a failure of a host callback in that work that no wait has reported yet.
    pub fn wait(self) -> Result<T> {
        self.reach(Patience::Wait).map(|_| self.value)
    }

    /// Whether the work has finished. Errors are those of [`wait`](Self::wait).
    pub fn is_done(&self) -> Result<bool> {
        self.reach(Patience::Poll)
    }

    fn reach(&self, patience: Patience) -> Result<bool> {
        let reach = || {
            patience.expect_allowed()?;
            let is_done = self.queue.reach(self.end, patience)?;
            if is_done {
                self.queue.in_flight.report(self.end)?;
            }
            Ok(is_done)
        };
        reach().map_err(|error: Error| error.attempting("complete the queued work"))
    }
}
