//! Blocks of pinned memory, cut from mappings that are kept for reuse.
//!
//! Each mapping is cut into blocks of one size, or is one block. Once all of them have come back,
//! it can serve any size that fits, and those unused for longest are freed when there are too many.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem, ptr,
    sync::Mutex,
};

use cuda_sys::Driver;

use super::{
    Context,
    mapping::{GRANULE, Mapping},
    usage::Size,
};
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        sync::lock,
        this_thread,
    },
    context::ALIGNMENT,
    ownership::handle::Raw,
};

/// More than any host has, and little enough that rounding up cannot overflow.
const MAX_LEN: usize = 1 << 48;

/// Pinned bytes that one holder has until it [gives them back](Context::give_back_block).
pub(crate) struct Block {
    start: Raw<u8>,
    pub(crate) capacity: usize,
}

impl Block {
    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.start.0
    }

    /// For a holder's drop, which cannot move its fields.
    pub(crate) fn take(&mut self) -> Self {
        mem::replace(self, Self { start: Raw(ptr::null_mut()), capacity: 0 })
    }
}

/// Rounds up so that blocks of similar sizes serve each other: small ones to a power of two, and
/// large ones to one of eight sizes between each power of two and the next.
fn capacity_for(len: usize) -> usize {
    let power = len.next_power_of_two();
    if len <= GRANULE {
        power.max(ALIGNMENT)
    } else {
        len.next_multiple_of((power / 16).max(GRANULE))
    }
}

/// A mapping of which some blocks are out.
struct Slab {
    mapping: Mapping,
    /// The offsets of the others.
    free: Vec<usize>,
}

#[derive(Default)]
struct Shelves {
    /// By address.
    slabs: BTreeMap<usize, Slab>,
    /// The size of the blocks and the address of each slab that has a free one.
    with_room: BTreeSet<(usize, usize)>,
    /// The one that was used longest ago first.
    unused: VecDeque<Mapping>,
    unused_bytes: usize,
}

impl Shelves {
    fn cut(&mut self, mapping: Mapping, capacity: usize) -> Block {
        let (start, free) =
            (mapping.start.0.cast::<u8>(), (capacity..mapping.len).step_by(capacity));
        self.with_room.extend((capacity < mapping.len).then_some((capacity, start.addr())));
        self.slabs.insert(start.addr(), Slab { mapping, free: free.rev().collect() });
        Block { start: Raw(start), capacity }
    }

    fn take(&mut self, capacity: usize) -> Option<Block> {
        let Some(&key) = self.with_room.range((capacity, 0)..(capacity + 1, 0)).next() else {
            let index = self.unused.iter().rposition(|m| m.len == capacity.max(GRANULE))?;
            let mapping = self.unused.remove(index)?;
            self.unused_bytes -= mapping.len;
            return Some(self.cut(mapping, capacity));
        };
        let Slab { mapping, free } = self.slabs.get_mut(&key.1)?;
        let start = Raw(mapping.start.0.cast::<u8>().wrapping_add(free.pop()?));
        if free.is_empty() {
            self.with_room.remove(&key);
        }
        Some(Block { start, capacity })
    }

    /// Returns the block's mapping if that was its last.
    fn put(&mut self, Block { start, capacity }: Block) -> Option<Mapping> {
        let (&address, slab) = self.slabs.range_mut(..=start.0.addr()).next_back()?;
        slab.free.push(start.0.addr() - address);
        if slab.free.len() < slab.mapping.len / capacity {
            self.with_room.insert((capacity, address));
            return None;
        }
        self.with_room.remove(&(capacity, address));
        Some(self.slabs.remove(&address)?.mapping)
    }

    fn shelve(&mut self, mapping: Mapping) {
        self.unused_bytes += mapping.len;
        self.unused.push_back(mapping);
    }

    fn take_excess(&mut self, limit: usize) -> Option<Mapping> {
        // One that is over the limit by itself must not push the others out.
        let index = self.unused.iter().position(|mapping| mapping.len > limit).unwrap_or(0);
        let mapping = (self.unused_bytes > limit).then(|| self.unused.remove(index))??;
        self.unused_bytes -= mapping.len;
        Some(mapping)
    }
}

pub(super) struct PinnedCache {
    /// Where mappings come from: see [`Mapping::new`].
    node: Option<i32>,
    shelves: Mutex<Shelves>,
}

impl PinnedCache {
    pub(super) fn new(node: Option<i32>) -> Self {
        Self { node, shelves: Mutex::default() }
    }

    pub(super) fn free_bytes(&self) -> usize {
        let Shelves { slabs, with_room, unused_bytes, .. } = &*lock(&self.shelves);
        let in_slab = |(capacity, address): &(usize, usize)| capacity * slabs[address].free.len();
        unused_bytes + with_room.iter().map(in_slab).sum::<usize>()
    }

