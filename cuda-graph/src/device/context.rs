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

/// An open device, in which you make streams, buffers, modules and graphs.
///
/// It is the device's primary context, which the CUDA runtime, cudarc and most other libraries use
/// too, unless it comes from [`from_raw`](Self::from_raw). Everything that is made in a context
/// keeps it alive. Contexts with the same raw handle are equal, and their objects mix freely.
///
/// ```
/// # use cuda_graph::Context;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # #[cfg(any())]
/// let context = Context::new(0)?;
/// println!("running on {}", context.device_name()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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
    /// Opens the device with this number, on the system's driver.
    ///
    /// Unless the device is open already, this loads the library's own kernels, which waits for any
    /// work that is running on it. The load takes 2 ms, or half a second if the driver's JIT cache
    /// does not have the kernels yet.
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

    /// Wraps another library's context, as a rule on the driver from [`Driver::load`]. You need
    /// this only for a context that is not primary, since [`new`](Self::new) opens the very one
    /// that cudarc and the runtime use. For a primary one, it gives what `new` gives.
    ///
    /// The custody's owner is dropped after the context, and so with no context current. If the
    /// call fails, the context stays the caller's.
    ///
    /// # Safety
    /// `raw` is a context of `driver`. If it is borrowed, it lives as long as the owner. If it is
    /// adopted, nothing else destroys it.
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

    /// Makes an owner for an object of another CUDA library, to give to an operation's
    /// [`keep`](crate::Operation::keep).
    ///
    /// The drop of such an object calls the driver, which is not safe everywhere. So `value` is
    /// dropped on the cleanup thread, with this context current, and while the context has no
    /// capture under way. The owners of each `from_raw` and of
    /// [`Foreign::keep`](crate::Foreign::keep) are dropped in the same way, and
    /// [`Custody`](Custody#when-the-owner-is-dropped) has the details.
    pub fn foreign_owner(&self, value: impl Send + 'static) -> Owner {
        self.handle().foreign_owner(value)
    }

    /// The device's name.
    pub fn device_name(&self) -> Result<String> {
        self.handle().device_name()
    }

    /// The memory that this library's objects hold now.
    ///
    /// A buffer counts until it is released, so also while only queued work or a graph keeps it.
    /// The result also has an estimate of what the driver holds for dropped graphs, executables and
    /// modules. It leaves out [free memory](Self::memory_cached) and the [staging
    /// memory](Self::staging_bytes).
    pub fn memory_in_use(&self) -> MemoryUse {
        let mut in_use = self.builtins().discount(self.handle().memory_in_use());
        in_use.pinned = in_use.pinned.saturating_sub(self.staging_bytes());
        in_use
    }

    /// The free `device` and `pinned` memory, which has been released and is kept for new buffers.
    ///
    /// Pinned buffers of up to 2 MiB share blocks of that size, and a block goes back to the driver
    /// only when all of it is free.
    pub fn memory_cached(&self) -> Result<MemoryUse> {
        self.handle().memory_cached()
    }

    /// Sets how many bytes may be held for what the program has dropped, on each of the host and
    /// the device. The default is 512 MiB.
    ///
    /// A drop never waits, so what you drop goes back to the driver some time later. The budget
    /// bounds that backlog, whether or not the context is ever idle. It has four shares:
    ///
    /// | Share | What it is for | What happens past it |
    /// |---|---|---|
    /// | a half | free memory in the pool and in the pinned cache | The excess is given back, which stalls nobody. |
    /// | a quarter | leftovers, each counting as at least 256 KiB | New work pauses until the work in flight has ended, and all leftovers are released together. |
    /// | an eighth | buffers that only [node updates](crate::Executable#what-node-updates-hold) hold | They are released after the launches that use them. |
    /// | an eighth | objects that the cleanup thread has yet to reach | Threads that allocate wait for it to catch up. |
    ///
    /// An instantiation also waits for the cleanup thread if that has yet to reach a few dropped
    /// executables, because the driver stalls to make room for more executables than it has ever
    /// had. No such wait lasts more than 2 s.
    ///
    /// A drop is never refused, so that of one large object can pass any share.
    ///
    /// # Leftovers and pauses
    /// A leftover is a dropped object that the driver releases only after it has waited for the
    /// device, in most cases stopping every thread's launches meanwhile. Modules are such objects.
    /// So are memory that was pinned in place or adopted, and executables with conditional nodes or
    /// with many branches. They are released when the context is idle, or else in a pause.
    ///
    /// A pause lasts about as long as the longest queue of work, and is an event of the `tracing`
    /// feature. If the work takes more than twice as long as it did the time before, the pause is
    /// given up and tried again later. A larger budget makes pauses rarer.
    ///
    /// For the first 2 s after the leftovers have passed their share, calls that would make more of
    /// them wait. Then those calls go on, since the work in flight may be waiting for them, and the
    /// driver releases no leftover while any work runs. So beside work that takes longer than that
    /// to end, the leftovers can take a second quarter. Past that, such calls wait until 10 s have
    /// gone by in all, or until the end of a pause that is under way. They then give
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) until a release has got through.
    ///
    /// # When memory runs out
    /// An allocation that fails first takes back all of the above. It then waits up to 10 s for
    /// work in flight that holds dropped memory. It also waits for the cleanup thread, unless that
    /// has been behind for 10 s. Only then does it give `OutOfMemory`, with the amounts that are
    /// free, held and cached.
    pub fn set_memory_budget(&self, bytes: usize) {
        self.handle().set_memory_budget(bytes);
    }

    /// The pinned memory through which [copies](crate::transfer::copy) reach ordinary host memory.
    /// It grows on demand, to at most 128 MiB.
    pub fn staging_bytes(&self) -> usize {
        // A forked child must not touch the ring's locks, and has no memory in use.
        if self.handle().memory_in_use().pinned == 0 { 0 } else { self.ring().bytes() }
    }

    /// Gives all that is unused back to the driver: free pool and graph memory, cached and staging
    /// pinned memory, and the dropped buffers that only node updates held.
    ///
    /// If there are [leftovers](Self::set_memory_budget), such as dropped modules, this waits for
    /// the work in flight, and holds back new work meanwhile.
    pub fn trim(&self) -> Result<()> {
        self.handle().trim()
    }

    /// The context in the layer below. Its `as_raw` lends the raw handle, which is valid while this
    /// exists.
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
