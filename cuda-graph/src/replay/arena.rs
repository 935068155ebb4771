//! The memory of a replay's scratch buffers.
//!
//! Most lie in one arena, whose contents mean nothing between launches. So replays can share one,
//! if their launches take turns. A buffer that a resume can need has an allocation of its own.

use std::sync::{Arc, Mutex};

use cuda_handles::{Launches, Result};

use crate::{
    base::sync::lock,
    device::context::Context,
    flow::ScratchView,
    memory::buffer::DeviceBuffer,
    passes::{Lifetime, Placement},
    program::ScratchId,
    stream::Stream,
};

pub(super) struct Arena {
    pub(super) memory: DeviceBuffer<u8>,
    /// If it is for several replays, the work of the one that was launched last.
    latest: Option<Mutex<Launches>>,
}

impl Arena {
    pub(super) fn new(context: &Context, bytes: usize, is_shared: bool) -> Result<Arc<Self>> {
        let memory = DeviceBuffer::zeroed(context, bytes)?;
        Ok(Arc::new(Self { memory, latest: is_shared.then(Mutex::default) }))
    }
}

#[derive(Clone, Default)]
pub(super) struct ScratchMemory {
    /// By scratch buffer, in bytes.
    pub(super) sizes: Arc<[usize]>,
    rooms: Arc<[DeviceBuffer<u8>]>,
    pub(super) placement: Arc<Placement>,
    pub(super) arena: Option<Arc<Arena>>,
}

impl ScratchMemory {
    #[inline]
    pub(super) fn view(&self) -> ScratchView<'_> {
        ScratchView::Placed(&self.rooms, &self.sizes)
    }

    /// Whether it has an arena that no other replay can have.
    pub(super) fn is_private(&self) -> bool {
        self.placement.bytes > 0 && self.arena.as_ref().is_some_and(|arena| arena.latest.is_none())
    }

    /// The allocation that a buffer has to itself, if any.
    fn own(&self, ScratchId(id): ScratchId) -> Option<&DeviceBuffer<u8>> {
        self.rooms.get(id).filter(|room| !room.is_empty() && self.placement.ranges[id].is_none())
    }

    /// The bytes that a buffer has now, if it has an allocation to itself.
    pub(super) fn kept(&self, id: ScratchId) -> Option<DeviceBuffer<u8>> {
        self.own(id)?.slice(..self.sizes[id.0]).ok()
    }

    /// What to place, for buffers with these lifetimes. One that has outgrown its room gets some to
    /// spare.
    pub(super) fn needs(&self, lifetimes: Vec<Lifetime>) -> Vec<(u64, Lifetime)> {
        let need = |(id, lifetime): (usize, Lifetime)| {
            let (bytes, room) = (self.sizes[id], self.rooms.get(id).map_or(0, DeviceBuffer::len));
            let crosses_label = lifetime.crosses_label || self.own(ScratchId(id)).is_some();
            let bytes = if bytes <= room { room } else { bytes.max(room.saturating_add(room / 2)) };
            (bytes.max(1) as u64, Lifetime { crosses_label, ..lifetime })
        };
        lifetimes.into_iter().enumerate().map(need).collect()
    }

    /// Gives the buffers new places. It keeps the allocations that are large enough.
    pub(super) fn placed(
        &self,
        context: &Context,
        needs: &[(u64, Lifetime)],
        placement: Placement,
    ) -> Result<Self> {
        let bytes = usize::try_from(placement.bytes).unwrap_or(usize::MAX);
        let fitting = self.arena.clone().filter(|arena| arena.memory.len() >= bytes);
        let arena = fitting.map_or_else(|| Arena::new(context, bytes, false), Ok)?;
        let own = |(id, &(bytes, lifetime)): (usize, &(u64, Lifetime))| match self
            .own(ScratchId(id))
            .filter(|room| room.len() as u64 >= bytes)
        {
            Some(room) => Ok(room.clone()),
            None if lifetime.crosses_label => DeviceBuffer::zeroed(context, bytes as usize),
            None => arena.memory.slice(..0),
        };
        let rooms = needs.iter().enumerate().map(own).collect::<Result<_>>()?;
        Self { rooms, placement: Arc::new(placement), ..self.clone() }.moved_to(arena)
    }

    /// `arena` is large enough.
    pub(super) fn moved_to(&self, arena: Arc<Arena>) -> Result<Self> {
        let rooms =
            self.rooms.iter().zip(&self.placement.ranges).map(|(room, range)| match range {
                Some(range) => arena.memory.slice(range.start as usize..range.end as usize),
                None if room.is_empty() => arena.memory.slice(..0),
                None => Ok(room.clone()),
            });
        Ok(Self { rooms: rooms.collect::<Result<_>>()?, arena: Some(arena), ..self.clone() })
    }

    /// Has the work that `launch` gives `stream` follow that of the other replays in the arena.
    #[inline]
    pub(super) fn in_turn(
        &self,
        stream: &Stream,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(Arena { memory, latest: Some(latest) }) = self.arena.as_deref() else {
            return launch();
        };
        let stream = stream.handle();
        memory.context().handle().expect_same(stream.context().id(), "the stream")?;
        // A forked child must not touch the lock.
        let mut latest = stream.context().enter(|_| Ok(lock(latest)))?;
        if !latest.precede(stream) {
            stream.follow(&latest)?;
        }
        // Even a failure can leave work queued.
        let launched = launch();
        *latest = stream.launches();
        launched
    }
}
