//! Copies through the ring that are queued whole, so that the call need not wait for the stream.
//!
//! The threads' part is a host function for each round of chunks, and the stream's order alone keeps a
//! slot from being used twice at once. So the two legs take turns. A second stream would let them overlap,
//! but while it waited it would hold up the program's streams that share its queue on the device.
#![allow(unsafe_code)]

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use cuda_handles::{Access, AccessMode, Callback, Owner, Result};

use super::task::Task;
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
    for first in (0..task.chunks.len()).step_by(slots.len()) {
        let legs = (first..task.chunks.len())
            .zip(&slots)
            .map(|(chunk, slot)| task.legs(chunk, host, slot));
        let (walks, mut operations): (Vec<_>, Vec<_>) = legs.collect::<Result<_>>()?;
        // SAFETY: the caller's promise, and any unfinished work on the slots is on this stream.
        let call = unsafe { host_call(walks, task.stores(), &slots, claim.clone()) }?;
        operations.insert(if host == SOURCE { 0 } else { operations.len() }, call);
        operations.into_iter().try_for_each(|operation| stream.submit_now(operation))?;
    }
    Ok(true)
}
