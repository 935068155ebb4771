//! The cleanup thread's loop, and how other threads wake it, wait for it and stop it.
//!
//! - Jobs that the thread or its helper pushes go to a queue of their own, which it empties
//!   before it answers a flush. So a flush covers what its jobs release in turn, and other
//!   producers cannot starve it.
//! - The thread looks at its queues after the last user code and before it parks, since user code
//!   may have used up the park token.

use std::{
    sync::{PoisonError, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::queue::{self, JobQueue};
use crate::base::{
    poll::{pause_after, poll_until},
    sync::{Arc, AtomicBool, Condvar, Mutex, Parker},
    this_thread::{self, ThreadKind},
    unwind::contain,
};

/// How often the cleanup thread polls a [`Watch`].
const TICK: Duration = Duration::from_millis(2);

pub(crate) type Job = queue::Job<State>;
pub(crate) type JobSpace = queue::JobSpace<State>;

/// Something that the cleanup thread polls, until it says that it is done.
pub(crate) trait Watch: Send {
    /// During a flush, everything that can be released must be released now.
    fn poll(&mut self, flushing: bool) -> Watching;
}

#[derive(PartialEq, Eq)]
pub(crate) enum Watching {
    Continue,
    Done,
}

/// What only the cleanup thread touches.
#[derive(Default)]
pub(crate) struct State {
    pub(super) watches: Vec<Box<dyn Watch>>,
    /// When the latest wait began, on the thread that wakes futures.
    pub(super) awaited_since: Option<Instant>,
    /// The flushes to answer at the end of this round.
    flushes: Vec<Arc<AtomicBool>>,
}

/// A flush that was given up on.
#[derive(Clone)]
struct Overdue {
    answered: Arc<AtomicBool>,
    asked_at: Instant,
    /// When a caller last went on without it.
    missed_at: Instant,
}

pub(super) struct Cleanup {
    /// That of the thread that runs the loop and of its helpers, and of no other.
    this_thread: ThreadKind,
    from_others: JobQueue<State>,
    from_itself: JobQueue<State>,
    pub(super) parker: Parker,
    stopping: AtomicBool,
    /// Whether the loop has ended. Its lock also orders the answers to flushes.
    ended: Mutex<bool>,
    progress: Condvar,
    /// The latest.
    overdue: Mutex<Option<Overdue>>,
}

impl Cleanup {
    pub(super) fn new(this_thread: ThreadKind) -> Self {
        Self {
            this_thread,
            from_others: JobQueue::new(),
            from_itself: JobQueue::new(),
            parker: Parker::default(),
            stopping: AtomicBool::new(false),
            ended: Mutex::new(false),
            progress: Condvar::new(),
            overdue: Mutex::new(None),
        }
    }

    /// Does not allocate, lock, call the driver or run user code.
    pub(super) fn push(&self, job: Job) {
        let is_own = this_thread::current() == self.this_thread;
        if (if is_own { &self.from_itself } else { &self.from_others }).push(job) {
            self.parker.wake();
        }
    }

    /// Returns once all that was pushed before has run, or the loop has ended.
    pub(super) fn flush(&self) {
        let answered = self.ask();
        let mut ended = self.ended.lock().unwrap_or_else(PoisonError::into_inner);
        while !*ended && !answered.load(Relaxed) {
            ended = self.progress.wait(ended).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// As [`flush`](Self::flush), for a caller that a job may be waiting for. Returns whether it
    /// was answered in time. Until a late answer has come, others do not wait at all.
    pub(super) fn flush_within(&self, patience: Duration) -> bool {
        let overdue = || self.overdue.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(late) = overdue().as_mut().filter(|late| !late.answered.load(Relaxed)) {
            late.missed_at = Instant::now();
            return false;
        }
        let (answered, start) = (self.ask(), Instant::now());
        let mut ended = self.ended.lock().unwrap_or_else(PoisonError::into_inner);
        while !*ended && !answered.load(Relaxed) {
            let Some(left) = patience.checked_sub(start.elapsed()) else {
                *overdue() = Some(Overdue { answered, asked_at: start, missed_at: Instant::now() });
                return false;
            };
            ended =
                self.progress.wait_timeout(ended, left).unwrap_or_else(PoisonError::into_inner).0;
        }
        true
    }

    /// If a caller has gone on without a flush `since` then, waits for that flush until `patience`
    /// after it was asked for. So one stall costs that long in all, however many calls meet it.
    /// Returns whether the answer has come.
    pub(super) fn await_overdue(&self, since: Instant, patience: Duration) -> bool {
        let overdue = self.overdue.lock().unwrap_or_else(PoisonError::into_inner).clone();
        overdue.filter(|late| late.missed_at >= since).is_some_and(|late| {
            let answer = || late.answered.load(Relaxed).then_some(());
            poll_until(Some(late.asked_at + patience), answer).is_some()
        })
    }

    fn ask(&self) -> Arc<AtomicBool> {
        let answered = Arc::new(AtomicBool::new(false));
        let answer = answered.clone();
        self.push(Job::new(|state: &mut State| state.flushes.push(answer)));
        answered
    }

    /// Ends the loop after the job in hand, and waits up to `patience` for that. The jobs that are
    /// left never run. Only the first call waits.
    pub(super) fn stop(&self, patience: Duration) {
        if self.stopping.swap(true, Relaxed) {
            return;
        }
        self.parker.wake();
        if this_thread::current() == self.this_thread {
            return;
        }
        let start = Instant::now();
        let mut ended = self.ended.lock().unwrap_or_else(PoisonError::into_inner);
        while let (false, Some(left)) = (*ended, patience.checked_sub(start.elapsed())) {
            let waited = self.progress.wait_timeout(ended, left);
            ended = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// The cleanup thread's body. Returns its state, so that the caller decides what is leaked.
    pub(super) fn run(&self) -> State {
        this_thread::assume(self.this_thread);
        let mut state = State::default();
        let mut last_tick = Instant::now();
        while !self.is_stopping() {
            self.drain(&self.from_others, &mut state);
            self.settle(&mut state);
            let flushing = !state.flushes.is_empty();
            let tick = state.awaited_since.map_or(TICK, |since| pause_after(since.elapsed()));
            if !state.watches.is_empty() && (flushing || last_tick.elapsed() >= tick) {
                last_tick = Instant::now();
                self.poll(&mut state, flushing);
                self.settle(&mut state);
            }
            if !state.flushes.is_empty() {
                self.announce(|_| state.flushes.drain(..).for_each(|f| f.store(true, Relaxed)));
            }
            if self.from_others.is_empty() && self.from_itself.is_empty() && !self.is_stopping() {
                self.parker.park((!state.watches.is_empty()).then_some(tick));
            }
        }
        self.announce(|ended| *ended = true);
        state
    }

    fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    fn drain(&self, queue: &JobQueue<State>, state: &mut State) {
        for job in queue.take() {
            if self.is_stopping() {
                self.from_itself.push(job);
            } else {
                contain(|| job.run(state));
            }
        }
    }

    fn settle(&self, state: &mut State) {
        while !self.from_itself.is_empty() && !self.is_stopping() {
            self.drain(&self.from_itself, state);
        }
    }

    fn poll(&self, state: &mut State, flushing: bool) {
        state.watches.retain_mut(|w| self.is_stopping() || w.poll(flushing) == Watching::Continue);
    }

    fn announce(&self, change: impl FnOnce(&mut bool)) {
        change(&mut self.ended.lock().unwrap_or_else(PoisonError::into_inner));
        self.progress.notify_all();
    }
}
