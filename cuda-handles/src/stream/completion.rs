//! A point in a stream to wait for.

use std::{
    any::Any,
    fmt,
    pin::Pin,
    task::{self, Poll},
    thread,
    time::{Duration, Instant},
};

use super::{queue::Queue, sleepers::Sleeper};
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        poll::pause_after,
        sync::lock,
        this_thread,
    },
    effects::access::{Patience, Seq},
    ownership::handle::Handle,
};

/// The end of some queued work, and a value that is ready then.
///
/// [`Stream::completion`](crate::Stream::completion) gives one for all the work that the stream has
/// so far. In `cuda-graph`, so do `Replay::launch_with_outputs` and a copy that is handed a `Vec`.
/// A completion owns none of the work, so dropping, forgetting or cancelling it releases nothing
/// early.
///
/// | Call | What it does | While it waits |
/// |---|---|---|
/// | [`wait`](Self::wait) | blocks, and gives the value | the driver spins, unless the context's flags say otherwise |
/// | [`is_done`](Self::is_done) | asks once | |
/// | [`wait_timeout`](Self::wait_timeout) | blocks up to that long, and says whether the work has ended | the thread sleeps |
/// | `.await` | gives the value, on any runtime | one `cuda-wake` thread sleeps for all futures |
///
/// Each gives an error if a device fault ends the work, and reports a
/// [host callback's failure](Error#failures-of-queued-work).
///
/// ```
/// use std::time::Duration;
///
/// use cuda_handles::{Context, Stream};
///
/// # let context = Context::new(cuda_sim::Sim::new()?.driver(), 0)?;
/// let stream = Stream::new(&context)?;
/// let completion = stream.completion()?;
/// while !completion.wait_timeout(Duration::from_secs(1))? {
///     println!("still running");
/// }
/// completion.wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # As a future
///
/// Cancelling is safe. Await it by reference in a `select!` or a timeout, as in
/// `timeout(limit, &mut completion).await`. If the time runs out, nothing is lost, and it can be
/// awaited or waited for again.
///
/// The `cuda-wake` thread starts with the first future that is pending, and asks only about the
/// earliest future of each stream. Wakers run on that thread, where this library's blocking calls
/// give [`WrongThread`](ErrorKind::WrongThread).
///
/// # Latency
///
/// `wait_timeout` and `.await` ask the driver, and then sleep for a 32nd of the time that they have
/// waited, from 10 µs to 1 ms. So they take next to no processor time, and return somewhat later
/// than `wait`. The driver's own ways to sleep serve less well: a host function never runs after a
/// fault, and a blocking event wakes later still.
#[must_use = "the work goes on regardless, but what this would give is lost"]
pub struct Completion<T = ()> {
    /// `None` if there was nothing to wait for.
    end: Option<(Handle<Queue>, Seq)>,
    /// `None` once it has been given out.
    value: Option<Value<T>>,
    /// While it is pending as a future.
    sleeper: Option<Sleeper>,
}

enum Value<T> {
    Ready(T),
    /// With the way to put its completion in an error.
    Later(Box<dyn FnOnce() -> T + Send + Sync>, fn(Completion<T>) -> Box<dyn Any + Send>),
}

fn blame(error: Error) -> Error {
    error.reporting("complete the queued work")
}

impl Completion {
    pub(super) fn at(queue: Handle<Queue>, end: Seq) -> Self {
        Self::of(Some((queue, end)), Value::Ready(()))
    }

    /// One that is done already.
    #[doc(hidden)]
    pub fn done() -> Self {
        Self::of(None, Value::Ready(()))
    }

    /// Makes [`wait`](Self::wait) return `value`.
    #[doc(hidden)]
    pub fn giving<T>(self, value: T) -> Completion<T> {
        Completion::of(self.end, Value::Ready(value))
    }

    /// Makes [`wait`](Self::wait) call `make` once the work has ended, and return its result. If
    /// the wait fails, [`Error::take_vec`] does that.
    #[doc(hidden)]
    pub fn giving_back<T: Send + 'static>(
        self,
        make: impl FnOnce() -> Vec<T> + Send + Sync + 'static,
    ) -> Completion<Vec<T>> {
        Completion::of(self.end, Value::Later(Box::new(make), |it| Box::new(it)))
    }
}

impl<T> Completion<T> {
    fn of(end: Option<(Handle<Queue>, Seq)>, value: Value<T>) -> Self {
        Self { end, value: Some(value), sleeper: None }
    }

