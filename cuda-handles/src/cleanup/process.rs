//! The process's cleanup thread: its start, and what becomes of it at exit and in a fork.
//!
//! Each device has a thread that runs the same loop for the releases that wait for it. On the
//! cleanup thread they would hold up every other release, and every flush.
//!
//! One more wakes futures, and starts with the first that is pending. It asks the driver and sleeps
//! in turn: a host function never runs after a fault, and an event that the driver sleeps on wakes
//! later.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, btree_map::Entry},
    hint, mem,
    sync::{Arc, Mutex, OnceLock, PoisonError, RwLock},
    thread,
    time::{Duration, Instant},
};

use super::{
    helper::{await_slow_drops, has_left_any_behind},
    thread::{Cleanup, Job, State, Watch, Watching},
};
use crate::base::{
    error::{Error, ErrorKind, Result},
    sync::lock,
    this_thread::{self, ThreadKind},
};

/// How long an exiting process waits for the job that a thread has in hand.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// How long a caller waits for the cleanup thread unasked. An owner's drop may be waiting for that
/// caller.
pub(crate) const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

/// A flush follows slow drops that release others this far, so that ever new ones cannot keep it
/// waiting.
const FLUSH_ROUNDS: usize = 8;

type Worker = OnceLock<Arc<Cleanup>>;

static CLEANUP: Worker = OnceLock::new();
/// By the ordinal of the device.
static RELEASE: Mutex<BTreeMap<usize, Arc<Cleanup>>> = Mutex::new(BTreeMap::new());
static WAKE: Worker = OnceLock::new();
static IS_EXITING: RwLock<bool> = RwLock::new(false);
static STARTING: Mutex<()> = Mutex::new(());

fn refused(what: &str) -> Error {
    Error::new(ErrorKind::System, format!("the system refused {what}"))
}

/// What a thread has left at exit is not dropped. On its stack, leak checkers do not report it.
fn keep_until_exit(state: State) {
    loop {
        hint::black_box(&state);
        thread::park();
    }
}

fn spawn(this_thread: ThreadKind, name: &str) -> Result<Arc<Cleanup>> {
    let cleanup = Arc::new(Cleanup::new(this_thread));
    let shared = cleanup.clone();
    let thread = thread::Builder::new()
        .name(name.into())
        .spawn(move || keep_until_exit(shared.run()))
        .map_err(|error| refused("a thread").explained(error))?;
    cleanup.parker.bind(thread.thread().clone());
    Ok(cleanup)
}

/// The caller holds [`STARTING`].
fn spawn_once(worker: &Worker, this_thread: ThreadKind, name: &str) -> Result<()> {
    if worker.get().is_none() {
        let cleanup = spawn(this_thread, name)?;
        worker.get_or_init(|| cleanup);
    }
    Ok(())
}

/// Makes sure that the cleanup thread runs. Every new context calls this before it makes anything.
pub(crate) fn start() -> Result<()> {
    let _starting = lock(&STARTING);
    #[cfg(unix)]
    if CLEANUP.get().is_none() {
        // SAFETY: the handler only stores to an atomic, which is allowed in a forked child.
        if unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) } != 0 {
            return Err(refused("a fork handler"));
        }
    }
    spawn_once(&CLEANUP, ThreadKind::Cleanup, "cuda-cleanup")?;
    // Exit handlers run last to first, and ours must run before that of this context's driver,
    // which may have been loaded since the last call.
    // SAFETY: the handler is a plain function that does not unwind.
    if unsafe { libc::atexit(at_exit) } != 0 {
        return Err(refused("an exit handler"));
    }
    Ok(())
}

#[cfg(unix)]
extern "C" fn in_forked_child() {
    this_thread::mark_forked();
}

/// Runs `work` on a thread other than these, unless the process is exiting. The exit waits for it.
pub(crate) fn unless_exiting<T>(work: impl FnOnce() -> T) -> Option<T> {
    let is_exiting = IS_EXITING.read().unwrap_or_else(PoisonError::into_inner);
    (!*is_exiting).then(work)
}

pub(crate) fn is_exiting() -> bool {
    unless_exiting(|| ()).is_none()
}

static ON_EXIT: OnceLock<fn()> = OnceLock::new();

