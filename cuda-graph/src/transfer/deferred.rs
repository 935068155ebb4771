//! Copies through the ring that are queued whole, so that the call need not wait for the stream.
//!
//! The threads' part is a relayed callback for each round of chunks, and the stream's order alone keeps a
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
    device::staging::StagingSlot,
    memory::view::{Handover, Loan, Pair},
    stream::Stream,
    strided::{
        host::{self, Stores},
        plan::{DESTINATION, SLOT_BYTES, SOURCE, Side, Walk},
    },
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
/// The walks are between the slots and what `claim` is for. All other work on those slots is on `stream`.
unsafe fn relay(
    stream: &Stream,
    walks: Vec<Walk>,
    stores: Stores,
    slots: &[StagingSlot<'_>],
    claim: Claim,
) -> Result<()> {
    let access = |slot: &StagingSlot<'_>| slot.memory.access(0..SLOT_BYTES, AccessMode::Write);
    let mut declared = slots.iter().map(access).collect::<Result<Vec<_>>>()?;
    let mut owners: Vec<_> = slots.iter().map(|slot| slot.memory.owner()).collect();
    if let Claim::Pinned(access, owner) = &claim {
        declared.push(access.clone());
        owners.push(owner.clone());
    }
    let callback = Callback::new(declared, move |scope| {
        let _held = &owners;
        // SAFETY: the caller's promise. A loan that stands has the `Vec`, which nothing else uses.
        // Pinned memory is declared, so it has no guard, and other callbacks wait their turn.
        let work = || unsafe { copy_all(&walks, stores) };
        match &claim {
            Claim::Vec(loan) => loan.using(work),
            Claim::Pinned(access, _) => scope.in_turn(access, work)?,
        }
        Ok(())
    });
    // SAFETY: the callback holds all that it uses. If this fails, the caller revokes the loan.
    unsafe { stream.handle().relay(&callback) }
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
    let slots = context.ring().take_ahead(
        context.handle(),
        stream.handle().id(),
        [1, task.chunks.len()],
        true,
    )?;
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
        let (walks, operations): (Vec<_>, Vec<_>) = legs.collect::<Result<_>>()?;
        // SAFETY: the caller's promise, and any unfinished work on the slots is on this stream.
        let on_host = || unsafe { relay(stream, walks, task.stores(), &slots, claim.clone()) };
        let on_device = || operations.into_iter().try_for_each(|leg| stream.submit_now(leg));
        match host {
            SOURCE => on_host().and_then(|()| on_device()),
            _ => on_device().and_then(|()| on_host()),
        }?;
    }
    Ok(true)
}
