//! Opening a context, once however often it is asked for, and closing it.
#![allow(unsafe_code)]

use std::{
    mem, ptr,
    sync::{Mutex, Weak},
};

use cuda_sys::{CUcontext, CUdevice, Driver};
use scopeguard::{ScopeGuard, guard};

use super::{
    Context, Inner, current,
    foreign::{Value, drop_without_context},
    mapping,
    pinned_cache::PinnedCache,
    pool::Pool,
};
use crate::{
    base::{
        custody::{Custody, expect_handle},
        error::{Error, ErrorKind, Result},
        sync::lock,
        this_thread, trace,
        unwind::Contained,
    },
    cleanup,
    ownership::handle::{Boxed, Handle, Raw, Resource},
};

static CONTEXTS: Mutex<Vec<Weak<Boxed<Inner>>>> = Mutex::new(Vec::new());

pub(super) struct Origin {
    /// If so, this library has retained it.
    is_primary: bool,
    /// What `from_raw` was given.
    custodies: Mutex<Vec<(bool, Contained<Value>)>>,
}

fn device_count(driver: &Driver) -> Result<i32> {
    let mut count = 0;
    // SAFETY: `count` is a valid place.
    unsafe { driver.cuDeviceGetCount(&mut count) }?;
    Ok(count)
}

fn device_at(driver: &Driver, ordinal: usize) -> Result<CUdevice> {
    let (count, mut device) = (device_count(driver)?, 0);
    let Some(index) = i32::try_from(ordinal).ok().filter(|&index| index < count) else {
        let cause = format!("the driver sees only devices 0 to {}", count - 1);
        return Err(Error::new(ErrorKind::InvalidArgument, cause));
    };
    // SAFETY: `device` is a valid place.
    unsafe { driver.cuDeviceGet(&mut device, index) }?;
    Ok(device)
}

/// The number of the device that `raw` is on, and whether it is that one's primary context.
///
/// # Safety
/// `raw` is a live context of `driver`.
unsafe fn identify(driver: &Driver, raw: CUcontext) -> Result<(usize, bool)> {
    let (mut device, mut flags, mut is_active, mut primary) = (0, 0, 0, ptr::null_mut());
    // SAFETY: the caller's promise, and all places are valid. A primary context that is active has
    // been retained by another, so retaining it makes nothing.
    unsafe {
        current::with_context(driver, raw, |driver| Ok(driver.cuCtxGetDevice(&mut device)?))?;
        driver.cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active)?;
        if is_active != 0 {
            driver.cuDevicePrimaryCtxRetain(&mut primary, device)?;
            driver.cuDevicePrimaryCtxRelease(device)?;
        }
    }
    let mut ordinal = 0;
    while device_at(driver, ordinal)? != device {
        ordinal += 1;
    }
    Ok((ordinal, primary == raw))
}

impl Inner {
    /// # Safety
    /// `foreign`, if there is one, is a context on that device which outlives the result.
    unsafe fn new(driver: &Driver, ordinal: usize, foreign: Option<CUcontext>) -> Result<Self> {
        let (device, is_primary) = (device_at(driver, ordinal)?, foreign.is_none());
        let (mut total_memory, mut raw) = (0, foreign.unwrap_or(ptr::null_mut()));
        let release_thread = cleanup::ReleaseThread::of(ordinal)?;
        let pinned = PinnedCache::new(mapping::host_node(driver, device)?);
        // SAFETY: all places are valid. A primary context is live from its retain to the rollback.
        let pool = unsafe {
            driver.cuDeviceTotalMem(&mut total_memory, device)?;
            if is_primary {
                driver.cuDevicePrimaryCtxRetain(&mut raw, device)?;
            }
            let retained = guard((), |()| {
                is_primary.then(|| driver.cuDevicePrimaryCtxRelease(device));
            });
            let pool = current::with_context(driver, raw, |driver| {
                current::relaxed(driver, |driver| Pool::new(driver, device))
            })?;
            ScopeGuard::into_inner(retained);
            pool
        };
        let (events, side_streams, blocking_stream, streams, leftovers, reclaimers) =
            Default::default();
        let (captures, graph_copy_lock, waiting, graph_pairs, usage, fault) = Default::default();
        Ok(Self {
            driver: driver.clone(),
            ordinal,
            device,
            raw: Raw(raw),
            origin: Origin { is_primary, custodies: Mutex::default() },
            total_memory,
            pool,
            pinned,
            events,
            side_streams,
            blocking_stream,
            streams,
            leftovers,
            release_thread,
            reclaimers,
            captures,
            graph_copy_lock,
            waiting,
            graph_pairs,
            usage,
            fault,
        })
    }
}

