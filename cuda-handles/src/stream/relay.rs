//! Work in rounds that a stream and a thread of the library's do together.
//!
//! The driver has one thread for all of a context's host functions, so one that is slow holds up
//! those of every stream, and its own stream does nothing meanwhile. Here each round has a ticket.
//! The stream writes it to pinned memory when the host may begin that round, goes on with others,
//! and waits for the thread to write it back only when it needs the result. That thread makes no
//! driver call, so nothing that waits for the device can block it.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    slice,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, AtomicUsize, Ordering},
    },
    thread,
    time::Instant,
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
    bytes::span::Span,
    cleanup,
    context::{Block, Context},
    effects::{HostEffects, access::Access},
    ownership::owner::Owner,
};

/// How the host and the device share some work.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Rounds {
    /// How many there are, at least one.
    pub count: usize,
    /// A round begins once the one that is this far before it has ended.
    pub depth: usize,
    /// Whether the host's part of a round comes before the device's.
    pub is_host_first: bool,
    /// The driver calls of all the device's parts. With two for each round they must fit a stream.
    pub calls: usize,
}

/// What the host's part knows of the stream, and tells it.
#[doc(hidden)]
#[derive(Debug)]
pub struct Tickets<'a> {
    words: &'a [AtomicU32; 2],
    /// The one before the first round's.
    base: u32,
    count: usize,
}

impl Tickets<'_> {
    /// How many rounds the host may have begun.
    pub fn released(&self) -> usize {
        let released = self.words[0].load(Ordering::Acquire).wrapping_sub(self.base).cast_signed();
        usize::try_from(released).unwrap_or(0).min(self.count)
    }

    /// Says that the host has done this many rounds, which is no fewer than it has said before. The
    /// stream hears of the last one only when the host's part has returned and been dropped.
    pub fn finish(&self, rounds: usize) {
        self.write_back(rounds.min(self.count.saturating_sub(1)));
    }

    fn write_back(&self, rounds: usize) {
        self.words[1].store(self.base.wrapping_add(rounds as u32), Ordering::Release);
    }
}

type HostPart = Box<dyn FnMut(&Tickets<'_>) -> usize + Send>;

struct Job {
    base: u32,
    /// How many rounds the stream releases. That is fewer than planned if it could not be given
    /// them all.
    count: AtomicUsize,
    /// Without one, rounds count as done when they are released.
    on_host: Mutex<Option<HostPart>>,
}

/// Those that have a thread.
static SERVED: Mutex<Vec<Arc<Relay>>> = Mutex::new(Vec::new());

/// For the exit of the process, which stops the threads. Later exit handlers may wait for the
/// streams.
fn unblock_relayed_streams() {
    for relay in &*lock(&SERVED) {
        relay.words()[1].store(lock(&relay.jobs).last_ticket, Ordering::Release);
    }
}

#[derive(Default)]
struct Jobs {
    waiting: VecDeque<Arc<Job>>,
    last_ticket: u32,
    has_thread: bool,
}

pub(super) struct Relay {
    /// The last ticket that the stream has released, and the last that the host has finished.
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
        // SAFETY: the block is aligned, has room for both, and is used only through this and by the
        // stream.
        unsafe { &*self.words.start().cast() }
    }

    /// Works on the first job, of which `done` rounds are done, if the stream has released more.
    /// Returns whether it had, or `None` at the end.
    fn step(&self, done: &mut usize) -> Option<bool> {
        let mut jobs = lock(&self.jobs);
        let Some(job) = jobs.waiting.front().filter(|_| self.context.health().is_ok()).cloned()
        else {
            jobs.has_thread = false;
            return None;
        };
        drop(jobs);
        let mut on_host = lock(&job.on_host);
        let count = job.count.load(Ordering::Relaxed);
        let tickets = Tickets { words: self.words(), base: job.base, count };
        let released = tickets.released();
        if released == *done && *done < count {
            return Some(false);
        }
        *done = on_host.as_mut().map_or(released, |on_host| on_host(&tickets));
        if *done < count {
            tickets.write_back(*done);
        } else {
            // So a wait for the stream finds nothing held here.
            (*on_host, *done) = (None, 0);
            lock(&self.jobs).waiting.pop_front();
            tickets.write_back(count);
        }
        Some(true)
    }

    fn serve(self: Arc<Self>) {
        let (mut since, mut done) = (Instant::now(), 0);
        while let Some(has_run) = cleanup::unless_exiting(|| self.step(&mut done)).flatten() {
            if has_run {
                since = Instant::now();
            } else {
                thread::sleep(pause_after(since.elapsed()));
            }
        }
        cleanup::unless_exiting(|| {
            let served = &mut *lock(&SERVED);
            served.iter().position(|it| Arc::ptr_eq(it, &self)).map(|it| served.swap_remove(it))
        });
    }

    fn list(self: &Arc<Self>, count: usize, on_host: HostPart) -> Result<Arc<Job>> {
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
        let (base, on_host) = (jobs.last_ticket, Mutex::new(Some(on_host)));
        let job = Arc::new(Job { base, count: count.into(), on_host });
        jobs.last_ticket = base.wrapping_add(count as u32);
        jobs.waiting.push_back(job.clone());
        Ok(job)
    }

    /// If this fails, the host's part has ended, and the stream can run what it has been given.
    ///
    /// # Safety
    /// `stream` is this relay's, and is locked.
    unsafe fn enqueue(
        &self,
        (driver, stream): (&Driver, CUstream),
        job: &Job,
        Rounds { count, depth, is_host_first, .. }: Rounds,
        mut on_device: impl FnMut(usize) -> Result<(), cuda_sys::Error>,
    ) -> Result<(), cuda_sys::Error> {
        let words = self.words().each_ref().map(|word| word.as_ptr().addr() as u64);
        let (ticket, mut released) = (|rounds: usize| job.base.wrapping_add(rounds as u32), 0);
        let mut release = |rounds| {
            if rounds > released {
                // SAFETY: the caller's promise, and the stream's queue holds the words until it is
                // destroyed.
                unsafe { driver.cuStreamWriteValue32(stream, words[0], ticket(rounds), 0) }?;
                released = rounds;
            }
            Ok(())
        };
        let await_host = |rounds| match rounds {
            0 => Ok(()),
            // SAFETY: as above.
            _ => unsafe {
                let at_least = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ.0;
                driver.cuStreamWaitValue32(stream, words[1], ticket(rounds), at_least)
            },
        };
        let queued = (0..count).try_for_each(|round| {
            if is_host_first {
                release(count.min(round + depth))?;
                await_host(round + 1)?;
                return on_device(round);
            }
            await_host((round + 1).saturating_sub(depth))?;
            on_device(round)?;
            release(round + 1)
        });
        queued.and_then(|()| await_host(if is_host_first { 0 } else { count })).inspect_err(|_| {
            let mut on_host = lock(&job.on_host);
            *on_host = None;
            job.count.store(released, Ordering::Relaxed);
        })
    }
}

