//! Simulated allocations. Recorded work holds the ones that it names, so a use after free is
//! reported and does no harm.

use std::{
    alloc::{self, Layout},
    collections::{BTreeMap, VecDeque},
    ops::Range,
    ptr::{self, NonNull},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering},
    },
};

use crate::races::History;

const ALIGNMENT: usize = 256;
/// New memory is not zero.
pub(crate) const JUNK: u8 = 0xCD;
/// What lies before and after each allocation. It keeps them apart, and shows where a compiled kernel has written.
const GUARD: [u8; 64] = [0xA7; 64];
const QUARANTINE_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Pool,
    Device,
    /// Of an allocation node. Its address lasts, and its memory only while a launch has mapped it.
    Graph,
    Managed,
    Array,
    Pinned,
    /// Pinned, from `cuMemCreate`. To an executable that is another kind of memory.
    Mapped,
    /// Any other address, which the caller vouches for.
    Pageable,
}

impl Place {
    pub(crate) fn is_on_host(self) -> bool {
        matches!(self, Self::Pinned | Self::Mapped | Self::Pageable)
    }
}

/// An object that work may name after it has been destroyed.
#[derive(Debug, Default)]
pub(crate) struct Liveness(AtomicBool);

impl Liveness {
    pub(crate) fn end(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    pub(crate) fn set(&self, is_alive: bool) -> bool {
        !self.0.swap(!is_alive, Ordering::SeqCst)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

#[derive(Debug)]
pub(crate) struct Allocation {
    start: NonNull<u8>,
    len: usize,
    /// The host's block that has it and its guards, unless the bytes are the caller's.
    block: Option<(NonNull<u8>, Layout)>,
    /// No other has it, even at the same address.
    pub(crate) id: u64,
    pub(crate) place: Place,
    pub(crate) device: usize,
    pub(crate) life: Liveness,
    pub(crate) has_free_node: AtomicBool,
    /// Whether it was registered so.
    pub(crate) is_read_only: bool,
}

// SAFETY: it owns its bytes, and gives them out only as a raw pointer.
unsafe impl Send for Allocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Of the caller's bytes.
    fn new(start: NonNull<u8>, len: usize, place: Place, device: usize) -> Self {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let (life, has_free_node) = Default::default();
        Self {
            id: LAST_ID.fetch_add(1, Ordering::Relaxed) + 1,
            start,
            len,
            block: None,
            place,
            device,
            life,
            has_free_node,
            is_read_only: false,
        }
    }

    /// Whether it is the caller's bytes, which `cuMemHostRegister` has pinned.
    pub(crate) fn is_registered(&self) -> bool {
        self.place == Place::Pinned && self.block.is_none()
    }

    /// Of new bytes, between guards.
    fn guarded(len: usize, place: Place, device: usize) -> Option<Self> {
        let layout = Layout::array::<u8>(len.checked_add(ALIGNMENT + 2 * GUARD.len())?).ok()?;
        // SAFETY: the size is not zero, and has room for the first guard, the alignment, the bytes and the second.
        unsafe {
            let block = NonNull::new(alloc::alloc(layout))?;
            let skipped =
                (block.addr().get() + GUARD.len()).next_multiple_of(ALIGNMENT) - block.addr().get();
            let mut this = Self::new(block.add(skipped), len, place, device);
            this.block = Some((block, layout));
            this.start.write_bytes(JUNK, len);
            this.guard_offsets()
                .into_iter()
                .for_each(|at| this.start.offset(at).cast().write(GUARD));
            Some(this)
        }
    }

    fn guard_offsets(&self) -> [isize; 2] {
        [self.len.cast_signed(), -GUARD.len().cast_signed()]
    }

    /// The offset from its start of a byte of its guards that has been overwritten.
    pub(crate) fn damaged_guard(&self) -> Option<isize> {
        self.block?;
        self.guard_offsets().into_iter().find_map(|at| {
            // SAFETY: its block has a guard there.
            let guard = unsafe { self.start.offset(at).cast::<[u8; GUARD.len()]>().read() };
            (at..).zip(guard).find(|&(_, byte)| byte != GUARD[0]).map(|(offset, _)| offset)
        })
    }

    /// Maps or unmaps a graph's allocation, and returns whether it was mapped.
    pub(crate) fn map(&self, is_mapped: bool) -> bool {
        // SAFETY: these are its bytes, and no work uses them while it is mapped or unmapped.
        unsafe { self.start.write_bytes(JUNK, self.len()) };
        self.life.set(is_mapped)
    }

    pub(crate) fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address()..self.address() + self.len() as u64
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some((block, layout)) = self.block {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(block.as_ptr(), layout) };
        }
    }
}

/// Bytes within an allocation.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub(crate) allocation: Arc<Allocation>,
    offset: usize,
    pub(crate) len: usize,
}

impl Span {
    pub(crate) fn pageable(address: u64, len: usize) -> Option<Self> {
        let start = NonNull::new(ptr::with_exposed_provenance_mut(address as usize))?;
        let allocation =
            Allocation::new(start, Layout::array::<u8>(len).ok()?.size(), Place::Pageable, 0);
        Some(Self { allocation: Arc::new(allocation), offset: 0, len })
    }