    /// Blocks until the work has finished, and gives the value.
    ///
    /// # Errors
    /// A device fault, or a failure of a host callback in that work that no wait has reported yet.
    /// [`Capturing`](ErrorKind::Capturing) or [`WrongThread`](ErrorKind::WrongThread) on a thread
    /// that must not wait. A `Vec` that was handed over comes back with the error: see
    /// [`Error::take_vec`].
    pub fn wait(mut self) -> Result<T> {
        self.reach(Patience::Wait).map_err(|error| self.give_back(error))?;
        self.take()
    }

    /// Sleeps until the work has finished or `timeout` has passed, and returns whether it has
    /// finished. If it has, [`wait`](Self::wait) gives the value at once.
    ///
    /// # Errors
    /// As for `wait`, but the completion keeps its value.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        if self.end.is_some() {
            this_thread::may_await_work().map_err(blame)?;
        }
        let start = Instant::now();
        loop {
            let (waited, is_done) = (start.elapsed(), self.is_done()?);
            if is_done || waited >= timeout {
                return Ok(is_done);
            }
            thread::sleep(pause_after(waited).min(timeout - waited));
        }
    }

    /// Whether the work has finished. Errors are those of [`wait`](Self::wait).
    pub fn is_done(&self) -> Result<bool> {
        self.reach(Patience::Poll)
    }

    fn reach(&self, patience: Patience) -> Result<bool> {
        let Some((queue, end)) = &self.end else { return Ok(true) };
        let reach = || {
            patience.expect_allowed(this_thread::expect_not_capturing_strictly)?;
            let is_done = queue.reach(*end, patience)?;
            if is_done {
                queue.in_flight.report(*end)?;
            }
            Ok(is_done)
        };
        reach().map_err(blame)
    }

    #[cold]
    fn give_back(&mut self, error: Error) -> Error {
        let Some(Value::Later(_, erase)) = self.value else { return error };
        error.carrying(erase(Self {
            end: self.end.clone(),
            value: self.value.take(),
            sleeper: None,
        }))
    }

    /// Waits for the work to finish or fault, and reports nothing. Returns whether this thread
    /// could.
    fn await_end(&self) -> bool {
        self.end.as_ref().is_none_or(|(queue, end)| {
            let wait =
                || this_thread::may_await_work().and_then(|()| queue.reach(*end, Patience::Wait));
            *end <= queue.in_flight.done()
                || wait().unwrap_or_else(|error| error.kind() == ErrorKind::DeviceFault)
        })
    }

    fn take(&mut self) -> Result<T> {
        match self.value.take() {
            Some(Value::Ready(value)) => Ok(value),
            Some(Value::Later(make, _)) => Ok(make()),
            None => {
                Err(blame(Error::new(ErrorKind::InvalidArgument, "it has been awaited already")))
            }
        }
    }
}

impl Error {
    /// Takes back the `Vec` that a copy was handed, if this is the error of that copy's
    /// [`Completion`]. If the `Vec` was the destination, its elements can be anything.
    ///
    /// If the error is a refusal to wait, as in a capture, this first waits for the copy. On a
    /// thread that still cannot wait it gives `None`, and the error keeps the `Vec`. It also gives
    /// `None` if there is no `Vec<T>`, or a clone of the error has given it already.
    pub fn take_vec<T: 'static>(&self) -> Option<Vec<T>> {
        let has_ended = |parcel: &mut Box<dyn Any + Send>| {
            parcel.downcast_ref().is_some_and(Completion::<Vec<T>>::await_end)
        };
        let parcel = lock(self.parcel()?).take_if(has_ended)?;
        parcel.downcast::<Completion<Vec<T>>>().ok()?.take().ok()
    }
}

impl<T> Future for Completion<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<T>> {
        let this = self.get_mut();
        let outcome = match (this.is_done(), &this.end) {
            (Ok(false), Some((queue, end))) => {
                let sleeper = this.sleeper.get_or_insert_with(|| Sleeper::new(queue, *end));
                match sleeper.register(task.waker().clone()) {
                    Ok(()) => return Poll::Pending,
                    Err(error) => Err(this.give_back(blame(error))),
                }
            }
            (Ok(_), _) => this.take(),
            (Err(error), _) => Err(this.give_back(error)),
        };
        this.sleeper = None;
        Poll::Ready(outcome)
    }
}

/// The value is never pinned.
impl<T> Unpin for Completion<T> {}

impl Clone for Completion {
    fn clone(&self) -> Self {
        Self::of(self.end.clone(), Value::Ready(()))
    }
}

impl<T> fmt::Debug for Completion<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Completion").field(&self.end).finish()
    }
}
