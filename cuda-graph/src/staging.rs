//! A context's ring of pinned slots, through which ordinary host memory reaches the device.
//!
//! It has two halves. The slots of one are used only on the ring's own streams, which wait for nothing,
//! so each comes back soon. The other's are queued on the program's streams, which may stall for good.
//! Nothing ever waits for one of those: a copy that finds none takes the first half's way.
//!
//! A slot's ledger knows the work that is queued on it, so the ring has no events of its own.

use std::{
    collections::VecDeque,
    mem,
    sync::{Condvar, Mutex, OnceLock, PoisonError},
};

use cuda_handles::{AccessMode, Context, PinnedMemory, Result, Stream};

use crate::{
    id::StreamId,
    plan::{SLOT_BYTES, Side},
    sync::{get_or_make, lock},
};

/// The slots in each half: 128 MiB in all.
const HALF: usize = (64 << 20) / SLOT_BYTES;

/// The most that one of the program's streams can hold.
const PER_STREAM: usize = HALF / 2;

#[derive(Default)]
struct Half {
    /// Those that no thread has, with the program's stream that had each last. The sooner a slot is
    /// likely to be idle, the nearer it is to the front.
    shelved: VecDeque<(PinnedMemory, Option<StreamId>)>,
    /// With those that threads have.
    count: usize,
}

#[derive(Default)]
pub(crate) struct Ring {
    own: Mutex<Half>,
    ahead: Mutex<Half>,
    /// Signals a change of `own`.
    returned: Condvar,
    /// By the side that the host has, since the link carries both ways at once.
    streams: [OnceLock<Stream>; 2],
}

/// A slot that one thread has. Dropping it gives it back.
pub(crate) struct Slot<'a> {
    ring: &'a Ring,
    pub(crate) memory: PinnedMemory,
    stream: Option<StreamId>,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Idle,
    Queued,
    Discarded,
}

fn is_idle(memory: &PinnedMemory) -> Result<bool> {
    Ok(memory.try_reserve((0..SLOT_BYTES).into(), AccessMode::Write)?.is_some())
}

impl Ring {
    fn half(&self, stream: Option<StreamId>) -> &Mutex<Half> {
        if stream.is_some() { &self.ahead } else { &self.own }
    }

    fn slot(&self, memory: PinnedMemory, stream: Option<StreamId>) -> Slot<'_> {
        Slot { ring: self, memory, stream, fate: Fate::Queued }
    }

    /// Makes a slot that has been counted already.
    fn grow(&self, context: &Context, stream: Option<StreamId>) -> Result<Slot<'_>> {
        let made = PinnedMemory::zeroed(context, SLOT_BYTES).inspect_err(|_| {
            lock(self.half(stream)).count -= 1;
            self.returned.notify_all();
        });
        Ok(self.slot(made?, stream))
    }

    pub(crate) fn stream(&self, context: &Context, host: Side) -> Result<&Stream> {
        get_or_make(&self.streams[host], || Stream::non_blocking(context))
    }

    /// An idle slot for the ring's own streams. Rather than wait for the device, the half grows to
    /// `enough` slots. If other threads have all that it can hold, this gives `None` or waits for one.
    pub(crate) fn take(
        &self,
        context: &Context,
        enough: usize,
        waits: bool,
    ) -> Result<Option<Slot<'_>>> {
        let mut half = lock(&self.own);
        loop {
            let is_ready = match half.shelved.front() {
                Some((memory, _)) => half.count >= enough.min(HALF) || is_idle(memory)?,
                None => false,
            };
            if is_ready && let Some((memory, _)) = half.shelved.pop_front() {
                drop(half);
                let slot = self.slot(memory, None);
                return slot.wait().map(|()| Some(slot));
            } else if half.count < HALF {
                half.count += 1;
                drop(half);
                return self.grow(context, None).map(Some);
            } else if !waits {
                return Ok(None);
            }
            half = self.returned.wait(half).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Slots for work that is queued on `stream`: up to `wanted`, and none if there are not `least`.
    /// They are idle, except that `in_order` allows those that this stream's earlier work still uses.
    pub(crate) fn take_ahead(
        &self,
        context: &Context,
        stream: StreamId,
        [least, wanted]: [usize; 2],
        in_order: bool,
    ) -> Result<Vec<Slot<'_>>> {
        let mut half = lock(&self.ahead);
        let (mut usable, mut queued) = (Vec::new(), 0);
        for (index, (memory, last)) in half.shelved.iter().enumerate() {
            let is_ours = *last == Some(stream);
            if is_ours && in_order {
                usable.insert(0, index);
            } else if is_idle(memory)? {
                usable.push(index);
            } else {
                queued += usize::from(is_ours);
            }
        }
        let count =
            wanted.min(PER_STREAM.saturating_sub(queued)).min(usable.len() + HALF - half.count);
        if count < least {
            return Ok(Vec::new());
        }
        usable.truncate(count);
        usable.sort_unstable();
        let taken = usable.iter().rev().filter_map(|&index| half.shelved.remove(index));
        let mut slots: Vec<_> = taken.map(|(memory, _)| self.slot(memory, Some(stream))).collect();
        let missing = count - slots.len();
        half.count += missing;
        drop(half);
        // Each must be tried, since a failure takes back only its own count.
        let made: Vec<_> = (0..missing).map(|_| self.grow(context, Some(stream))).collect();
        made.into_iter().try_for_each(|slot| slot.map(|slot| slots.push(slot)))?;
        Ok(slots)
    }

    /// The pinned memory that the ring has.
    pub(crate) fn bytes(&self) -> usize {
        [&self.own, &self.ahead].iter().map(|half| lock(half).count * SLOT_BYTES).sum()
    }

    /// Lets go of the slots that no thread has. Queued work holds those that it uses.
    pub(crate) fn trim(&self) {
        for half in [&self.own, &self.ahead] {
            let half = &mut *lock(half);
            half.count -= mem::take(&mut half.shelved).len();
        }
        self.returned.notify_all();
    }
}

impl Slot<'_> {
    /// Waits for the work that is queued on it.
    pub(crate) fn wait(&self) -> Result<()> {
        self.memory.reserve((0..SLOT_BYTES).into(), AccessMode::Write).map(drop)
    }

    /// Gives back a slot that has no work queued.
    pub(crate) fn release_idle(mut self) {
        self.fate = Fate::Idle;
    }

    /// For a slot with queued work that its stream's later work would not follow.
    pub(crate) fn discard(mut self) {
        self.fate = Fate::Discarded;
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let (mut half, entry) =
            (lock(self.ring.half(self.stream)), (self.memory.clone(), self.stream));
        match self.fate {
            Fate::Idle => half.shelved.push_front(entry),
            Fate::Queued => half.shelved.push_back(entry),
            Fate::Discarded => half.count -= 1,
        }
        let may_have_waiters = half.count >= HALF;
        drop(half);
        if may_have_waiters {
            self.ring.returned.notify_all();
        }
    }
}
