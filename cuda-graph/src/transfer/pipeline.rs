//! Copies that host threads take part in.
//!
//! Each thread takes the next chunk and sees it through: it fills a slot and queues the device's leg,
//! or queues that leg and empties the slot of its chunk before. So the threads never wait for each
//! other, and the device never touches borrowed memory.
#![allow(unsafe_code)]

use std::sync::{
    Mutex,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use cuda_handles::{AccessMode, Error, Reservation, Result};

use crate::{
    buffer::Storage,
    context::Context,
    host::{self, Stores},
    layout::invalid,
    op::{self, Operation, Target},
    plan::{Chunks, DESTINATION, SOURCE, Side, Walk},
    staging::Slot,
    stream::Stream,
    sync::lock,
    view::Pair,
};

/// A pair that is not empty, in chunks.
pub(super) struct Task<'a> {
    pair: &'a Pair,
    /// The side that the threads serve, if the device has the other.
    host: Option<Side>,
    pub(super) chunks: Chunks,
}

impl<'a> Task<'a> {
    pub(super) fn new(pair: &'a Pair, host: Option<Side>) -> Self {
        let order = if pair.ends[SOURCE].store.file().is_some() { SOURCE } else { DESTINATION };
        Self { pair, host, chunks: Chunks::new(&pair.walk, host.unwrap_or(order)) }
    }

    /// Of the pinned operands that the threads use.
    pub(super) fn reserve(&self) -> Result<[Option<Reservation>; 2]> {
        let reserve = |side: Side, mode| match self.host {
            Some(host) if host != side => Ok(None),
            _ => self.pair.ends[side].reserve(mode),
        };
        Ok([reserve(SOURCE, AccessMode::Read)?, reserve(DESTINATION, AccessMode::Write)?])
    }

    pub(super) fn stores(&self) -> Stores {
        match self.host {
            Some(SOURCE) => Stores::Cached,
            _ => Stores::for_destination_of(self.pair.walk.bytes(DESTINATION)),
        }
    }

    /// The host's and the device's legs of one chunk.
    pub(super) fn legs(
        &self,
        chunk: usize,
        host: Side,
        slot: &Slot<'_>,
    ) -> Result<(Walk, Operation)> {
        let [ours, theirs] = self.chunks.staged(chunk, slot.memory.address());
        let device = self.pair.ends[1 - host].store.mapped();
        let device = device.ok_or_else(|| invalid("no operand is a buffer"))?;
        let (slot, mut memory) = (slot.memory.to_any(), [&device.memory; 2]);
        memory[host] = &slot;
        Ok((ours, op::lower(&device.context, &theirs, memory, Target::Stream)?))
    }

    /// # Safety
    /// As for [`host::copy`], of a chunk or its host's leg.
    unsafe fn on_host(&self, walk: &Walk) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.pair.ends[SOURCE].store.file() {
                Some(file) => return host::read(file, walk, self.stores()),
                None => host::copy(walk, self.stores()),
            }
        }
        Ok(())
    }
}

/// A chunk on its way to a slot.
struct Arrival<'a> {
    task: &'a Task<'a>,
    slot: Slot<'a>,
    unpacking: Walk,
}

enum Supply<'a> {
    /// The ring's own slots and streams, the latter by the host's side.
    Ring(Option<&'a Context>),
    /// One idle slot for each chunk of an upload on this stream.
    Ahead(&'a Stream, Mutex<Vec<Slot<'a>>>),
}

struct Pipeline<'a> {
    tasks: &'a [Task<'a>],
    /// For each task, how many chunks it and those before have.
    ends: Vec<usize>,
    supply: Supply<'a>,
    next: AtomicUsize,
    /// Of the destinations, for chunks that the host is done with.
    bytes_done: AtomicUsize,
    has_uploads: AtomicBool,
    failure: Mutex<Option<Error>>,
}

/// Leaves no chunk for the helpers, also when the caller's thread unwinds.
struct Stop<'a, 'b>(&'a Pipeline<'b>);

impl Drop for Stop<'_, '_> {
    fn drop(&mut self) {
        self.0.next.store(self.0.len(), Relaxed);
    }
}

