//! A device, and what this crate keeps for it.

use std::{
    fmt,
    sync::{Arc, Mutex, Weak},
};

use cuda_handles::{self as handles, MemoryUse, Result, sys::Driver};

use crate::{
    builtin::{Builtins, Kernels},
    staging::Ring,
    sync::lock,
};

/// A device's primary context: the one that the CUDA runtime and most libraries use.
///
/// Everything made in a context keeps it alive. Contexts of the same driver and device are equal,
/// and their objects mix freely.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    handle: handles::Context,
    builtins: Builtins,
    ring: Ring,
}

static OPEN: Mutex<Vec<Weak<Inner>>> = Mutex::new(Vec::new());

impl Context {
    /// The device with this number, on the system's driver. Opening it loads the library's
    /// kernels, which waits for any work that is running on it, unless it is open already.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if there is no driver, no device, or a driver
    /// older than CUDA 12.4.
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::with_driver(&Driver::load()?, ordinal)
    }

    /// The device with this number, on any driver, such as the simulator's.
    pub fn with_driver(driver: &Driver, ordinal: usize) -> Result<Self> {
        let handle = handles::Context::new(driver, ordinal)?;
        let mut open = lock(&OPEN);
        open.retain(|context| context.strong_count() > 0);
        if let Some(same) = open.iter().filter_map(Weak::upgrade).find(|c| c.handle == handle) {
            return Ok(Self(same));
        }
        let context =
            Self(Arc::new(Inner { handle, builtins: Builtins::default(), ring: Ring::default() }));
        open.push(Arc::downgrade(&context.0));
        drop(open);
        context.builtins().prepare(context.handle());
        Ok(context)
    }

    /// The device's name.
    pub fn device_name(&self) -> Result<String> {
        self.handle().device_name()
    }

    /// The memory that buffers hold now, those that only queued work or a graph keeps included.
    pub fn memory_in_use(&self) -> MemoryUse {
        let mut in_use = self.builtins().discount(self.handle().memory_in_use());
        in_use.pinned = in_use.pinned.saturating_sub(self.staging_bytes());
        in_use
    }

    /// The pinned memory through which [copies](crate::transfer::copy) reach ordinary host memory. It
    /// grows on demand, to at most 128 MiB.
    pub fn staging_bytes(&self) -> usize {
        // A forked child must not touch the ring's locks, and has no memory in use.
        if self.handle().memory_in_use().pinned == 0 { 0 } else { self.ring().bytes() }
    }

    /// Gives back to the driver all that is unused: free pool and graph memory, cached and staging
    /// pinned memory, and dropped modules and executables. The last three wait for the device.
    pub fn trim(&self) -> Result<()> {
        if self.staging_bytes() > 0 {
            self.ring().trim();
        }
        self.handle().trim()
    }

    /// The context in the layer below.
    #[inline]
    pub fn handle(&self) -> &handles::Context {
        &self.0.handle
    }

    pub(crate) fn builtins(&self) -> &Builtins {
        &self.0.builtins
    }

    pub(crate) fn ring(&self) -> &Ring {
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