    /// Frees unused mappings until `limit` bytes are left. One whose release would stall is put
    /// off.
    pub(super) fn shrink(&self, context: &Context, limit: usize) -> Result<()> {
        let take = || lock(&self.shelves).take_excess(limit);
        while let Some(mapping) = take() {
            if mapping.stalls {
                let size = Size { device: 0, host: mapping.len };
                context.put_off(mapping, size, Size::default());
                continue;
            }
            // SAFETY: none of its blocks is out, and it is shelved again only if this fails.
            if let Err(error) = context.enter_relaxed(|driver| unsafe { mapping.free(driver) }) {
                lock(&self.shelves).shelve(mapping);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Frees every mapping. The context must be current.
    ///
    /// # Safety
    /// No block is used again.
    pub(super) unsafe fn destroy(&self, driver: &Driver) -> Result<()> {
        let Shelves { slabs, unused, .. } = mem::take(&mut *lock(&self.shelves));
        let all = slabs.into_values().map(|slab| slab.mapping).chain(unused);
        // SAFETY: the caller's promise.
        all.map(|mapping| unsafe { mapping.free(driver) }).fold(Ok(()), Result::and)
    }
}

impl Context {
    /// At least `len` bytes of whatever was there before.
    pub(crate) fn take_block(&self, len: usize) -> Result<Block> {
        this_thread::may_call_driver()?;
        if len > MAX_LEN {
            return Err(Error::new(ErrorKind::OutOfMemory, format!("the limit is {MAX_LEN}")));
        }
        let (PinnedCache { node, shelves }, capacity) = (&self.0.pinned, capacity_for(len));
        self.keep_pace();
        if node.is_none() {
            // A cached block adds nothing to the leftovers.
            if let Some(block) = lock(shelves).take(capacity) {
                return Ok(block);
            }
            self.await_room_for_leftovers()?;
        }
        self.reclaiming(|| {
            if let Some(block) = lock(shelves).take(capacity) {
                return Ok(block);
            }
            let len = capacity.max(GRANULE);
            let mapping = self.enter_relaxed(|d| Mapping::new(d, self.0.device, *node, len))?;
            Ok(lock(shelves).cut(mapping, capacity))
        })
    }

    /// Nothing uses the block any more. It is kept for reuse, as far as the budget goes.
    pub(crate) fn give_back_block(&self, block: Block) -> Result<()> {
        let mut shelves = lock(&self.0.pinned.shelves);
        let Some(mapping) = shelves.put(block) else { return Ok(()) };
        shelves.shelve(mapping);
        drop(shelves);
        self.0.pinned.shrink(self, self.usage().cache_limit())
    }

    /// As [`give_back_block`](Self::give_back_block), but a mapping that this leaves unused is
    /// freed.
    pub(crate) fn free_block(&self, block: Block) -> Result<()> {
        let mapping = lock(&self.0.pinned.shelves).put(block);
        // SAFETY: none of its blocks is out.
        mapping
            .map_or(Ok(()), |mapping| self.enter_relaxed(|driver| unsafe { mapping.free(driver) }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_fits_and_a_large_one_wastes_at_most_an_eighth() {
        for len in (0..48).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]) {
            let capacity = capacity_for(len);
            assert!(capacity >= len.max(1) && capacity <= len + (len / 8).max(GRANULE), "{len}");
            assert!(capacity.is_multiple_of(GRANULE) || GRANULE.is_multiple_of(capacity), "{len}");
        }
        assert_eq!(capacity_for(MAX_LEN), MAX_LEN);
    }

    #[test]
    fn blocks_that_are_out_never_overlap_and_every_mapping_comes_back() {
        let (mut rng, mut shelves) = (fastrand::Rng::with_seed(1), Shelves::default());
        let (mut out, mut mapped) = (Vec::<Block>::new(), 0);
        for _ in 0..5000 {
            if rng.bool() && !out.is_empty() {
                let unused = shelves.put(out.swap_remove(rng.usize(..out.len())));
                unused.into_iter().for_each(|mapping| shelves.shelve(mapping));
                continue;
            }
            let capacity = capacity_for(1 << rng.usize(17..23));
            let block = shelves.take(capacity).unwrap_or_else(|| {
                let (start, len) =
                    (ptr::without_provenance_mut(GRANULE + mapped), capacity.max(GRANULE));
                mapped += len;
                shelves.cut(Mapping { start: Raw(start), len, stalls: false }, capacity)
            });
            let end = |block: &Block| block.start().addr() + block.capacity;
            assert!(
                out.iter()
                    .all(|b| end(b) <= block.start().addr() || end(&block) <= b.start().addr())
            );
            out.push(block);
        }
        let rest: usize = out.into_iter().filter_map(|block| Some(shelves.put(block)?.len)).sum();
        assert_eq!(shelves.unused_bytes + rest, mapped);
    }
}
