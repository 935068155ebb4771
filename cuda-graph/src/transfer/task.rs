//! A copy in chunks, and the legs of each.
#![allow(unsafe_code)]

use cuda_handles::{AccessMode, Reservation, Result};

use crate::{
    base::error::invalid,
    device::staging::StagingSlot,
    memory::{buffer::Storage, view::Pair},
    op::{self, CopyUse, Operation},
    strided::{
        host::{self, Stores},
        plan::{Chunks, DESTINATION, SOURCE, Side, Walk},
    },
};

/// A pair that is not empty, in chunks.
pub(super) struct Task<'a> {
    pair: &'a Pair,
    /// The side that the threads serve, if the device has the other.
    pub(super) host: Option<Side>,
    pub(super) chunks: Chunks,
}

impl<'a> Task<'a> {
    /// It runs as one of `peers`.
    pub(super) fn new(pair: &'a Pair, host: Option<Side>, peers: usize) -> Self {
        let order = if pair.ends[SOURCE].store.file().is_some() { SOURCE } else { DESTINATION };
        Self { pair, host, chunks: Chunks::new(&pair.walk, host.unwrap_or(order), peers) }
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
        slot: &StagingSlot<'_>,
    ) -> Result<(Walk, Operation)> {
        let [ours, theirs] = self.chunks.staged(chunk, slot.memory.start());
        let device = self.pair.ends[1 - host].store.mapped();
        let device = device.ok_or_else(|| invalid("no operand is a buffer"))?;
        let (slot, mut memory) = (slot.memory.to_any(), [&device.memory; 2]);
        memory[host] = &slot;
        Ok((ours, op::lower(&device.context, &theirs, memory, CopyUse::Stream)?))
    }

    /// # Safety
    /// As for [`host::copy`], of a chunk or its host's leg.
    pub(super) unsafe fn on_host(&self, walk: &Walk) -> Result<()> {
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
