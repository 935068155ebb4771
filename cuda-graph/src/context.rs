//! A device, and what this crate keeps for it.

use std::{fmt, sync::Arc};

use cuda_handles::{self as handles, MemoryUse, Result, sys::Driver};

use crate::builtin::{BuiltinCache, Builtins};

/// A device's primary context: the one that the CUDA runtime and most libraries use.
///
/// Everything made in a context keeps it alive. Contexts of the same driver and device are equal,
/// and their objects mix freely.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    handle: handles::Context,
    builtins: BuiltinCache,
}

impl Context {
    /// The device with this number, on the system's driver.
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
        Ok(Self(Arc::new(Inner { handle, builtins: BuiltinCache::default() })))
    }

    /// The device's name.
    pub fn device_name(&self) -> Result<String> {
        self.handle().device_name()
    }

    /// The memory that buffers hold now, those that only queued work or a graph keeps included.
    pub fn memory_in_use(&self) -> MemoryUse {
        self.handle().memory_in_use()
    }

    /// Gives back to the driver all that is unused: free pool memory, cached pinned memory and
    /// dropped modules. The last two wait for the device.
    pub fn trim(&self) -> Result<()> {
        self.handle().trim()
    }

    /// The context in the layer below.
    #[inline]
    pub fn handle(&self) -> &handles::Context {
        &self.0.handle
    }

    pub(crate) fn builtins(&self) -> Result<&Builtins> {
        self.0.builtins.get(self.handle())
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