/// Has the exit of the process call `hook` before it stops the threads. There is room for one.
pub(crate) fn on_exit(hook: fn()) {
    ON_EXIT.get_or_init(|| hook);
}

extern "C" fn at_exit() {
    if this_thread::is_forked() {
        return;
    }
    *IS_EXITING.write().unwrap_or_else(PoisonError::into_inner) = true;
    ON_EXIT.get().inspect(|hook| hook());
    let release = Vec::from_iter(lock(&RELEASE).values().cloned());
    let workers = [&WAKE, &CLEANUP].into_iter().filter_map(Worker::get).chain(&release);
    workers.for_each(|worker| worker.stop(EXIT_PATIENCE));
    await_slow_drops(Some(Instant::now() + EXIT_PATIENCE));
}

/// In a forked child the job is leaked.
fn push_to(worker: Option<&Arc<Cleanup>>, job: Job) {
    match worker.filter(|_| !this_thread::is_forked()) {
        Some(cleanup) => cleanup.push(job),
        None => mem::forget(job),
    }
}

/// Queues a job without allocating or locking.
pub(crate) fn push(job: Job) {
    push_to(CLEANUP.get(), job);
}

/// The thread for the releases that may wait for one device.
#[derive(Clone)]
pub(crate) struct ReleaseThread(Arc<Cleanup>);

impl ReleaseThread {
    /// That of the device with this number. The first call starts it.
    pub(crate) fn of(ordinal: usize) -> Result<Self> {
        Ok(Self(match lock(&RELEASE).entry(ordinal) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => {
                entry.insert(spawn(ThreadKind::Release(ordinal), "cuda-release")?).clone()
            }
        }))
    }

    pub(crate) fn defer(&self, release: impl FnOnce() + Send + 'static) {
        push_to(Some(&self.0), Job::new(|_: &mut State| release()));
    }

    pub(crate) fn watch(&self, watch: impl Watch + 'static) {
        push_to(Some(&self.0), Job::new(|state: &mut State| state.watches.push(Box::new(watch))));
    }

    /// As [`flush`], and then waits for this thread too.
    pub(crate) fn flush(&self) -> Result<()> {
        flush().map(|()| self.0.flush())
    }
}

/// As [`flush`], but it leaves out slow drops, and gives up after a while or where the thread must
/// not wait. Returns whether it got through.
pub(crate) fn try_flush() -> bool {
    this_thread::may_block().is_ok()
        && CLEANUP.get().is_none_or(|cleanup| cleanup.flush_within(FLUSH_PATIENCE))
}

/// Whether the thread was too far behind for a [`try_flush`] `since` then, and catches up within
/// `patience` of falling behind.
pub(crate) fn catches_up(since: Instant, patience: Duration) -> bool {
    this_thread::may_block().is_ok()
        && CLEANUP.get().is_some_and(|cleanup| cleanup.await_overdue(since, patience))
}

pub(crate) fn defer(work: impl FnOnce() + Send + 'static) {
    push(Job::new(|_: &mut State| work()));
}

pub(crate) fn watch(watch: impl Watch + 'static) {
    push(Job::new(|state: &mut State| state.watches.push(Box::new(watch))));
}

/// Has the thread that wakes futures poll often again, and from now on `watch` too.
pub(crate) fn watch_closely(watch: Option<impl Watch + 'static>) -> Result<()> {
    if WAKE.get().is_none() {
        let _starting = lock(&STARTING);
        spawn_once(&WAKE, ThreadKind::Wake, "cuda-wake")?;
    }
    let start = |state: &mut State| {
        state.watches.extend(watch.map(|watch| Box::new(watch) as Box<dyn Watch>));
        state.awaited_since = Some(Instant::now());
    };
    push_to(WAKE.get(), Job::new(start));
    Ok(())
}

struct Retry<T, F>(Option<T>, F);

impl<T: Send, F: FnMut(T) -> Option<T> + Send> Watch for Retry<T, F> {
    fn poll(&mut self, _: bool) -> Watching {
        self.0 = self.0.take().and_then(&mut self.1);
        if self.0.is_some() { Watching::Continue } else { Watching::Done }
    }
}

