//! A device's primary context.
#![allow(unsafe_code)]

mod captures;
mod current;
mod default_stream;
mod lineage;
mod pool;
mod registered;
mod spares;

use std::{
    ffi::CStr,
    fmt,
    num::NonZeroUsize,
    ptr,
    sync::{Mutex, OnceLock, Weak},
    thread,
    time::Duration,
};

use cuda_sys::{CUcontext, CUctx_st, CUdevice, CUdevice_attribute, Driver};
use scopeguard::{ScopeGuard, guard};

use self::{captures::Captures, lineage::Lineage, pool::Pool, spares::Spares};
pub(crate) use self::{
    registered::Registered,
    spares::{Block, Leftover},
};
use crate::{
    cleanup,
    error::{Error, ErrorKind, Result, unwitnessed},
    handle::{Boxed, Closed, Handle, Raw, Resource},
    role,
    sync::lock,
};

/// The primary context of a device, which every other handle holds and so outlives.
///
/// Contexts of the same driver and device are one and the same, and compare equal.
#[derive(Clone)]
pub struct Context(Handle<Inner>);

/// Tells a context from all others that are alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ContextId(NonZeroUsize);

/// How many bytes a context's allocations hold. Memory counts until it is released, which can be
/// long after its last handle is dropped. What is cached for reuse does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// On the device.
    pub device: usize,
    /// Pinned, on the host.
    pub pinned: usize,
}

struct Inner {
    driver: Driver,
    ordinal: usize,
    device: CUdevice,
    raw: Raw<CUctx_st>,
    total_memory: usize,
    pool: Pool,
    spares: Spares,
    captures: Captures,
    lineage: Lineage,
    in_use: Mutex<MemoryUse>,
    /// The first device fault that was seen.
    fault: OnceLock<Error>,
}

/// The driver lets go of a launch's owners up to 0.3 ms after a wait for it has returned.
const DESTRUCTOR_LAG: Duration = Duration::from_millis(5);

static CONTEXTS: Mutex<Vec<Weak<Boxed<Inner>>>> = Mutex::new(Vec::new());

impl Inner {
    fn new(driver: &Driver, ordinal: usize) -> Result<Self> {
        let (mut count, mut device, mut total_memory, mut raw) = (0, 0, 0, ptr::null_mut());
        // SAFETY: `count` is a valid place.
        unsafe { driver.cuDeviceGetCount(&mut count) }?;
        let Some(index) = i32::try_from(ordinal).ok().filter(|&index| index < count) else {
            let cause = format!("the driver sees only devices 0 to {}", count - 1);
            return Err(Error::new(ErrorKind::InvalidArgument, cause));
        };
        // SAFETY: all places are valid. The context is live from its retain to the rollback.
        let pool = unsafe {
            driver.cuDeviceGet(&mut device, index)?;
            driver.cuDeviceTotalMem(&mut total_memory, device)?;
            driver.cuDevicePrimaryCtxRetain(&mut raw, device)?;
            let retained = guard((), |()| drop(driver.cuDevicePrimaryCtxRelease(device)));
            let pool = current::with_context(driver, raw, |driver| {
                current::relaxed(driver, |driver| Pool::new(driver, device))
            })?;
            ScopeGuard::into_inner(retained);
            pool
        };
        let (driver, raw) = (driver.clone(), Raw(raw));
        let (spares, captures, lineage, in_use, fault) = Default::default();
        Ok(Self {
            driver,
            ordinal,
            device,
            raw,
            total_memory,
            pool,
            spares,
            captures,
            lineage,
            in_use,
            fault,
        })
    }

    #[inline]
    fn enter<T>(&self, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        // SAFETY: the context stays retained until `destroy` consumes `self`.
        unsafe { current::with_context(&self.driver, self.raw.0, call) }
    }

    fn enter_relaxed<T>(&self, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        self.enter(|driver| current::relaxed(driver, call))
    }
}

impl Resource for Inner {
    const NAME: &'static str = "context";

