//! Host memory that is pinned where it lies, and the call that ends that.
#![allow(unsafe_code)]

use std::{any::Any, ffi::c_void, mem};

use cuda_sys::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_READ_ONLY,
    CUresult, Driver,
};
use scopeguard::{ScopeGuard, guard};

use super::{Context, PagingClaim};
use crate::{
    base::error::{Error, ErrorKind, Result},
    bytes::span::AccessMode,
    ownership::handle::Raw,
};

/// What keeps the bytes where they are.
pub(crate) type Keeper = Box<dyn Any + Send + Sync>;

/// If it is dropped, its keeper is leaked, because the driver still has the pages.
pub(crate) struct Registered {
    pub(crate) start: Raw<c_void>,
    /// The bytes that its release frees.
    pub(crate) capacity: usize,
    /// Whether it is a block of `cuMemHostAlloc`, which is freed and not unregistered.
    is_allocated: bool,
    keeper: mem::ManuallyDrop<Keeper>,
    claim: Option<PagingClaim>,
}

/// The driver never returns from pinning a private, read-only mapping of a file that can have huge
/// pages.
#[cfg(target_os = "linux")]
fn forbid_huge_pages(start: *mut c_void, len: usize) -> Result<()> {
    // SAFETY: neither call reads or changes the contents of any memory.
    let outcome = unsafe {
        let before = start.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::madvise(start.wrapping_byte_sub(before), before + len, libc::MADV_NOHUGEPAGE)
    };
    match std::io::Error::last_os_error() {
        // A system without huge pages does not know the advice.
        error
            if outcome != 0
                && !matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOSYS)) =>
        {
            let cause = "the system refused to keep huge pages out of the read-only memory";
            Err(Error::new(ErrorKind::System, cause).explained(error).advising("copy it instead"))
        }
        _ => Ok(()),
    }
}

#[cfg(not(target_os = "linux"))]
fn forbid_huge_pages(_: *mut c_void, _: usize) -> Result<()> {
    Ok(())
}

/// # Safety
/// As for [`Registered::new`], and the context is current.
unsafe fn register(
    driver: &Driver,
    start: *mut c_void,
    len: usize,
    mode: AccessMode,
) -> Result<()> {
    let (flags, mut address) = (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP, 0);
    // SAFETY: the caller's promise.
    let attempt = |flags| Ok(unsafe { driver.cuMemHostRegister(start, len, flags) }?);
    let is_refused = |error: &Error| error.code() == Some(CUresult::CUDA_ERROR_INVALID_VALUE);
    // The driver refuses the flag on a page that it shares with a writable registration, so it
    // comes second.
    let outcome = match attempt(flags) {
        Err(error) if is_refused(&error) && mode == AccessMode::Read => {
            forbid_huge_pages(start, len)
                .and_then(|()| attempt(flags | CU_MEMHOSTREGISTER_READ_ONLY))
        }
        outcome => outcome,
    };
    outcome.map_err(|error| match error {
        error if is_refused(&error) => error.classified(ErrorKind::InvalidArgument).advising(
            "the memory is pinned already, or is of a kind that the system does not pin, as a shared, \
             writable mapping of a file can be; copy it without pinning it",
        ),
        error if is_taken(&error) => error.advising(
            "some of the memory is pinned already; pin the whole of it once, and take views of that",
        ),
        error => error,
    })?;
    // SAFETY: the range was registered just now, and no work uses it.
    let registered = guard((), |()| drop(unsafe { driver.cuMemHostUnregister(start) }));
    // SAFETY: `address` is a valid place.
    unsafe { driver.cuMemHostGetDevicePointer(&mut address, start, 0) }?;
    if address != start.addr() as u64 {
        let cause = "this device would see the memory at another address than the host does";
        return Err(Error::new(ErrorKind::Unsupported, cause).advising("copy it instead"));
    }
    ScopeGuard::into_inner(registered);
    Ok(())
}

fn is_taken(error: &Error) -> bool {
    error.code() == Some(CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
}

impl Registered {
    /// Pins `len` bytes, which is not 0, for work that uses them in this `mode`.
    ///
    /// # Safety
    /// They stay where they are until this is released.
    pub(crate) unsafe fn new(
        context: &Context,
        start: *mut c_void,
        len: usize,
        mode: AccessMode,
    ) -> Result<Self> {
        let claim = || PagingClaim::pinned(start.addr()..start.addr() + len);
        // A graph that has been dropped may not have been released yet.
        let claim = Some(context.after_releases(|_| true, claim)?);
        // SAFETY: the caller's promise.
        let attempt =
            || context.enter_relaxed(|driver| unsafe { register(driver, start, len, mode) });
        // A dropped buffer with a shared owner may still have the bytes.
        context.after_releases(is_taken, || context.reclaiming(attempt))?;
        Ok(Self { is_allocated: false, claim, ..Self::of_allocation(start, len) })
    }

    /// For a block of `cuMemHostAlloc`.
    pub(crate) fn of_allocation(start: *mut c_void, capacity: usize) -> Self {
        let keeper = mem::ManuallyDrop::new(Box::new(()) as Keeper);
        Self { start: Raw(start), capacity, is_allocated: true, keeper, claim: None }
    }

    /// Holds `keeper` until the release, which drops it on a thread that runs none of the program's
    /// code.
    pub(crate) fn keeping(self, keeper: impl Any + Send + Sync) -> Self {
        Self { keeper: mem::ManuallyDrop::new(Box::new(keeper)), ..self }
    }

    pub(crate) fn is_of<T: 'static>(&self) -> bool {
        self.keeper.is::<Vec<T>>()
    }

    /// Waits for the device.
    ///
    /// # Safety
    /// No queued work uses the memory, and it is of `context`.
    pub(crate) unsafe fn release(self, context: &Context) -> Result<Keeper, (Self, Error)> {
        // SAFETY: the caller's promise.
        let released = context.enter_relaxed(|driver| unsafe {
            Ok(match self.is_allocated {
                true => driver.cuMemFreeHost(self.start.0),
                false => driver.cuMemHostUnregister(self.start.0),
            }?)
        });
        match released {
            Ok(()) => {
                // It goes before the memory can be freed and used for something else.
                drop(self.claim);
                Ok(mem::ManuallyDrop::into_inner(self.keeper))
            }
            Err(error) => Err((self, error)),
        }
    }
}