// The `unsafe` methods have the contract of `run`.
impl<'a> Pipeline<'a> {
    fn new(tasks: &'a [Task<'a>], supply: Supply<'a>) -> Self {
        let mut sum = 0;
        let ends = tasks.iter().map(|task| {
            sum += task.chunks.len();
            sum
        });
        let (next, bytes_done, has_uploads, failure) = Default::default();
        Self { tasks, ends: ends.collect(), supply, next, bytes_done, has_uploads, failure }
    }

    fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    fn next_chunk(&self) -> Option<(&'a Task<'a>, usize)> {
        let number = self.next.fetch_add(1, Relaxed);
        let index = self.ends.partition_point(|&end| end <= number);
        let task = self.tasks.get(index)?;
        Some((task, number + task.chunks.len() - self.ends[index]))
    }

    fn slot(&self, waits: bool) -> Result<Option<Slot<'a>>> {
        match &self.supply {
            Supply::Ahead(_, slots) => Ok(lock(slots).pop()),
            Supply::Ring(None) => Ok(None),
            Supply::Ring(Some(context)) => {
                context.ring().take(context.handle(), 2 * host::thread_count(), waits)
            }
        }
    }

    fn submit(&self, host: Side, operation: Operation) -> Result<()> {
        match &self.supply {
            Supply::Ahead(stream, _) => stream.submit_now(operation),
            Supply::Ring(None) => Ok(()),
            Supply::Ring(Some(context)) => Stream::of_ring(context, host)?.submit_now(operation),
        }
    }

    unsafe fn unpack(&self, arrival: Option<Arrival<'a>>) -> Result<()> {
        let Some(Arrival { task, slot, unpacking }) = arrival else { return Ok(()) };
        slot.wait()?;
        // SAFETY: the caller's promise, and the slot is this thread's and has no work queued.
        unsafe { task.on_host(&unpacking) }?;
        slot.release_idle();
        Ok(())
    }

    /// A thread that reports holds no slot meanwhile, since the program's code may copy too.
    unsafe fn work(&self, mut report: Option<&mut dyn FnMut(usize)>) -> Result<()> {
        let mut pending = None;
        while let Some((task, chunk)) = self.next_chunk() {
            // SAFETY: the caller's promise. Chunks have no element of the destination in common, and a
            // slot is idle and this thread's when it is taken.
            unsafe {
                if let Some(host) = task.host {
                    // Threads that waited with a slot in hand could hold all there are.
                    let mut slot = self.slot(pending.is_none())?;
                    if slot.is_none() {
                        self.unpack(pending.take())?;
                        slot = self.slot(true)?;
                    }
                    let slot = slot.ok_or_else(|| invalid("no operand is a buffer"))?;
                    let (walk, operation) = task.legs(chunk, host, &slot)?;
                    if host == SOURCE {
                        task.on_host(&walk)?;
                        self.has_uploads.store(true, Relaxed);
                        self.submit(host, operation)?;
                    } else {
                        self.submit(host, operation)?;
                        self.unpack(pending.replace(Arrival { task, slot, unpacking: walk }))?;
                    }
                } else {
                    task.on_host(&task.chunks.direct(chunk))?;
                }
                let bytes = task.chunks.bytes(chunk);
                let done = self.bytes_done.fetch_add(bytes, Relaxed) + bytes;
                if let Some(report) = &mut report {
                    self.unpack(pending.take())?;
                    report(done);
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.unpack(pending) }
    }

    unsafe fn run(&self, report: Option<&mut dyn FnMut(usize)>) -> Result<()> {
        let work = |report: Option<&mut dyn FnMut(usize)>| {
            let _stop = Stop(self);
            // SAFETY: the caller's promise.
            if let Err(error) = unsafe { self.work(report) } {
                lock(&self.failure).get_or_insert(error);
            }
        };
        host::share(self.len(), &|| work(None), || work(report));
        lock(&self.failure).take().map_or(Ok(()), Err)
    }
}

/// Runs the tasks to their end, with their operands' earlier work finished. `report` is told on this
/// thread how many bytes of the destinations are under way.
///
/// # Safety
/// Their host memory is valid, and their pinned memory [reserved](Task::reserve). No destination overlaps
/// another operand, and all buffers are of `context`.
pub(super) unsafe fn run(
    tasks: &[Task<'_>],
    context: Option<&Context>,
    report: Option<&mut dyn FnMut(usize)>,
) -> Result<()> {
    let pipeline = Pipeline::new(tasks, Supply::Ring(context));
    // SAFETY: the caller's promise.
    let outcome = unsafe { pipeline.run(report) };
    match context.filter(|_| pipeline.has_uploads.load(Relaxed)) {
        Some(context) => outcome.and(Stream::of_ring(context, SOURCE)?.completion()?.wait()),
        None => outcome,
    }
}

/// If the task is an upload that fits the slots which `stream` can have, packs it into those and queues
/// them there, without waiting for the stream. Returns whether it did.
///
/// # Safety
/// Its host memory is valid, and it is of the stream's context.
pub(super) unsafe fn run_ahead(task: &Task<'_>, stream: &Stream) -> Result<bool> {
    if task.host != Some(SOURCE) {
        return Ok(false);
    }
    let (context, count) = (stream.context(), [task.chunks.len(); 2]);
    let slots = context.ring().take_ahead(context.handle(), stream.id(), count, false)?;
    if slots.is_empty() {
        return Ok(false);
    }
    let pipeline = Pipeline::new(std::slice::from_ref(task), Supply::Ahead(stream, slots.into()));
    // SAFETY: the caller's promise, and the source of an upload is not pinned.
    unsafe { pipeline.run(None) }.map(|()| true)
}