impl Resource for Inner {
    const NAME: &'static str = "context";

    fn destroy(self) -> Result<()> {
        let mut outcome = self.enter_relaxed(|driver| {
            let spares = self.destroy_spares(driver);
            // SAFETY: every user of the pool and the cache held this context, so none is left.
            unsafe { spares.and(self.pinned.destroy(driver)).and(self.pool.destroy(driver)) }
        });
        let custodies = mem::take(&mut *lock(&self.origin.custodies));
        let adoptions = custodies.iter().filter(|(is_adopted, _)| *is_adopted).count();
        for _ in 0..adoptions + usize::from(self.origin.is_primary) {
            // SAFETY: each call balances the retain in `new`, or an adoption.
            let released = unsafe {
                match self.origin.is_primary {
                    true => self.driver.cuDevicePrimaryCtxRelease(self.device),
                    false => self.driver.cuCtxDestroy(self.raw.0),
                }
            };
            outcome = outcome.and(released.map_err(Error::from));
        }
        if !custodies.is_empty() {
            drop_without_context(&self.driver, custodies);
        }
        outcome
    }

    fn retire(self) {
        self.release_thread.clone().defer(|| trace::released(Self::NAME, self.destroy()));
    }
}

impl Context {
    /// Retains the primary context of the device with this number.
    pub fn new(driver: &Driver, ordinal: usize) -> Result<Self> {
        // SAFETY: there is no foreign context.
        unsafe { Self::open(driver, ordinal, None) }
            .map_err(|error| error.reporting(format_args!("open device {ordinal}")))
    }

    /// Another library's context. A primary one gives what [`new`](Self::new) gives, and adopting
    /// that takes over one retain. The owner stays for as long as the result and all that are equal
    /// to it.
    ///
    /// # Safety
    /// `raw` is a context of `driver`. If it is borrowed, it lives as long as the owner. If it is
    /// adopted, nothing else destroys it.
    pub unsafe fn from_raw(
        driver: &Driver,
        raw: CUcontext,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        let (is_adopted, owner) = custody.into_parts();
        let custody = (is_adopted, Contained::new(Box::new(owner) as Value));
        // SAFETY: the caller's promise, and the context gets the owner below.
        let open = || unsafe {
            this_thread::may_call_driver()?;
            cleanup::start()?;
            let (ordinal, is_primary) = expect_handle(raw).and_then(|()| identify(driver, raw))?;
            Self::open(driver, ordinal, (!is_primary).then_some(raw))
        };
        match open() {
            Ok(context) => {
                lock(&context.0.origin.custodies).push(custody);
                Ok(context)
            }
            Err(error) => {
                drop_without_context(driver, custody);
                Err(error.reporting("take a raw context"))
            }
        }
    }

    /// # Safety
    /// As for [`Inner::new`].
    unsafe fn open(driver: &Driver, ordinal: usize, foreign: Option<CUcontext>) -> Result<Self> {
        this_thread::may_call_driver()?;
        let is_wanted = |open: &Handle<Inner>| {
            let its_foreign = (!open.origin.is_primary).then_some(open.raw.0);
            open.driver == *driver && open.ordinal == ordinal && its_foreign == foreign
        };
        let find = |contexts: &[_]| contexts.iter().filter_map(Handle::upgrade).find(is_wanted);
        if let Some(same) = find(&lock(&CONTEXTS)) {
            return Ok(Self(same));
        }
        cleanup::start()?;
        // This can take seconds, in which other devices must not have to wait.
        // SAFETY: the caller's promise.
        let context = Self(Handle::new(unsafe { Inner::new(driver, ordinal, foreign) }?));
        let mut contexts = lock(&CONTEXTS);
        if let Some(same) = find(&contexts) {
            // Another thread was first, and the one that was made here must not outlast a foreign
            // context.
            drop(contexts);
            return context.0.into_resource().map_or(Ok(()), Inner::destroy).map(|()| Self(same));
        }
        contexts.retain(|context| context.strong_count() > 0);
        contexts.push(context.0.downgrade());
        drop(contexts);
        // For good, because owners' drops may call the driver themselves.
        let theirs = context.clone();
        cleanup::defer(move || drop(theirs.enter(current::relax)));
        Ok(context)
    }
}
