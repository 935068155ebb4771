//! Runs a callback in a stream's order, on a thread of the library's.
//!
//! The driver has one thread for all of a context's host functions, so one that is slow holds up those of
//! every stream. Here the stream writes a ticket to pinned memory, and then waits for a thread of its own to
//! write it back. That thread makes no driver call, so nothing that waits for the device can block it.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    hint, slice,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use cuda_sys::{CUstream, CUstreamWaitValue_flags, Driver};

use super::{
    Stream,
    room::Load,
    submit::{InCapture, Submission},
};
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        poll::pause_after,
        sync::lock,
        trace,
    },
    cleanup,
    context::{Block, Context},
    effects::{HostEffects, callback::Callback},
};

/// How long the thread spins for a ticket before it begins to sleep. A round of copies takes less.
const SPIN: Duration = Duration::from_millis(1);

/// Those that have a thread.
static SERVED: Mutex<Vec<Arc<Relay>>> = Mutex::new(Vec::new());

/// For the exit of the process, which stops the threads. Later exit handlers may wait for the streams.
fn unblock_relayed_streams() {
    for relay in &*lock(&SERVED) {
        relay.words()[1].store(lock(&relay.jobs).last_ticket, Ordering::Release);
    }
}

#[derive(Default)]
struct Jobs {
    waiting: VecDeque<(u32, Callback)>,
    last_ticket: u32,
    has_thread: bool,
}

pub(super) struct Relay {
    /// The last ticket that the stream has reached, and the last whose callback has run.
    words: Block,
    jobs: Mutex<Jobs>,
    context: Context,
}

impl Drop for Relay {
    fn drop(&mut self) {
        let (context, words) = (self.context.clone(), self.words.take());
        cleanup::defer(move || trace::released("pinned memory", context.give_back_block(words)));
    }
}

impl Relay {
    fn new(context: &Context) -> Result<Arc<Self>> {
        let words = context.take_block(size_of::<[u32; 2]>())?;
        let relay = Self { words, jobs: Mutex::default(), context: context.clone() };
        relay.words().iter().for_each(|word| word.store(0, Ordering::Release));
        Ok(Arc::new(relay))
    }

    fn words(&self) -> &[AtomicU32; 2] {
        // SAFETY: the block is aligned, has room for both, and is used only through this and by the stream.
        unsafe { &*self.words.start().cast() }
    }

    /// Runs the first job if the stream has reached it. Returns whether it did, or `None` at the end.
    fn step(&self) -> Option<bool> {
        let ([reached, finished], mut jobs) = (self.words(), lock(&self.jobs));
        let first = jobs.waiting.front().filter(|_| self.context.health().is_ok());
        let Some(&(ticket, _)) = first else {
            jobs.has_thread = false;
            return None;
        };
        if reached.load(Ordering::Acquire).wrapping_sub(ticket).cast_signed() < 0 {
            return Some(false);
        }
        let job = jobs.waiting.pop_front();
        drop(jobs);
        job.into_iter().for_each(|(_, callback)| callback.run());
        finished.store(ticket, Ordering::Release);
        Some(true)
    }

    fn serve(self: Arc<Self>) {
        let mut since = Instant::now();
        while let Some(has_run) = cleanup::unless_exiting(|| self.step()).flatten() {
            match since.elapsed() {
                _ if has_run => since = Instant::now(),
                waited if waited < SPIN => hint::spin_loop(),
                waited => thread::sleep(pause_after(waited)),
            }
        }
        cleanup::unless_exiting(|| {
            let served = &mut *lock(&SERVED);
            served.iter().position(|it| Arc::ptr_eq(it, &self)).map(|it| served.swap_remove(it))
        });
    }

    /// Returns the job's ticket.
    fn list(self: &Arc<Self>, callback: &Callback) -> Result<u32> {
        let mut jobs = lock(&self.jobs);
        if !jobs.has_thread {
            let relay = self.clone();
            let spawned = thread::Builder::new().name("cuda-relay".into());
            spawned.spawn(move || relay.serve()).map_err(|error| {
                Error::new(ErrorKind::System, "the system refused a thread").explained(error)
            })?;
            cleanup::on_exit(unblock_relayed_streams);
            lock(&SERVED).push(self.clone());
            jobs.has_thread = true;
        }
        let ticket = jobs.last_ticket.wrapping_add(1);
        jobs.last_ticket = ticket;
        jobs.waiting.push_back((ticket, callback.clone()));
        Ok(ticket)
    }

    /// # Safety
    /// `stream` is this relay's, and is locked.
    unsafe fn enqueue(
        self: &Arc<Self>,
        driver: &Driver,
        stream: CUstream,
        callback: &Callback,
    ) -> Result<()> {
        // The job is listed first, because a debugging tool may make the calls below wait.
        let ticket = cleanup::unless_exiting(|| self.list(callback))
            .unwrap_or_else(|| Err(Error::new(ErrorKind::System, "the process is exiting")))?;
        let [reached, finished] = self.words().each_ref().map(|word| word.as_ptr().addr() as u64);
        let at_least = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ.0;
        // SAFETY: the caller's promise, and the stream's queue holds the words until it is destroyed.
        let queued = unsafe {
            (driver.cuStreamWriteValue32(stream, reached, ticket, 0))
                .and_then(|()| driver.cuStreamWaitValue32(stream, finished, ticket, at_least))
        };
        Ok(queued.inspect_err(|_| lock(&self.jobs).waiting.retain(|job| job.0 != ticket))?)
    }
}

impl Stream {
    /// Queues `callback`, which waits for no other stream's callbacks. A capturing stream refuses it.
    ///
    /// # Safety
    /// It holds all that it uses. If this fails it may have run all the same, so it must then do no harm.
    #[doc(hidden)]
    pub unsafe fn relay(&self, callback: &Callback) -> Result<()> {
        let relay = match self.0.relay.get() {
            Some(relay) => relay,
            None => Relay::new(self.context()).map(|relay| self.0.relay.get_or_init(|| relay))?,
        };
        let effects = HostEffects::of_callback(callback, None);
        let submission = Submission {
            load: Load::Calls(2),
            effects: slice::from_ref(&effects),
            ..Submission::of_nothing(InCapture::Refuse("its graph would not run the callback"))
        };
        // SAFETY: `submit_as` runs this with the stream locked.
        let enqueue = |driver: &Driver, raw| unsafe { relay.enqueue(driver, raw, callback) };
        // SAFETY: the caller's promise.
        unsafe { self.submit_as(submission, [], enqueue) }.map(drop)
    }
}
