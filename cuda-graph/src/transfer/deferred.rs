//! Copies through the ring that are queued whole, so that the call need not wait for the stream.
//!
//! The threads' part is a host function for each round of chunks. Rounds take turns between the stream
//! and a second one that it forks and joins, so that one round's host leg runs beside the next one's
//! device leg. Each lane has its own slots, which its order alone keeps from being used twice at once.
#![allow(unsafe_code)]

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use cuda_handles::{self as handles, Access, AccessMode, Callback, Owner, Result};

use super::pipeline::Task;
use crate::{
    host::{self, Stores},
    op::Operation,
    plan::{DESTINATION, SLOT_BYTES, SOURCE, Side, Walk},
    staging::Slot,
    stream::Stream,
    view::{Handover, Loan, Pair},
};

/// What keeps the host's side valid, and others away from it.
#[derive(Clone)]
enum Claim {
    Vec(Arc<Loan>),
    Pinned(Access, Owner),
}

/// # Safety
/// As for [`host::copy`], of each.
unsafe fn copy_all(walks: &[Walk], stores: Stores) {
    let next = AtomicUsize::new(0);
    let work = || {
        while let Some(walk) = walks.get(next.fetch_add(1, Relaxed)) {
            // SAFETY: the caller's promise.
            unsafe { host::copy(walk, stores) };
        }
    };
    host::share(walks.len(), &work, work);
}

/// # Safety
/// The walks are between the slots and what `claim` is for. The operation is queued behind all other
/// work on those slots, and never captured.
unsafe fn host_call(
    walks: Vec<Walk>,
    stores: Stores,
    slots: &[Slot<'_>],
    claim: Claim,
) -> Result<Operation> {
    let access = |slot: &Slot<'_>| slot.memory.access(0..SLOT_BYTES, AccessMode::Write);
    let mut declared = slots.iter().map(access).collect::<Result<Vec<_>>>()?;
    let mut owners: Vec<_> = slots.iter().map(|slot| slot.memory.owner()).collect();
    if let Claim::Pinned(access, owner) = &claim {
        declared.push(access.clone());
        owners.push(owner.clone());
    }
    let callback = Callback::new(declared, move |scope| {
        // SAFETY: the caller's promise. A loan that stands has the `Vec`, which nothing else uses.
        // Pinned memory is declared, so it has no guard, and other callbacks wait their turn.
        let work = || unsafe { copy_all(&walks, stores) };
        match &claim {
            Claim::Vec(loan) => loan.using(work),
            Claim::Pinned(access, _) => scope.in_turn(access, work)?,
        }
        Ok(())
    });
    Ok(owners.into_iter().fold(Operation::of_callback(callback), Operation::keep))
}

/// Makes later work on `follower` wait for the work that `leader` has now.
fn follow(follower: &Stream, leader: &Stream) -> Result<()> {
    let event = handles::Event::new(leader.context().handle())?;
    leader.handle().record(&event).and_then(|()| follower.handle().wait_for(&event))
}

/// # Safety
/// As for [`run`]. Work on the slots that is not done is on `stream`.
unsafe fn queue(
    task: &Task<'_>,
    host: Side,
    stream: &Stream,
    slots: &[Slot<'_>],
    claim: &Claim,
) -> Result<()> {
    let count = task.chunks.len();
    let forks = count > slots.len() && slots.len() > 1;
    let fork = forks.then(|| Stream::non_blocking(stream.context())).transpose()?;
    fork.iter().try_for_each(|fork| follow(fork, stream))?;
    let round = if forks { slots.len() / 2 } else { slots.len() };
    let lanes = [stream].into_iter().chain(&fork).zip(slots.chunks(round)).cycle();

    let queued = (0..count).step_by(round).zip(lanes).try_for_each(|(first, (lane, slots))| {
        let legs = (first..count).zip(slots).map(|(chunk, slot)| task.legs(chunk, host, slot));
        let (walks, mut operations): (Vec<_>, Vec<_>) = legs.collect::<Result<_>>()?;
        // SAFETY: the caller's promise, and only this lane has these slots.
        let call = unsafe { host_call(walks, task.stores(), slots, claim.clone()) }?;
        operations.insert(if host == SOURCE { 0 } else { operations.len() }, call);
        operations.into_iter().try_for_each(|operation| lane.submit_now(operation))
    });
    queued.and(fork.iter().try_for_each(|fork| follow(stream, fork)))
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
    let (task, context) = (Task::new(pair, Some(host)), stream.context());
    let slots =
        context.ring().take_ahead(context.handle(), stream.id(), [1, task.chunks.len()], true)?;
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
    // SAFETY: the caller's promise, and that of `take_ahead`.
    let queued = unsafe { queue(&task, host, stream, &slots, &claim) };
    if queued.is_err() {
        slots.into_iter().for_each(Slot::discard);
    }
    queued.map(|()| true)
}
