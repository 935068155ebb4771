//! Copies through the ring that are queued whole, so that the call need not wait for the stream.
//!
//! The slots are split among a few rounds of chunks. While the device does its legs of one round, the threads do
//! theirs of the others, and the stream's tickets keep a slot from being used twice at once. A second stream is no
//! way to that: while it waited it would hold up the program's streams that share its queue on the device.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use cuda_handles::{Access, AccessMode, Owner, Result, Rounds, Tickets};

use super::task::Task;
use crate::{
    base::sync::lock,
    device::staging::StagingSlot,
    memory::view::{Handover, Loan, Pair},
    op::Hold,
    stream::Stream,
    strided::{
        host::{self, Stores},
        plan::{Chunks, DESTINATION, SLOT_BYTES, SOURCE, Side, Walk},
    },
};

/// How many rounds are under way at once.
const DEPTH: usize = 5;

/// A thread that the system holds up holds up its round, and all behind it. These fill the link, and leave some cores to others.
const MOST_THREADS: usize = 12;

/// The chunks of one submission, which must fit a stream even if each is a round.
const SEGMENT: usize = 240;

/// How long a thread sleeps before it looks for the next round again.
const NAP: Duration = Duration::from_micros(20);

/// After this long without one it leaves, since the stream may have stalled.
const PATIENCE: Duration = Duration::from_millis(1);

/// What keeps the host's side valid, and others away from it.
#[derive(Clone)]
enum Claim {
    Vec(Arc<Loan>),
    Pinned(Access, Owner),
}

/// The host's legs of some rounds, in pieces that threads take in turn.
struct Pieces {
    /// Each with its round, in order.
    all: Vec<(usize, Walk)>,
    next: AtomicUsize,
    stores: Stores,
    /// How many rounds are done, and the pieces of each that are not.
    left: Mutex<(usize, Vec<usize>)>,
}

impl Pieces {
    /// A round has a piece for each thread, so that it ends as soon as it can.
    fn new(legs: &[Walk], per_round: usize, host: Side, stores: Stores) -> Self {
        let (mut all, mut left) = (Vec::new(), Vec::new());
        for (round, legs) in legs.chunks(per_round).enumerate() {
            let before = all.len();
            for chunks in legs.iter().map(|leg| Chunks::new(leg, host, legs.len())) {
                all.extend((0..chunks.len()).map(|index| (round, chunks.direct(index))));
            }
            left.push(all.len() - before);
        }
        Self { all, next: AtomicUsize::new(0), stores, left: Mutex::new((0, left)) }
    }

    /// Takes pieces until there are none, or the stream has released none for a while.
    ///
    /// # Safety
    /// As for [`host::copy`], of each piece whose round is released and not finished.
    unsafe fn work(&self, tickets: &Tickets<'_>) {
        let (mut idle_since, _punctual) = (None, host::wake_on_time());
        loop {
            let index = self.next.load(Relaxed);
            let Some(&(round, ref walk)) = self.all.get(index) else { return };
            if round >= tickets.released() {
                if idle_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                    return;
                }
                thread::sleep(NAP);
            } else if self.next.compare_exchange(index, index + 1, Relaxed, Relaxed).is_ok() {
                // SAFETY: the caller's promise, and no other thread has this piece.
                unsafe { host::copy(walk, self.stores) };
                let (done, left) = &mut *lock(&self.left);
                left[round] -= 1;
                *done += left[*done..].iter().take_while(|&&pieces| pieces == 0).count();
                tickets.finish(*done);
                idle_since = None;
            }
        }
    }

    /// Has the threads do what they can now. Returns how many rounds are done.
    ///
    /// # Safety
    /// As for [`work`](Self::work).
    unsafe fn share(&self, tickets: &Tickets<'_>) -> usize {
        // SAFETY: the caller's promise.
        let work = || unsafe { self.work(tickets) };
        host::share(MOST_THREADS.min(self.all.len() - self.next.load(Relaxed)), &work, work);
        lock(&self.left).0
    }
}