    fn destroy(self) -> Result<()> {
        let emptied = self.enter_relaxed(|driver| {
            // SAFETY: every user of the pool held this context, so none is left.
            self.spares.release_all(driver, &self.lineage).and(unsafe { self.pool.destroy(driver) })
        });
        // SAFETY: this balances the retain in `new`.
        let released = unsafe { self.driver.cuDevicePrimaryCtxRelease(self.device) };
        emptied.and(released.map_err(Error::from))
    }

    fn retire(self) {
        cleanup::defer_waiting(|| drop(self.destroy()));
    }
}

impl Context {
    /// Retains the primary context of the device with this number.
    pub fn new(driver: &Driver, ordinal: usize) -> Result<Self> {
        let open = || {
            role::may_call_driver()?;
            let mut contexts = lock(&CONTEXTS);
            contexts.retain(|context| context.strong_count() > 0);
            let mut alive = contexts.iter().filter_map(Handle::upgrade);
            if let Some(same) = alive.find(|c| c.driver == *driver && c.ordinal == ordinal) {
                return Ok(Self(same));
            }
            cleanup::start()?;
            let context = Self(Handle::new(Inner::new(driver, ordinal)?));
            contexts.push(context.0.downgrade());
            // For good, because owners' drops may call the driver themselves.
            let theirs = context.clone();
            cleanup::defer(move || drop(theirs.enter(current::relax)));
            Ok(context)
        };
        open().map_err(|error: Error| error.attempting(format_args!("open device {ordinal}")))
    }

    /// The driver that the context belongs to.
    pub fn driver(&self) -> &Driver {
        &self.0.driver
    }

    /// The device's number.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// The driver's handle of the device.
    pub fn device(&self) -> CUdevice {
        self.0.device
    }

    /// The device's memory in bytes.
    pub fn total_memory(&self) -> usize {
        self.0.total_memory
    }

    /// The memory that this library's allocations hold now.
    pub fn memory_in_use(&self) -> MemoryUse {
        if role::is_forked() { MemoryUse::default() } else { *lock(&self.0.in_use) }
    }

    /// The device's name.
    pub fn device_name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        self.enter(|driver| {
            let (start, len) = (name.as_mut_ptr().cast(), name.len() as i32);
            // SAFETY: the length given is the buffer's.
            Ok(unsafe { driver.cuDeviceGetName(start, len, self.0.device) }?)
        })?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// One of the device's attributes.
    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<i32> {
        self.enter(|driver| {
            let mut value = 0;
            // SAFETY: `value` is a valid place, and the driver checks the attribute.
            unsafe { driver.cuDeviceGetAttribute(&mut value, attribute, self.0.device) }?;
            Ok(value)
        })
    }

    /// Tells this context from others without holding it.
    #[inline]
    pub fn id(&self) -> ContextId {
        ContextId(self.0.address())
    }

    /// The driver's handle, valid while this one exists.
    #[inline]
    pub fn as_raw(&self) -> CUcontext {
        self.0.raw.0
    }

    /// Runs `call` with this context current, and then restores the thread's own.
    ///
    /// # Errors
    /// Those of `call`, and [`ErrorKind::WrongThread`] in a host callback.
    #[inline]
    pub fn enter<T>(&self, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        self.0.enter(call)
    }

    /// Refuses an operand, described as `what`, of another context.
    #[doc(hidden)]
    #[inline]
    pub fn expect_same(&self, operand: ContextId, what: &str) -> Result<()> {
        #[cold]
        fn refuse(what: &str) -> Error {
            Error::new(ErrorKind::WrongContext, format!("{what} belongs to another context"))
        }
        if operand == self.id() { Ok(()) } else { Err(refuse(what)) }
    }