impl Stream {
    /// Queues work of the host and the device as one submission. A capturing stream refuses it.
    ///
    /// `on_device` queues the device's part of a round. `on_host` is called whenever rounds have
    /// been released that it has not done. It does at least those, and returns how many are done in
    /// all. It must not call the driver or wait long for the stream.
    ///
    /// # Safety
    /// As for [`submit_declared`](Self::submit_declared), of both parts, and `on_host` also holds
    /// what it uses. Neither closure panics: the earlier rounds would be queued with nothing to
    /// hold their operands, or the stream would wait for the host forever. If this fails, any of
    /// the device's parts may run, with or without the host's.
    #[doc(hidden)]
    pub unsafe fn relay(
        &self,
        rounds: Rounds,
        operands: Vec<(Owner, Option<Span>)>,
        accesses: Vec<Access>,
        on_host: impl FnMut(&Tickets<'_>) -> usize + Send + 'static,
        mut on_device: impl FnMut(&Driver, CUstream, usize) -> Result<(), cuda_sys::Error>,
    ) -> Result<()> {
        let relay = match self.0.relay.get() {
            Some(relay) => relay,
            None => Relay::new(self.context()).map(|relay| self.0.relay.get_or_init(|| relay))?,
        };
        let (effects, mut queued) = (HostEffects::of_accesses(accesses, None), Ok(()));
        let submission = Submission {
            load: Load::Calls((rounds.calls + 2 * rounds.count) as u64),
            effects: slice::from_ref(&effects),
            ..Submission::of_nothing(InCapture::Refuse("its graph would not run the host's part"))
        };
        let enqueue = |driver: &Driver, raw| {
            // The job is listed first, because a debugging tool may make the driver's calls wait.
            let job = cleanup::unless_exiting(|| relay.list(rounds.count, Box::new(on_host)))
                .unwrap_or_else(|| Err(Error::new(ErrorKind::System, "the process is exiting")))?;
            let on_device = |round| on_device(driver, raw, round);
            // SAFETY: `submit_as` runs this with the stream locked.
            queued = unsafe { relay.enqueue((driver, raw), &job, rounds, on_device) };
            // Even after a failure some of it may be queued, so the stream must hold the operands.
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { self.submit_as(submission, operands, enqueue) }?;
        queued.map_err(Error::from).inspect_err(|error| self.context().note_fault(error))
    }
}
