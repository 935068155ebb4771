//! Contexts.
#![allow(unsafe_code)]

mod captures;
mod current;
mod foreign;
mod graph_copy_lock;
mod leftovers;
mod mapping;
mod open;
pub(crate) mod ownership;
mod paging;
mod peer;
mod pile;
mod pinned_cache;
pub(crate) mod pool;
mod reclaim;
mod registered;
mod side_stream;
mod usage;

use std::{
    ffi::CStr,
    fmt, mem,
    num::NonZeroUsize,
    sync::{Mutex, OnceLock, Weak},
};

use cuda_sys::{
    CUcontext, CUctx_st, CUdevice, CUdevice_attribute, CUevent_st, CUstream_st, Driver,
};

use self::{
    captures::Captures, graph_copy_lock::GraphCopyLock, leftovers::Leftovers,
    pinned_cache::PinnedCache, pool::Pool, usage::Usage,
};
pub(crate) use self::{
    captures::is_capturing,
    pile::Release,
    pinned_cache::Block,
    registered::Registered,
    side_stream::{SMALL_BYTES, insist},
    usage::{Backlog, Size},
};
pub use self::{paging::PagingClaim, reclaim::Reclaim, usage::MemoryUse};
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        sync::lock,
    },
    cleanup,
    ownership::handle::{Closed, Handle, Raw},
    stream::Streams,
};

/// Every allocation starts at a multiple of this many bytes, except a `Vec` that is pinned in place
/// and another library's memory.
pub const ALIGNMENT: usize = 256;

/// A device's primary context, or [another library's](Self::from_raw). Every other handle holds its
/// context, which so outlives it.
///
/// Those with the same driver and raw handle are one and the same, and compare equal.
#[derive(Clone)]
pub struct Context(Handle<Inner>);

/// Tells a context from all others that are alive.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ContextId(NonZeroUsize);

struct Inner {
    driver: Driver,
    ordinal: usize,
    device: CUdevice,
    raw: Raw<CUctx_st>,
    origin: open::Origin,
    total_memory: usize,
    pool: Pool,
    pinned: PinnedCache,
    /// Those that no fence has.
    events: Mutex<Vec<Raw<CUevent_st>>>,
    /// Those that no caller has.
    side_streams: Mutex<Vec<Raw<CUstream_st>>>,
    /// At most one, which takes turns with the default stream and has nothing but events.
    blocking_stream: Mutex<Vec<Raw<CUstream_st>>>,
    streams: Streams,
    leftovers: Leftovers,
    release_thread: cleanup::ReleaseThread,
    reclaimers: Mutex<Vec<Weak<dyn Reclaim>>>,
    captures: Captures,
    graph_copy_lock: GraphCopyLock,
    waiting: Mutex<foreign::Waiting>,
    /// Held while a thread has two graphs locked that others can ask for in the other order.
    graph_pairs: Mutex<()>,
    usage: Usage,
    /// The first device fault that was seen.
    fault: OnceLock<Error>,
}

impl Inner {
    #[inline(always)]
    fn enter<T>(&self, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        // SAFETY: the context stays retained until `destroy` consumes `self`.
        unsafe { current::with_context(&self.driver, self.raw.0, call) }
    }

    fn enter_relaxed<T>(&self, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        self.enter(|driver| current::relaxed(driver, call))
    }

    /// Destroys the unused events and streams. Goes on past an error, keeps that one, and returns
    /// it.
    fn destroy_spares(&self, driver: &Driver) -> Result<()> {
        fn each<T>(
            list: &Mutex<Vec<Raw<T>>>,
            destroy: impl Fn(*mut T) -> Result<(), cuda_sys::Error>,
        ) -> Result<()> {
            let (mut spares, mut outcome) = (mem::take(&mut *lock(list)), Ok(()));
            spares.retain(|raw| destroy(raw.0).map_err(|error| outcome = Err(error)).is_err());
            lock(list).append(&mut spares);
            Ok(outcome?)
        }
        // SAFETY: nothing uses what is listed, and it leaves the list once it is destroyed.
        unsafe {
            let destroy_stream = |stream| driver.cuStreamDestroy(stream);
            each(&self.events, |event| driver.cuEventDestroy(event))
                .and(each(&self.side_streams, destroy_stream))
                .and(each(&self.blocking_stream, destroy_stream))
        }
    }
}

