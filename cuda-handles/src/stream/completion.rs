//! A point in a stream to wait for.

use std::fmt;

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
pub struct Completion<T = ()> {
    /// `None` if there was nothing to wait for.
    end: Option<(Handle<Queue>, Seq)>,
    value: Value<T>,
}

enum Value<T> {
    Ready(T),
    Later(Box<dyn FnOnce() -> T + Send + Sync>),
}

impl Completion {
    pub(super) fn at(queue: Handle<Queue>, end: Seq) -> Self {
        Self { end: Some((queue, end)), value: Value::Ready(()) }
    }

    /// One that is done already.
    pub fn done() -> Self {
        Self { end: None, value: Value::Ready(()) }
    }

    /// Makes [`wait`](Self::wait) return `value`.
    pub fn giving<T>(self, value: T) -> Completion<T> {
        Completion { end: self.end, value: Value::Ready(value) }
    }

    /// Makes [`wait`](Self::wait) call `make` once the work has finished, and return its result.
    pub fn giving_with<T>(self, make: impl FnOnce() -> T + Send + Sync + 'static) -> Completion<T> {
        Completion { end: self.end, value: Value::Later(Box::new(make)) }
    }
}

impl<T> Completion<T> {
    /// Blocks until the work has finished.
    ///
    /// # Errors
    /// A device fault, or a failure of a host callback in that work that no wait has reported yet.
    pub fn wait(self) -> Result<T> {
        self.reach(Patience::Wait)?;
        Ok(match self.value {
            Value::Ready(value) => value,
            Value::Later(make) => make(),
        })
    }

    /// Whether the work has finished. Errors are those of [`wait`](Self::wait).
    pub fn is_done(&self) -> Result<bool> {
        self.reach(Patience::Poll)
    }

    fn reach(&self, patience: Patience) -> Result<bool> {
        let Some((queue, end)) = &self.end else { return Ok(true) };
        let reach = || {
            patience.expect_allowed()?;
            let is_done = queue.reach(*end, patience)?;
            if is_done {
                queue.in_flight.report(*end)?;
            }
            Ok(is_done)
        };
        reach().map_err(|error: Error| error.attempting("complete the queued work"))
    }
}

impl Clone for Completion {
    fn clone(&self) -> Self {
        Self { end: self.end.clone(), value: Value::Ready(()) }
    }
}

impl<T> fmt::Debug for Completion<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Completion").field(&self.end).finish()
    }
}
