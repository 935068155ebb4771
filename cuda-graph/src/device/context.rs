//! A device, and what this crate keeps for it.
#![allow(unsafe_code)]

use std::{
    fmt,
    sync::{Arc, Mutex, Weak},
};

use cuda_handles::{
    self as handles, Custody, MemoryUse, Owner, Reclaim, Result,
    sys::{CUcontext, Driver},
};

use crate::{
    base::sync::lock,
    device::{
        accumulator::Accumulators,
        builtin::{Builtins, Kernels},
        staging::StagingRing,
    },
};

/// A device's primary context: the one that the CUDA runtime and most libraries use. It can also be
/// [another](Self::from_raw).
///
/// Everything made in a context keeps it alive. Those with the same raw handle are equal, and
/// their objects mix freely.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    handle: handles::Context,
    builtins: Builtins,
    ring: StagingRing,
    accumulators: Arc<Accumulators>,
}

impl Reclaim for Inner {
    fn reclaim(&self, _: &handles::Context) {
        self.ring.trim();
    }
}

static OPEN: Mutex<Vec<Weak<Inner>>> = Mutex::new(Vec::new());

impl Context {
    /// The device with this number, on the system's driver. Opening it loads the library's
    /// kernels, which waits for any work that is running on it, unless it is open already. That takes 2 ms, or
    /// half a second if the driver's JIT cache does not have them yet.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if there is no driver, no device, or a driver
    /// older than CUDA 12.4.
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::with_driver(&Driver::load()?, ordinal)
    }

    /// The device with this number, on any driver, such as the simulator's.
    pub fn with_driver(driver: &Driver, ordinal: usize) -> Result<Self> {
        handles::Context::new(driver, ordinal).map(Self::of)
    }

    /// Another library's context, as a rule on the driver from [`Driver::load`]. This is needed only for one
    /// that is not primary: [`new`](Self::new) opens the very context that cudarc and the runtime use.
    ///
    /// # Safety
    /// As for [`handles::Context::from_raw`].
    pub unsafe fn from_raw(
        driver: &Driver,
        raw: CUcontext,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { handles::Context::from_raw(driver, raw, custody) }.map(Self::of)
    }

    pub(crate) fn of(handle: handles::Context) -> Self {
        let mut open = lock(&OPEN);
        open.retain(|context| context.strong_count() > 0);
        if let Some(same) = open.iter().filter_map(Weak::upgrade).find(|c| c.handle == handle) {
            drop(open);
            same.builtins.prepare(&same.handle);
            return Self(same);
        }
        let (builtins, ring, accumulators) = Default::default();
        let context = Self(Arc::new(Inner { handle, builtins, ring, accumulators }));
        open.push(Arc::downgrade(&context.0));
        drop(open);
        context.handle().add_reclaimer(Arc::downgrade(&context.0) as _);
        context.handle().add_reclaimer(Arc::downgrade(context.accumulators()) as _);
        context.builtins().prepare(context.handle());
        context
    }

    /// An owner for an object of another CUDA library, to give to an operation's `keep`. It is dropped
    /// where its drop can call the driver, as those of `from_raw` and [`Foreign::keep`](crate::Foreign::keep)
    /// are: see [`handles::Context::foreign_owner`].
    pub fn foreign_owner(&self, value: impl Send + 'static) -> Owner {
        self.handle().foreign_owner(value)
    }

    /// The device's name.
    pub fn device_name(&self) -> Result<String> {
        self.handle().device_name()
    }

    /// The memory that buffers hold now, those that only queued work or a graph keeps included, and what the
    /// driver holds for objects that have been dropped.
    pub fn memory_in_use(&self) -> MemoryUse {
        let mut in_use = self.builtins().discount(self.handle().memory_in_use());
        in_use.pinned = in_use.pinned.saturating_sub(self.staging_bytes());
        in_use
    }

    /// The `device` and `pinned` memory that has been released and is kept for new buffers.
    pub fn memory_cached(&self) -> Result<MemoryUse> {
        self.handle().memory_cached()
    }

    /// Sets how many bytes may be held for what has been dropped, on each of the host and the device: see
    /// [`handles::Context::set_memory_budget`]. The default is 512 MiB.
    pub fn set_memory_budget(&self, bytes: usize) {
        self.handle().set_memory_budget(bytes);
    }

    /// The pinned memory through which [copies](crate::transfer::copy) reach ordinary host memory. It
    /// grows on demand, to at most 128 MiB.
    pub fn staging_bytes(&self) -> usize {
        // A forked child must not touch the ring's locks, and has no memory in use.
        if self.handle().memory_in_use().pinned == 0 { 0 } else { self.ring().bytes() }
    }

    /// Gives back to the driver all that is unused: free pool and graph memory, cached and staging
    /// pinned memory, and the buffers that only node updates held. If dropped modules, pinned `Vec`s or
    /// executables with many branches or with loops are left, it waits for the work in flight, and holds back
    /// new work meanwhile.
    pub fn trim(&self) -> Result<()> {
        self.handle().trim()
    }

    /// The context in the layer below, which lends the raw one.
    #[inline]
    pub fn handle(&self) -> &handles::Context {
        &self.0.handle
    }

    pub(crate) fn builtins(&self) -> &Builtins {
        &self.0.builtins
    }

    pub(crate) fn accumulators(&self) -> &Arc<Accumulators> {
        &self.0.accumulators
    }

    pub(crate) fn ring(&self) -> &StagingRing {
        &self.0.ring
    }

    pub(crate) fn kernels(&self) -> Result<&Kernels> {
        self.builtins().kernels(self.handle())
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.handle() == other.handle()
    }
}

impl Eq for Context {}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle().fmt(f)
    }
}