/// Queues some of the task's chunks as one submission.
///
/// # Safety
/// `claim` is for the task's `host` side. All other work on the slots is on `stream`.
unsafe fn submit(
    (task, chunks): (&Task<'_>, Range<usize>),
    host: Side,
    stream: &Stream,
    slots: &[StagingSlot<'_>],
    claim: Claim,
) -> Result<()> {
    let per_round = (slots.len() / DEPTH).max(1);
    let depth = slots.len() / per_round;
    let (mut walks, mut legs) = (Vec::new(), Vec::new());
    for (chunk, slot) in chunks.zip(slots[..depth * per_round].iter().cycle()) {
        let (ours, theirs) = task.legs(chunk, host, slot)?;
        walks.extend(ours.walks.into_iter().map(|(walk, _)| walk));
        legs.push(theirs.0);
    }
    let (count, calls) = (legs.len().div_ceil(per_round), legs.len());
    let rounds = Rounds { count, depth, is_host_first: host == SOURCE, calls };

    let access = |slot: &StagingSlot<'_>| slot.memory.access(0..SLOT_BYTES, AccessMode::Write);
    let mut accesses = slots.iter().map(access).collect::<Result<Vec<_>>>()?;
    let mut owners: Vec<_> = slots.iter().map(|slot| slot.memory.owner()).collect();
    match &claim {
        Claim::Vec(loan) => owners.push(Owner::new(loan.clone())),
        Claim::Pinned(access, owner) => {
            accesses.push(access.clone());
            owners.push(owner.clone());
        }
    }
    let mut operands = Vec::from_iter(owners.iter().map(|owner| (owner.clone(), None)));
    for leg in &mut legs {
        leg.check(stream.context().handle())?;
        accesses.extend(leg.uses.accesses());
        operands.extend(leg.uses.holds.drain(..).map(Hold::into_operand));
    }

    let pieces = Pieces::new(&walks, per_round, host, task.stores);
    let on_host = move |tickets: &Tickets<'_>| {
        let _held = &owners;
        // SAFETY: the caller's promise, and the device keeps off the slots of a released round. A loan that stands
        // has the `Vec`, which nothing else uses. Pinned memory is declared, so it has no guard, and callbacks wait.
        let work = || unsafe { pieces.share(tickets) };
        let done = match &claim {
            Claim::Vec(loan) => loan.using(work),
            Claim::Pinned(access, _) => access.lock_for_copy().ok().map(|_turn| work()),
        };
        // After a failure, the memory may be its owner's again.
        done.unwrap_or_else(|| tickets.released())
    };
    // SAFETY: these are the owners and accesses of both parts, all of the stream's context. If this fails, the caller
    // revokes the loan, and the destination may hold anything.
    unsafe {
        stream.handle().relay(rounds, operands, accesses, on_host, |driver, raw, round| {
            let mut legs = legs[round * per_round..].iter().take(per_round);
            legs.try_for_each(|leg| leg.action.enqueue(driver, raw))
        })
    }
}

/// Queues the copy, unless other streams hold all the slots that can be queued. Returns whether it did.
///
/// # Safety
/// The pair is not empty, and is of the stream's context. Its `host` side is a pinned destination, or a
/// `Vec` that is valid and unused for as long as the loan that this puts in `handover` stands.
pub(super) unsafe fn run(
    pair: &Pair,
    host: Side,
    stream: &Stream,
    handover: &mut Handover,
) -> Result<bool> {
    let (task, context) = (Task::new(pair, Some(host), 1), stream.context());
    let slots =
        context.ring().take_ahead(context.handle(), stream.handle().id(), [1, task.len()], true)?;
    if slots.is_empty() {
        return Ok(false);
    }
    let claim = match pair.ends[host].store.pinned() {
        Some(memory) => {
            let bytes = pair.ends[DESTINATION].layout.footprint()?;
            Claim::Pinned(memory.strided_access(bytes, AccessMode::Write)?, memory.owner())
        }
        None => Claim::Vec(handover.loan.insert(Arc::default()).clone()),
    };
    for first in (0..task.len()).step_by(SEGMENT) {
        let chunks = first..task.len().min(first + SEGMENT);
        // SAFETY: the caller's promise, and any unfinished work on the slots is on this stream.
        unsafe { submit((&task, chunks), host, stream, &slots, claim.clone()) }?;
    }
    Ok(true)
}