/// On the cleanup thread, runs `attempt` now, and again later for as long as it gives `value` back.
pub(crate) fn retry<T: Send + 'static>(
    value: T,
    mut attempt: impl FnMut(T) -> Option<T> + Send + 'static,
) {
    if let Some(value) = attempt(value) {
        watch(Retry(Some(value), attempt));
    }
}

/// Waits until the cleanup thread has released what was dropped so far, the owners of stream work
/// that has been waited for, and whatever those release in turn.
///
/// Few programs need this. Call it before you measure memory, or before exit if an owner's drop
/// must run.
///
/// ```
/// use std::sync::Arc;
///
/// use cuda_handles::{Context, flush};
///
/// # let context = Context::new(cuda_sim::Sim::new()?.driver(), 0)?;
/// let value = Arc::new("in use");
/// drop(context.foreign_owner(value.clone()));
/// flush()?;
/// assert_eq!(Arc::strong_count(&value), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # What a drop does
///
/// Destroying a driver object can wait for the device or spoil a capture, and is forbidden in a
/// host callback. So the drop of a buffer, stream, event, module, graph or executable calls no
/// driver function, never waits and never panics. It queues the object for the `cuda-cleanup`
/// thread, which also drops every [`Owner`](crate::Owner) that the library holds. That makes a drop
/// safe in a host callback, during a capture and after a device fault.
///
/// Nobody hears of a failure on that thread, except as an event of the `tracing` feature. To get
/// the driver's error, call `close`, which destroys the object on the spot. `cuda-graph`'s
/// `Executable` has it, and so has each handle of `cuda-handles` that owns a driver object.
///
/// # Leftovers
///
/// The driver releases some objects only after it has waited for the device, and for most of them
/// it stops every thread's launches meanwhile. Once dropped, such an object is a *leftover*:
///
/// - a module
/// - memory that was pinned in place, or pinned memory that was adopted
/// - an executable with [certain branches or conditional nodes](crate::Teardown), or for device
///   launch
/// - all device memory on a device without memory pools, such as a fractional vGPU, and the pinned
///   memory that leaves the cache where the driver cannot map host memory
///
/// The device's `cuda-release` thread releases leftovers when their context is *idle*, which it is
/// once all of these hold:
///
/// - It has no capture under way.
/// - It has been given no work for 50 ms, and its work has ended.
/// - Other libraries have no work on the default stream, or on a stream that they share with it.
///
/// The driver does not show other libraries' work on any other stream, per-thread ones included. A
/// release that meets such work can stall launches until it ends. A new capture waits up to a
/// second for a release in an idle context, because compute-sanitizer invalidates a capture when a
/// module is unloaded.
///
/// A context that is never idle releases its leftovers when they pass their share of its
/// [budget](crate::Context::set_memory_budget), when memory runs out, and when it is
/// [trimmed](crate::Context::trim).
///
/// # Exit, fork and faults
///
/// | When | What happens |
/// |---|---|
/// | the process exits | Cleanup stops after the job in hand, and what is left is leaked. |
/// | in a forked child | Calls give [`Forked`](ErrorKind::Forked), and drops do nothing. |
/// | after a device fault | Unfinished host callbacks and the owners that were queued with them are leaked, since nothing tells whether they still run. |
///
/// # Limits
///
/// A flush waits for the device only where an owner's own drop does. So it does not cover:
///
/// - leftovers
/// - [another library's objects](crate::Custody#when-the-owner-is-dropped), while their context has
///   a capture under way
/// - the owners of a launch that has only just ended, which the driver lets go of on a thread of
///   its own, a fraction of a millisecond later
/// - a graph while another thread is inside a launch of it, or inside a trim that waits
///
/// # Errors
/// [`ErrorKind::WrongThread`] in a host callback, in an owner's drop, in a waker, or in a closure
/// that holds one of the library's locks. [`ErrorKind::Forked`] in a forked child.
pub fn flush() -> Result<()> {
    this_thread::may_block().map_err(|error| error.reporting("flush the cleanup queue"))?;
    let Some(cleanup) = CLEANUP.get() else { return Ok(()) };
    for _ in 0..FLUSH_ROUNDS {
        let start = Instant::now();
        await_slow_drops(None);
        cleanup.flush();
        if !has_left_any_behind(start) {
            return Ok(());
        }
    }
    await_slow_drops(None);
    Ok(())
}
