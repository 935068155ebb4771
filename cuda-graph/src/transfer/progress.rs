//! Tells the program how far a batch or a load has got.

/// How far a [`Batch`](super::Batch) has got, in bytes of its destinations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What has arrived or is about to. It grows from call to call, and is the total only in the last.
    pub done: usize,
    /// All that the batch writes.
    pub total: usize,
}

/// Calls the program's callback. Bytes count as done while they are still under way, so this holds
/// back the total until the copies are known to have succeeded.
pub(super) struct Watcher<F> {
    report: F,
    last: Progress,
}

impl<F: FnMut(Progress)> Watcher<F> {
    pub(super) fn new(total: usize, report: F) -> Self {
        Self { report, last: Progress { done: 0, total } }
    }

    /// Reports `done` if it is more than the last report, and less than the total.
    pub(super) fn advance(&mut self, done: usize) {
        if self.last.done < done && done < self.last.total {
            self.last.done = done;
            (self.report)(self.last);
        }
    }

    /// Reports the total.
    pub(super) fn finish(mut self) {
        (self.report)(Progress { done: self.last.total, ..self.last });
    }
}
