//! Simulated allocations. Recorded work holds the ones that it names, so a use after free is
//! reported and does no harm.

use std::{
    alloc::{self, Layout},
    collections::BTreeMap,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

const ALIGNMENT: usize = 256;
/// New memory is not zero.
const JUNK: u8 = 0xCD;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Device,
    Pinned,
}

/// An object that work may name after it has been destroyed.
#[derive(Debug, Default)]
pub(crate) struct Liveness(AtomicBool);

impl Liveness {
    pub(crate) fn end(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

#[derive(Debug)]
pub(crate) struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
    pub(crate) place: Place,
    pub(crate) device: usize,
    pub(crate) life: Liveness,
}

// SAFETY: it owns its bytes, and gives them out only as a raw pointer.
unsafe impl Send for Allocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub(crate) fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    pub(crate) fn len(&self) -> usize {
        self.layout.size()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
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
    pub(crate) fn start(&self) -> *mut u8 {
        self.allocation.start.as_ptr().wrapping_add(self.offset)
    }
}

pub(crate) enum Miss {
    Freed,
    Outside,
}

#[derive(Default)]
pub(crate) struct Heap {
    live: BTreeMap<u64, Arc<Allocation>>,
    /// The start and end of what was freed and has not been allocated again.
    freed: BTreeMap<u64, u64>,
    device_bytes: BTreeMap<usize, usize>,
}

impl Heap {
    pub(crate) fn allocate(&mut self, place: Place, device: usize, len: usize) -> Option<u64> {
        let layout = Layout::from_size_align(len, ALIGNMENT).ok().filter(|_| len > 0)?;
        // SAFETY: the size is not zero, and the junk covers exactly the new bytes.
        let start =
            unsafe { NonNull::new(alloc::alloc(layout)).inspect(|p| p.write_bytes(JUNK, len)) }?;
        let allocation = Allocation { start, layout, place, device, life: Liveness::default() };
        let address = allocation.address();
        while let Some((&stale, &end)) = self.freed.range(..address + len as u64).next_back()
            && end > address
        {
            self.freed.remove(&stale);
        }
        if place == Place::Device {
            *self.device_bytes.entry(device).or_default() += len;
        }
        self.live.insert(address, Arc::new(allocation));
        Some(address)
    }

    /// The allocation that starts at `address`.
    pub(crate) fn at(&self, address: u64, place: Place) -> Option<Arc<Allocation>> {
        self.live.get(&address).filter(|allocation| allocation.place == place).cloned()
    }

    /// Returns whether it was live.
    pub(crate) fn free(&mut self, allocation: &Allocation) -> bool {
        let address = allocation.address();
        if self.live.remove(&address).is_none() {
            return false;
        }
        allocation.life.end();
        self.freed.insert(address, address + allocation.len() as u64);
        if allocation.place == Place::Device {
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
        let freed = self.freed.range(..=address).next_back().is_some_and(|(_, &end)| address < end);
        Err(if freed { Miss::Freed } else { Miss::Outside })
    }

    pub(crate) fn device_bytes(&self, device: usize) -> usize {
        self.device_bytes.get(&device).copied().unwrap_or(0)
    }

    /// The kind and the device of each live allocation.
    pub(crate) fn census(&self) -> impl Iterator<Item = (&'static str, usize)> {
        self.live.values().map(|allocation| match allocation.place {
            Place::Device => ("device memory", allocation.device),
            Place::Pinned => ("pinned memory", allocation.device),
        })
    }
}
