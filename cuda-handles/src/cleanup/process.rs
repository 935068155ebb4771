//! The process's one cleanup thread: its start, and what becomes of it at exit and in a fork.
#![allow(unsafe_code)]

use std::{
    mem,
    sync::{Arc, Mutex, OnceLock},
    thread,
    time::Duration,
};

use super::thread::{Cleanup, Job, State, Watch};
use crate::{
    error::{Error, ErrorKind, Result},
    role::{self, Role},
    sync::lock,
};

/// How long an exiting process waits for the job that the thread has in hand.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

static CLEANUP: OnceLock<Arc<Cleanup>> = OnceLock::new();

/// Makes sure that the thread runs. Every new context calls this before it makes anything.
pub(crate) fn start() -> Result<()> {
    static STARTING: Mutex<()> = Mutex::new(());
    let refused = |what: &str| Error::new(ErrorKind::System, format!("the system refused {what}"));

    let _starting = lock(&STARTING);
    if CLEANUP.get().is_none() {
        #[cfg(unix)]
        // SAFETY: the handler only stores to an atomic, which is allowed in a forked child.
        if unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) } != 0 {
            return Err(refused("a fork handler"));
        }
        let cleanup = Arc::new(Cleanup::new());
        let shared = cleanup.clone();
        let thread = thread::Builder::new()
            .name("cuda-cleanup".into())
            .spawn(move || mem::forget(shared.run()))
            .map_err(|error| refused("a cleanup thread").explained(error))?;
        cleanup.parker.bind(thread.thread().clone());
        CLEANUP.get_or_init(|| cleanup);
    }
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
    role::mark_forked();
}

extern "C" fn at_exit() {
    if let Some(cleanup) = running() {
        let on_that_thread = role::current() == Role::Cleanup;
        cleanup.stop(if on_that_thread { Duration::ZERO } else { EXIT_PATIENCE });
    }
}

fn running() -> Option<&'static Arc<Cleanup>> {
    CLEANUP.get().filter(|_| !role::is_forked())
}

/// Queues a job without allocating or locking. In a forked child it is leaked.
pub(crate) fn push(job: Job) {
    match running() {
        Some(cleanup) => cleanup.push(job),
        None => mem::forget(job),
    }
}

pub(crate) fn defer(work: impl FnOnce() + Send + 'static) {
    push(Job::new(|_: &mut State| work()));
}

pub(crate) fn watch(watch: impl Watch + 'static) {
    push(Job::new(|state: &mut State| state.watches.push(Box::new(watch))));
}

/// Waits until the cleanup thread has released what was dropped so far, the owners of stream
/// work that has been waited for, and whatever those release in turn.
///
/// It does not wait for the device. The driver lets go of a launched graph's owners on a thread
/// of its own, a fraction of a millisecond after the launch ends, so a flush can come too early
/// for those.
///
/// # Errors
/// [`ErrorKind::WrongThread`] in a host callback or in an owner's drop.
pub fn flush() -> Result<()> {
    role::may_block().map_err(|error| error.attempting("flush the cleanup queue"))?;
    if let Some(cleanup) = running() {
        cleanup.flush();
    }
    Ok(())
}
