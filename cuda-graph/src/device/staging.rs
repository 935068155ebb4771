//! A context's ring of pinned slots, through which ordinary host memory reaches the device.
//!
//! It has two parts. A thread holds a slot of the first until the work on it has finished, and
//! takes one only once its stream has caught up. Slots of the second are queued ahead on streams
//! that may stall for good. So nothing ever waits for one of those: a copy that finds none takes
//! the first way.
//!
//! A slot's ledger knows the work that is queued on it, so the ring has no events of its own.

use std::{
    mem,
    sync::{
        Condvar, Mutex, OnceLock, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use cuda_handles::{Context, ErrorKind, PinnedMemory, Result, Stream, StreamId};

use crate::{
    base::sync::{get_or_make, lock},
    strided::plan::{SLOT_BYTES, Side},
};

const SLOTS: usize = (128 << 20) / SLOT_BYTES;

/// The most that one stream can have queued ahead, and that all can.
const PER_STREAM: usize = 15;
const AHEAD: usize = 2 * PER_STREAM;

/// Only a thread that cannot go on without a slot takes one of the last few. So no copy has them
/// all, even if another thread stalls its stream.
const RESERVE: usize = 4;

/// A copy engine serves one stream until that has nothing queued. So after this many chunks, up and
/// down, the ring takes its other stream, and the program's copies need not wait for all of a long
/// one. Downloads on two streams slow each other.
const CHUNKS_PER_TURN: [usize; 2] = [32, 128];

#[derive(Default)]
struct Part {
    /// Those that no thread has. Each that was queued ahead has the stream that had it last.
    shelved: Vec<(PinnedMemory, Option<StreamId>)>,
    /// With those that threads have.
    count: usize,
}

#[derive(Default)]
pub(crate) struct StagingRing {
    /// Its shelved slots are idle.
    held: Mutex<Part>,
    ahead: Mutex<Part>,
    /// How many slots are being made. A shortage that one of them meets must not cost the others.
    growing: AtomicUsize,
    /// Signals that `held` has room again.
    returned: Condvar,
    /// For copies without a stream. They go by the side that the host has, since the link carries
    /// both ways at once.
    streams: [[OnceLock<Stream>; 2]; 2],
    /// How often each side's have been asked for.
    uses: [AtomicUsize; 2],
}

/// A slot that one thread has. Dropping it gives it back.
pub(crate) struct StagingSlot<'a> {
    ring: &'a StagingRing,
    pub(crate) memory: PinnedMemory,
    stream: Option<StreamId>,
}

impl StagingRing {
    fn part(&self, stream: Option<StreamId>) -> &Mutex<Part> {
        if stream.is_some() { &self.ahead } else { &self.held }
    }

    /// Makes a slot that has been counted already.
    fn grow(&self, context: &Context, stream: Option<StreamId>) -> Result<StagingSlot<'_>> {
        self.growing.fetch_add(1, Relaxed);
        scopeguard::defer!(self.growing.fetch_sub(1, Relaxed););
        let memory = PinnedMemory::zeroed(context, SLOT_BYTES).inspect_err(|_| {
            lock(self.part(stream)).count -= 1;
            self.returned.notify_all();
        })?;
        Ok(StagingSlot { ring: self, memory, stream })
    }

    pub(crate) fn stream(&self, context: &Context, host: Side) -> Result<&Stream> {
        let turn = self.uses[host].fetch_add(1, Relaxed) / CHUNKS_PER_TURN[host] % 2;
        get_or_make(&self.streams[host][turn], || Stream::non_blocking(context))
    }

    /// An idle slot. If it `is_needed`, this waits for one, so the thread must hold none.
    pub(crate) fn take(
        &self,
        context: &Context,
        is_needed: bool,
    ) -> Result<Option<StagingSlot<'_>>> {
        let room = |part: &Part| SLOTS - AHEAD - part.count + part.shelved.len();
        let mut part = lock(&self.held);
        if is_needed {
            part = self
                .returned
                .wait_while(part, |part| room(part) == 0)
                .unwrap_or_else(PoisonError::into_inner);
        } else if room(&part) <= RESERVE {
            return Ok(None);
        }
        if let Some((memory, stream)) = part.shelved.pop() {
            return Ok(Some(StagingSlot { ring: self, memory, stream }));
        }
        part.count += 1;
        drop(part);
        match self.grow(context, None) {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error),
            Err(_) if !is_needed => Ok(None),
            Err(error) => {
                let others_have_all = |part: &mut Part| part.shelved.is_empty() && part.count > 0;
                let part = self.returned.wait_while(lock(&self.held), others_have_all);
                let shelved = part.unwrap_or_else(PoisonError::into_inner).shelved.pop();
                shelved
                    .map(|(memory, stream)| Some(StagingSlot { ring: self, memory, stream }))
                    .ok_or(error)
            }
            made => made.map(Some),
        }
    }

    /// Slots for work that is queued on `stream`: up to `wanted`, and none if there are not
    /// `least`. They are idle, except that `in_order` allows those that this stream's earlier work
    /// still uses.
    pub(crate) fn take_ahead(
        &self,
        context: &Context,
        stream: StreamId,
        [least, wanted]: [usize; 2],
        in_order: bool,
    ) -> Result<Vec<StagingSlot<'_>>> {
        let (mut part, stream) = (lock(&self.ahead), Some(stream));
        let (mut usable, mut queued) = (Vec::new(), 0);
        for (index, (memory, last)) in part.shelved.iter().enumerate() {
            if *last == stream && in_order {
                usable.insert(0, index);
            } else if memory.is_unused()? {
                usable.push(index);
            } else {
                queued += usize::from(*last == stream);
            }
        }
        let count =
            wanted.min(PER_STREAM.saturating_sub(queued)).min(usable.len() + AHEAD - part.count);
        if count < least {
            return Ok(Vec::new());
        }
        usable.truncate(count);
        usable.sort_unstable();
        let taken = usable.iter().rev().map(|&index| part.shelved.remove(index).0);
        let mut slots: Vec<_> =
            taken.map(|memory| StagingSlot { ring: self, memory, stream }).collect();
        let missing = count - slots.len();
        part.count += missing;
        drop(part);
        let mut untried = 0..missing;
        let made =
            untried.try_for_each(|_| self.grow(context, stream).map(|slot| slots.push(slot)));
        if !untried.is_empty() {
            // A failure takes back only its own count.
            lock(&self.ahead).count -= untried.len();
        }
        match made {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error),
            _ => Ok(if slots.len() < least { Vec::new() } else { slots }),
        }
    }

    /// The pinned memory that the ring has.
    pub(crate) fn bytes(&self) -> usize {
        [&self.held, &self.ahead].iter().map(|part| lock(part).count * SLOT_BYTES).sum()
    }

    /// Lets go of the slots that no thread has. Queued work holds those that it uses.
    pub(crate) fn trim(&self) {
        if self.growing.load(Relaxed) > 0 {
            return;
        }
        for part in [&self.held, &self.ahead] {
            let part = &mut *lock(part);
            part.count -= mem::take(&mut part.shelved).len();
        }
    }
}

impl StagingSlot<'_> {
    /// Waits for the work that is queued on it.
    pub(crate) fn wait(&self, sleeps: bool) -> Result<()> {
        self.memory.await_unused(sleeps)
    }
}

impl Drop for StagingSlot<'_> {
    fn drop(&mut self) {
        // A copy that fails must not go on writing once it has returned. If even the wait fails,
        // the work keeps the slot.
        let is_kept = self.stream.is_some() || self.wait(false).is_ok();
        let mut part = lock(self.ring.part(self.stream));
        let was_full = part.shelved.is_empty();
        if is_kept {
            part.shelved.push((self.memory.clone(), self.stream));
        } else {
            part.count -= 1;
        }
        drop(part);
        if was_full {
            self.ring.returned.notify_all();
        }
    }
}