    /// Gives back to the driver all that is unused: free pool and graph memory, cached pinned
    /// memory, and dropped modules and executables. The last three wait for the device.
    pub fn trim(&self) -> Result<()> {
        let trim = |driver: &Driver| {
            cleanup::flush()?;
            let released = self.spares().release_all(driver, &self.0.lineage);
            // Executables among those may have held memory.
            cleanup::flush()?;
            // SAFETY: the driver leaves what running and queued graphs use.
            let graph_memory = unsafe { driver.cuDeviceGraphMemTrim(self.0.device) };
            released.and(self.pool().trim(driver)).and(graph_memory.map_err(Error::from))
        };
        self.enter_relaxed(trim).map_err(|error| error.attempting("trim the context"))
    }

    /// Runs `attempt`. If that runs out of memory, calls [`trim`](Self::trim) and runs it again.
    pub fn reclaiming<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let mut outcome = attempt();
        for pause in [Duration::ZERO, DESTRUCTOR_LAG] {
            if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
                break;
            }
            thread::sleep(pause);
            if unwitnessed(|| self.trim()).is_ok() {
                outcome = attempt();
            }
        }
        outcome
    }

    /// Drops `value` on the cleanup thread.
    pub fn drop_later(&self, value: impl Send + 'static) {
        cleanup::defer(|| drop(value));
    }

    /// Releases the context now if nothing else holds it, and reports the driver's error. This
    /// waits for the device.
    pub fn close(self) -> Result<Closed> {
        // Releasing an executable can leave a module to release.
        cleanup::flush_waiting().and_then(|()| cleanup::flush_waiting())?;
        self.0.close()
    }

    /// As [`enter`](Self::enter), in relaxed capture mode: for allocating, freeing, instantiating
    /// and waiting, which could otherwise invalidate a capture.
    pub fn enter_relaxed<T>(&self, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        self.0.enter_relaxed(call)
    }

    /// Runs a driver call that copies or destroys a graph, which the driver cannot do on two threads
    /// at once if the graphs descend from one another. That is each call that clones, embeds,
    /// instantiates or updates from a graph, or destroys a graph, a child node or an executable.
    ///
    /// This library's own calls do so already, and `call` must not call it.
    pub fn changing_lineage<T>(&self, call: impl FnOnce() -> T) -> T {
        self.0.lineage.changing(call)
    }

    /// Makes one call that destroys an object of this context.
    pub(crate) fn destroy_child(
        &self,
        call: impl FnOnce(&Driver) -> Result<(), cuda_sys::Error>,
    ) -> Result<()> {
        self.enter_relaxed(|driver| Ok(call(driver)?))
    }

    pub(crate) fn count_memory(&self, change: impl FnOnce(&mut MemoryUse)) {
        change(&mut lock(&self.0.in_use));
    }

    /// Whether a capture that was begun through this library is under way, on any thread.
    #[inline]
    pub fn has_captures(&self) -> bool {
        self.captures().any()
    }

    #[inline]
    pub(crate) fn captures(&self) -> &Captures {
        &self.0.captures
    }

    pub(crate) fn lineage(&self) -> &Lineage {
        &self.0.lineage
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.0.pool
    }

    pub(crate) fn spares(&self) -> &Spares {
        &self.0.spares
    }

    /// Starts the releases that were put off, if no stream is busy.
    pub(crate) fn release_if_idle(&self) {
        if self.spares().has_release_due() {
            let context = self.clone();
            cleanup::defer_waiting(move || {
                let release = |driver: &Driver| {
                    context.spares().release_while_idle(driver, &context.0.lineage);
                    Ok(())
                };
                let _ = context.enter_relaxed(release);
            });
        }
    }

    /// Remembers `error` if it is a device fault.
    pub(crate) fn note_fault(&self, error: &Error) {
        if error.kind() == ErrorKind::DeviceFault {
            self.0.fault.get_or_init(|| error.clone());
        }
    }

    /// Fails once a device fault has been seen.
    pub(crate) fn health(&self) -> Result<()> {
        self.0.fault.get().cloned().map_or(Ok(()), Err)
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Context {}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context(device {})", self.ordinal())
    }
}
