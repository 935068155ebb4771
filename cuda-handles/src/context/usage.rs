//! What a context's memory is used for, and its budget for what has been dropped.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Context;

const DEFAULT_BUDGET: usize = 512 << 20;

/// How many bytes a context's objects hold.
///
/// Memory counts until it is released. That can be long after its last handle is dropped, because
/// queued work may still hold it, or it may be a [leftover](crate::flush#leftovers). Memory that is
/// [cached](Context::memory_cached) for reuse has been released, and is counted apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Allocations on the device.
    pub device: usize,
    /// Pinned allocations on the host.
    pub pinned: usize,
    /// What the driver holds on the device for executables and modules that have been dropped and
    /// are not yet destroyed. It does not say, so this is an estimate.
    pub dropped_device: usize,
    /// The same on the host, graphs included.
    pub dropped_host: usize,
}

/// Bytes on each side.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    pub(crate) device: usize,
    pub(crate) host: usize,
}

impl Size {
    pub(crate) fn plus(self, other: Self) -> Self {
        let (device, host) =
            (self.device.saturating_add(other.device), self.host.saturating_add(other.host));
        Self { device, host }
    }

    /// By how much each side is larger, if it is.
    pub(super) fn minus(self, other: Self) -> Self {
        let (device, host) =
            (self.device.saturating_sub(other.device), self.host.saturating_sub(other.host));
        Self { device, host }
    }

    /// That of the fuller side.
    pub(crate) fn most(self) -> usize {
        self.device.max(self.host)
    }
}

/// Drops change these, so they take no lock.
pub(crate) struct Usage {
    pub(crate) device: AtomicUsize,
    pub(crate) pinned: AtomicUsize,
    dropped_device: AtomicUsize,
    dropped_host: AtomicUsize,
    /// All that is dropped and waits for the cleanup thread.
    pub(super) backlog: AtomicUsize,
    /// What the driver holds on the device for the executables among that.
    pub(super) executable_backlog: AtomicUsize,
    /// The least memory that was seen in use since cleanup last caught up.
    pub(super) low_water: AtomicUsize,
    pub(super) budget: AtomicUsize,
}

impl Default for Usage {
    fn default() -> Self {
        let (device, pinned, dropped_device, dropped_host, backlog, executable_backlog, low_water) =
            Default::default();
        Self {
            device,
            pinned,
            dropped_device,
            dropped_host,
            backlog,
            executable_backlog,
            low_water,
            budget: DEFAULT_BUDGET.into(),
        }
    }
}

impl Usage {
    /// The bytes of all buffers.
    pub(super) fn buffers(&self) -> usize {
        self.device.load(Relaxed) + self.pinned.load(Relaxed)
    }

    pub(super) fn read(&self) -> MemoryUse {
        MemoryUse {
            device: self.device.load(Relaxed),
            pinned: self.pinned.load(Relaxed),
            dropped_device: self.dropped_device.load(Relaxed),
            dropped_host: self.dropped_host.load(Relaxed),
        }
    }

    /// The part of the budget, on each side, for memory that is kept for reuse.
    pub(crate) fn cache_limit(&self) -> usize {
        self.budget.load(Relaxed) / 2
    }

    /// The part for objects whose release would stall other threads.
    pub(super) fn leftover_limit(&self) -> usize {
        self.budget.load(Relaxed) / 4
    }

    /// The part for what executables hold for node updates that have been superseded.
    pub(super) fn superseded_limit(&self) -> usize {
        self.budget.load(Relaxed) / 8
    }

    /// The part for what the cleanup thread has yet to get to.
    pub(super) fn backlog_limit(&self) -> usize {
        self.budget.load(Relaxed) / 8
    }
}

/// Counts a dropped object of the driver's as in use, until this is dropped too.
pub(crate) struct Charge {
    context: Context,
    pub(super) size: Size,
}

impl Charge {
    pub(crate) fn new(context: &Context, size: Size) -> Self {
        context.usage().dropped_device.fetch_add(size.device, Relaxed);
        context.usage().dropped_host.fetch_add(size.host, Relaxed);
        Self { context: context.clone(), size }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.context.usage().dropped_device.fetch_sub(self.size.device, Relaxed);
        self.context.usage().dropped_host.fetch_sub(self.size.host, Relaxed);
    }
}

/// Counts a dropped object as waiting for the cleanup thread, until this is dropped too.
pub(crate) struct Backlog {
    bytes: usize,
    charge: Charge,
}

impl Backlog {
    /// For memory, which counts as in use by itself.
    pub(crate) fn of_memory(context: &Context, bytes: usize) -> Self {
        context.usage().backlog.fetch_add(bytes, Relaxed);
        Self { bytes, charge: Charge::new(context, Size::default()) }
    }

    /// For a graph, which has nothing on the device, or an executable.
    pub(crate) fn of_object(context: &Context, size: Size) -> Self {
        context.usage().backlog.fetch_add(size.most(), Relaxed);
        context.usage().executable_backlog.fetch_add(size.device, Relaxed);
        Self { bytes: size.most(), charge: Charge::new(context, size) }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        let usage = self.charge.context.usage();
        usage.backlog.fetch_sub(self.bytes, Relaxed);
        usage.executable_backlog.fetch_sub(self.charge.size.device, Relaxed);
    }
}