    /// Panics unless it has four bytes, and is aligned for them.
    pub(crate) fn as_word(&self) -> &AtomicU32 {
        assert!(self.len == 4 && self.start().cast::<AtomicU32>().is_aligned());
        // SAFETY: it is such a word, the span holds its allocation, and whoever gave the driver its address
        // uses it atomically.
        unsafe { AtomicU32::from_ptr(self.start().cast()) }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.allocation.start.as_ptr().wrapping_add(self.offset)
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        let start = self.start().addr() as u64;
        start..start + self.len as u64
    }
}

pub(crate) enum Miss {
    Freed,
    Outside,
}

#[derive(Default)]
pub(crate) struct Heap {
    live: BTreeMap<u64, Arc<Allocation>>,
    /// What was freed lately. It stays allocated, so that its addresses are not taken for the host's.
    freed: BTreeMap<u64, Arc<Allocation>>,
    /// Its starts, the oldest first, and its size in all.
    quarantine: (VecDeque<u64>, usize),
    device_bytes: BTreeMap<usize, usize>,
    /// The allocations of graphs that are gone are swept out when `live` has this many entries.
    sweep_at: usize,
    pub(crate) history: History,
}

impl Heap {
    pub(crate) fn allocate(&mut self, place: Place, device: usize, len: usize) -> Option<u64> {
        let allocation = Allocation::guarded(Some(len).filter(|&len| len > 0)?, place, device)?;
        if place == Place::Graph {
            allocation.life.end();
            if self.live.len() >= self.sweep_at {
                self.live.retain(|_, old| {
                    old.place != Place::Graph || !old.life.has_ended() || Arc::strong_count(old) > 1
                });
                self.sweep_at = self.live.len() + self.live.len() / 8;
            }
        }
        let address = allocation.address();
        if matches!(place, Place::Pool | Place::Device) {
            *self.device_bytes.entry(device).or_default() += len;
        }
        self.history.forget(allocation.addresses());
        self.live.insert(address, Arc::new(allocation));
        Some(address)
    }

    /// Makes the caller's bytes pinned memory.
    pub(crate) fn register(
        &mut self,
        start: *mut u8,
        device: usize,
        len: usize,
        is_read_only: bool,
    ) -> Option<()> {
        let layout = Layout::array::<u8>(len).ok().filter(|_| len > 0)?;
        let mut allocation =
            Allocation::new(NonNull::new(start)?, layout.size(), Place::Pinned, device);
        allocation.is_read_only = is_read_only;
        self.live.insert(allocation.address(), Arc::new(allocation));
        Some(())
    }

    /// The allocations that have a byte of `range`.
    pub(crate) fn within(&self, range: Range<u64>) -> impl Iterator<Item = &Arc<Allocation>> {
        let before_end = self.live.range(..range.end).rev().map(|(_, allocation)| allocation);
        before_end.take_while(move |allocation| allocation.addresses().end > range.start)
    }

    /// The allocation that starts at `address`.
    pub(crate) fn at(&self, address: u64, place: Place) -> Option<Arc<Allocation>> {
        self.live.get(&address).filter(|allocation| allocation.place == place).cloned()
    }

    /// Returns whether it was live.
    pub(crate) fn free(&mut self, allocation: &Allocation) -> bool {
        let address = allocation.address();
        let Some(freed) = self.live.remove(&address) else { return false };
        allocation.life.end();
        self.history.forget(allocation.addresses());
        if allocation.block.is_none() {
            return true;
        }
        self.freed.insert(address, freed);
        let (starts, bytes) = &mut self.quarantine;
        starts.push_back(address);
        *bytes += allocation.len().max(ALIGNMENT);
        while *bytes > QUARANTINE_BYTES
            && let Some(oldest) = starts.pop_front().and_then(|start| self.freed.remove(&start))
        {
            *bytes -= oldest.len().max(ALIGNMENT);
        }
        if matches!(allocation.place, Place::Pool | Place::Device) {
            *self.device_bytes.entry(allocation.device).or_default() -= allocation.len();
        }
        true
    }

    pub(crate) fn find(&self, address: u64, len: usize) -> Result<Span, Miss> {
        if let Some((start, allocation)) = self.live.range(..=address).next_back()
            && let offset = (address - start) as usize
            && offset.checked_add(len).is_some_and(|end| end <= allocation.len())
        {
            return Ok(Span { allocation: allocation.clone(), offset, len });
        }
        let before = self.freed.range(..=address).next_back();
        let freed =
            before.is_some_and(|(start, allocation)| address - start < allocation.len() as u64);
        Err(if freed { Miss::Freed } else { Miss::Outside })
    }

    pub(crate) fn device_bytes(&self, device: usize) -> usize {
        self.device_bytes.get(&device).copied().unwrap_or(0)
    }

    /// The kind and the device of each live allocation.
    pub(crate) fn census(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let allocations = self.live.values().filter(|allocation| !allocation.life.has_ended());
        allocations.map(|allocation| match allocation.place {
            Place::Graph => ("graph memory", allocation.device),
            Place::Pinned | Place::Mapped => ("pinned memory", allocation.device),
            _ => ("device memory", allocation.device),
        })
    }

    pub(crate) fn mapped_graph_bytes(&self) -> usize {
        let of_graphs = self.live.values().filter(|allocation| allocation.place == Place::Graph);
        of_graphs.filter(|allocation| !allocation.life.has_ended()).map(|a| a.len()).sum()
    }
}
