//! The thread on which the cleanup thread drops other libraries' objects.
//!
//! Such a drop can wait for the device, as a module's does. The cleanup thread waits a moment for
//! its helper, so that quick drops keep their order and a flush covers them. It leaves a slow
//! helper behind, and takes a new one.

use std::{
    io,
    sync::{
        Mutex,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::base::{
    poll::poll_until,
    sync::lock,
    this_thread::{self, ThreadKind},
    unwind::contain,
};

/// How long the cleanup thread waits for its helper.
pub(crate) const SLOW_DROP: Duration = Duration::from_millis(10);

struct Helper {
    /// The thread ends once this is dropped.
    tasks: Sender<Box<dyn FnOnce() + Send>>,
    thread: JoinHandle<()>,
}

impl Helper {
    fn start() -> io::Result<Self> {
        let (tasks, given) = mpsc::channel();
        let thread = thread::Builder::new().name("cuda-cleanup".into()).spawn(move || {
            this_thread::assume(ThreadKind::Cleanup);
            given.into_iter().for_each(contain);
        })?;
        Ok(Self { tasks, thread })
    }
}

/// Only the cleanup thread uses it.
static IDLE: Mutex<Option<Helper>> = Mutex::new(None);

/// Each with the time at which it was left behind. The latest stays even after it has ended.
static LEFT_BEHIND: Mutex<Vec<(Instant, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// For the cleanup thread: has the helper run `task`, and waits for that unless it is slow.
pub(crate) fn delegate(task: impl FnOnce() + Send + 'static) {
    let idle = lock(&IDLE).take();
    // A process that may have no more threads must still release its memory.
    let Ok(helper) = idle.map_or_else(Helper::start, Ok) else { return task() };
    let (under_way, ended) = mpsc::channel::<()>();
    let _ = helper.tasks.send(Box::new(move || {
        task();
        drop(under_way);
    }));
    if ended.recv_timeout(SLOW_DROP) == Err(RecvTimeoutError::Timeout) {
        let left = &mut *lock(&LEFT_BEHIND);
        left.retain(|(_, thread)| !thread.is_finished());
        left.push((Instant::now(), helper.thread));
    } else {
        *lock(&IDLE) = Some(helper);
    }
}

/// Waits for the helpers that have been left behind so far. Returns whether they have all ended by
/// `deadline`.
pub(crate) fn await_slow_drops(deadline: Option<Instant>) -> bool {
    let start = Instant::now();
    let has_ended =
        |(since, thread): &(Instant, JoinHandle<()>)| *since > start || thread.is_finished();
    poll_until(deadline, || lock(&LEFT_BEHIND).iter().all(has_ended).then_some(())).is_some()
}

pub(super) fn has_left_any_behind(since: Instant) -> bool {
    lock(&LEFT_BEHIND).last().is_some_and(|(left, _)| *left >= since)
}