impl Context {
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
    #[doc(hidden)]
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
    #[inline(always)]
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

    /// Refuses a raw handle that the driver says is of `other`, unless that is this context.
    pub(crate) fn expect_raw(&self, other: CUcontext) -> Result<()> {
        if other == self.as_raw() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::WrongContext, "it belongs to another context"))
    }

    /// Drops `value` on the cleanup thread.
    #[doc(hidden)]
    pub fn drop_later(&self, value: impl Send + 'static) {
        cleanup::defer(|| drop(value));
    }

    /// Releases the context now if nothing else holds it, and reports the driver's error. This
    /// waits for the device.
    pub fn close(self) -> Result<Closed> {
        // Releasing an executable can leave a module to release.
        self.0.release_thread.flush().and_then(|()| self.0.release_thread.flush())?;
        self.0.close()
    }

    /// As [`enter`](Self::enter), in relaxed capture mode: for allocating, freeing, instantiating
    /// and waiting, which could otherwise invalidate a capture.
    pub fn enter_relaxed<T>(&self, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        self.0.enter_relaxed(call)
    }

    /// Runs a driver call that copies or destroys a graph, which the driver cannot do on two
    /// threads at once if the graphs descend from one another. That is each call that clones,
    /// embeds, instantiates or updates from a graph, or destroys a graph, a child node or an
    /// executable.
    ///
    /// This library's own calls do so already. Within `call`, one that uses a stream or waits gives
    /// [`ErrorKind::WrongThread`].
    pub fn changing_lineage<T>(&self, call: impl FnOnce() -> T) -> T {
        self.0.graph_copy_lock.changing(call)
    }

    /// Runs `edit`, which locks two graphs that its thread has no exclusive borrow of.
    #[doc(hidden)]
    pub fn locking_two_graphs<T>(&self, edit: impl FnOnce() -> T) -> T {
        let _turn = lock(&self.0.graph_pairs);
        edit()
    }

    /// Whether the device has memory pools.
    #[doc(hidden)]
    pub fn has_pools(&self) -> bool {
        self.pool().exists()
    }

    /// Makes one call that destroys an object of this context.
    pub(crate) fn destroy_child(
        &self,
        call: impl FnOnce(&Driver) -> Result<(), cuda_sys::Error>,
    ) -> Result<()> {
        self.enter_relaxed(|driver| Ok(call(driver)?))
    }

    fn destroy_spares(&self) -> Result<()> {
        self.enter_relaxed(|driver| self.0.destroy_spares(driver))
    }

    pub(crate) fn keep_event(&self, event: Raw<CUevent_st>) {
        lock(&self.0.events).push(event);
    }

    pub(crate) fn take_event(&self) -> Option<Raw<CUevent_st>> {
        lock(&self.0.events).pop()
    }

    /// Whether a capture that was begun through this library is under way, on any thread.
    #[doc(hidden)]
    #[inline]
    pub fn has_captures(&self) -> bool {
        self.captures().any()
    }

    #[inline]
    pub(crate) fn captures(&self) -> &Captures {
        &self.0.captures
    }

    pub(crate) fn graph_copy_lock(&self) -> &GraphCopyLock {
        &self.0.graph_copy_lock
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.0.pool
    }

    #[inline]
    pub(crate) fn streams(&self) -> &Streams {
        &self.0.streams
    }

    #[inline]
    pub(crate) fn usage(&self) -> &Usage {
        &self.0.usage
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
