//! The thread on which the cleanup thread drops other libraries' objects.
//!
//! Such a drop can wait for the device, as a module's does. The cleanup thread waits a moment for each, so that
//! quick ones keep their order and a flush covers them. It leaves a slow one behind, and takes a new helper.

use std::{
    io,
    sync::{
        Mutex,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::{
    role::{self, Role},
    stream::poll_until,
    sync::lock,
    unwind::contain,
};

/// How long the cleanup thread waits for one drop.
const PATIENCE: Duration = Duration::from_millis(10);

/// Runs its step again for as long as that gives true, and somebody listens to its progress.
struct Task {
    step: Box<dyn FnMut() -> bool + Send>,
    progress: Sender<()>,
}

impl Task {
    fn run(self) {
        let Self { mut step, progress } = self;
        while step() && progress.send(()).is_ok() {}
        // What the step holds is released before the task counts as over.
        drop(step);
    }
}

struct Helper {
    /// The thread ends once this is dropped.
    tasks: Sender<Task>,
    thread: JoinHandle<()>,
}

impl Helper {
    fn start() -> io::Result<Self> {
        let (tasks, given) = mpsc::channel::<Task>();
        let thread = thread::Builder::new().name("cuda-cleanup".into()).spawn(move || {
            role::assume(Role::Cleanup);
            given.into_iter().for_each(|task| contain(|| task.run()));
        })?;
        Ok(Self { tasks, thread })
    }
}

/// Only the cleanup thread uses it.
static IDLE: Mutex<Option<Helper>> = Mutex::new(None);

/// Each with the time at which it was left behind. The latest stays even after it has ended.
static LEFT_BEHIND: Mutex<Vec<(Instant, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// For the cleanup thread: has the helper run `step` until that gives false. If one step is slow, no more follow it,
/// and this returns false without waiting for its end.
pub(crate) fn delegate(mut step: impl FnMut() -> bool + Send + 'static) -> bool {
    let idle = lock(&IDLE).take();
    let Ok(helper) = idle.map_or_else(Helper::start, Ok) else {
        // A process that may have no more threads must still release its memory.
        while step() {}
        return true;
    };
    let (progress, heard) = mpsc::channel();
    let _ = helper.tasks.send(Task { step: Box::new(step), progress });
    loop {
        match heard.recv_timeout(PATIENCE) {
            Ok(()) => {}
            Err(RecvTimeoutError::Disconnected) => {
                *lock(&IDLE) = Some(helper);
                return true;
            }
            Err(RecvTimeoutError::Timeout) => {
                let left = &mut *lock(&LEFT_BEHIND);
                left.retain(|(_, thread)| !thread.is_finished());
                left.push((Instant::now(), helper.thread));
                return false;
            }
        }
    }
}

/// Waits for the drops that have been left behind so far, each until it has taken `limit`. Returns whether all
/// have ended.
pub(crate) fn await_slow_drops(limit: Duration) -> bool {
    let start = Instant::now();
    let outcome = || {
        let left = lock(&LEFT_BEHIND);
        match left.iter().rfind(|(since, thread)| *since <= start && !thread.is_finished()) {
            Some((since, _)) => (since.elapsed() >= limit).then_some(false),
            None => Some(true),
        }
    };
    poll_until(None, outcome) == Some(true)
}

pub(super) fn has_left_any_behind(since: Instant) -> bool {
    lock(&LEFT_BEHIND).last().is_some_and(|(left, _)| *left >= since)
}
