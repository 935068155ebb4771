//! Device memory, whose frees are stream-ordered and never wait, if the device has pools.
#![allow(unsafe_code)]

use std::{
    any::Any,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use cuda_sys::{CUdeviceptr, Driver};

use super::{foreign, within};
use crate::{
    base::{
        custody::Custody,
        error::{Error, ErrorKind, Result},
        this_thread, trace,
    },
    bytes::span::{AccessMode, Span},
    context::{Backlog, Context, Release, SMALL_BYTES, Size, ownership::Ownership, pool::Pool},
    ownership::{
        handle::{Boxed, Closed, Handle, Resource},
        owner::Owner,
    },
    stream::HostAccess,
};

/// An allocation on the device. It is valid on every stream as soon as it is returned.
#[derive(Clone, Debug)]
pub struct DeviceMemory(Handle<Inner>);

struct Inner {
    address: CUdeviceptr,
    len: usize,
    is_pooled: bool,
    /// Whether work that has not declared it can reach it: it is another library's, or its address
    /// has been given out.
    is_lent: AtomicBool,
    ownership: Ownership,
    context: Context,
}

impl Inner {
    /// The bytes that count as in use.
    fn counted(&self) -> usize {
        if self.ownership.owner.is_none() { self.len } else { 0 }
    }

    #[inline]
    fn lend(&self) {
        if !self.is_lent.load(Relaxed) {
            self.is_lent.store(true, Relaxed);
        }
    }

    fn free(&self) -> Result<()> {
        let Self { context, address, .. } = self;
        context.enter_relaxed(|driver| {
            // SAFETY: queued work holds the memory, so none that uses it is left on any stream.
            unsafe { context.pool().free(driver, *address) }?;
            // The free stands whatever comes of this.
            let _ = context.pool().limit(driver, self.counted(), context.usage().cache_limit());
            Ok(())
        })
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.context.usage().device.fetch_sub(self.counted(), Relaxed);
    }
}

impl Resource for Inner {
    const NAME: &'static str = "device memory";

    fn destroy(self) -> Result<()> {
        if self.ownership.is_ours { self.free() } else { Ok(()) }
    }

    fn backlog(&self) -> impl Send + use<> {
        Some(Backlog::of_memory(&self.context, self.counted()))
    }

    fn retire(self) {
        if self.context.pool().exists() || !self.ownership.is_ours {
            return trace::released(Self::NAME, self.destroy());
        }
        let held = Size { device: self.len, host: 0 };
        self.context.clone().put_off(self, Size::default(), held);
    }
}

impl Release for Inner {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn release(&mut self, _: &Context) -> Result<()> {
        self.free()
    }
}

/// What new memory holds.
#[derive(Clone, Copy)]
enum Contents<'a> {
    Anything,
    Zeros,
    Bytes(&'a [u8]),
}

pub(super) fn blame(error: Error, len: usize) -> Error {
    error.reporting(format_args!("allocate {len} bytes of device memory"))
}

impl DeviceMemory {
    /// `len` bytes of zeros.
    pub fn zeroed(context: &Context, len: usize) -> Result<Self> {
        Self::allocate(context, len, Contents::Zeros)
    }

    /// A copy of `bytes`.
    pub fn from_bytes(context: &Context, bytes: &[u8]) -> Result<Self> {
        Self::allocate(context, bytes.len(), Contents::Bytes(bytes))
    }

    /// `len` bytes of whatever was there before.
    ///
    /// # Safety
    /// Each byte is written before anything reads it.
    pub unsafe fn uninit(context: &Context, len: usize) -> Result<Self> {
        Self::allocate(context, len, Contents::Anything)
    }

    /// `len` bytes of another library's device memory. They do not count as
    /// [in use](Context::memory_in_use).
    ///
    /// # Errors
    /// If they are not memory of the context's device, or are managed, or are adopted and not the
    /// start of an allocation.
    ///
    /// # Safety
    /// The bytes are initialized, and their allocation comes before the work that this library is
    /// given for them, on whichever stream. If they are borrowed, they live as long as the owner.
    /// If they are adopted, they come from `cuMemAlloc` or a pool, and nothing else frees them or
    /// uses them afterwards.
    pub unsafe fn from_raw(
        context: &Context,
        address: CUdeviceptr,
        len: usize,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        let mut ownership = Ownership::begin(custody, context);
        // An allocation of nothing can have no address.
        ownership.is_ours &= (address, len) != (0, 0);
        let is_pooled =
            foreign::check(context, address, len, ownership.is_ours).map_err(|error| {
                error.reporting(format_args!("take {len} bytes of device memory at {address:#x}"))
            })?;
        let (is_lent, context) = (true.into(), context.clone());
        Ok(Self(Handle::new(Inner { address, len, is_pooled, is_lent, ownership, context })))
    }

    /// Whether `owner` is that of memory which could be a module's variable, and so be used by
    /// name. The driver does not say.
    #[doc(hidden)]
    pub fn may_be_variable(owner: &Owner) -> bool {
        let memory = owner.value().downcast_ref::<Boxed<Inner>>();
        memory.is_some_and(|it| !it.ownership.is_ours && !it.is_pooled)
    }

    fn allocate(context: &Context, len: usize, contents: Contents<'_>) -> Result<Self> {
        let memory = Self::obtain(context, len, Pool::allocate)?;
        memory.initialize(contents).map_err(|error| blame(error, len)).map(|()| memory)
    }

    /// The memory is as ready as `take` leaves it.
    pub(super) fn obtain(
        context: &Context,
        len: usize,
        take: impl Fn(&Pool, &Driver, usize) -> Result<CUdeviceptr>,
    ) -> Result<Self> {
        let obtain = || {
            let (total, is_pooled) = (context.total_memory(), context.pool().exists());
            if len > total {
                return Err(Error::new(
                    ErrorKind::OutOfMemory,
                    format!("the device has {total} in all"),
                ));
            }
            if is_pooled {
                context.keep_pace()
            } else {
                context.keep_pace_with_leftovers()?
            }
            let address = context.reclaiming(|| {
                context.enter_relaxed(|driver| take(context.pool(), driver, len.max(1)))
            })?;
            context.usage().device.fetch_add(len, Relaxed);
            context.streams().forget_writes(address, len);
            let (is_lent, ownership, context) = (false.into(), Ownership::MADE, context.clone());
            Ok(Self(Handle::new(Inner { address, len, is_pooled, is_lent, ownership, context })))
        };
        obtain().map_err(|error| blame(error, len))
    }

    fn initialize(&self, contents: Contents<'_>) -> Result<()> {
        let Inner { address, len, ref context, .. } = *self.0;
        let bytes = match contents {
            Contents::Zeros if len > 0 => None,
            Contents::Bytes(bytes) if len > 0 => Some(bytes),
            _ => return Ok(()),
        };
        // SAFETY: the memory is new and has `len` bytes, as the contents do, and each copy is
        // waited for.
        unsafe {
            if (2..=SMALL_BYTES).contains(&len) {
                return context.store_small(address, len, bytes);
            }
            match bytes {
                Some(bytes) => context.upload(address, bytes.as_ptr(), len),
                None => context.on_side_stream(|driver, stream| {
                    driver.cuMemsetD8Async(address, 0, len, stream)
                }),
            }
        }
    }

    /// Copies the bytes at `offset` into `out`, once the queued work that writes them has finished,
    /// on whichever stream.
    ///
    /// Once the memory's [address](Self::address) has been given out, any work may write it. The
    /// read then also waits for all work that has not declared what it uses, for the streams that
    /// were borrowed or lent, and for the default stream and the blocking streams.
    ///
    /// # Errors
    /// A device fault, or a failure of a host callback before that work that no wait has reported
    /// yet. [`Capturing`](ErrorKind::Capturing) if this thread is capturing, or a capture hides
    /// such work.
    pub fn copy_to(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let mut copy = || {
            let mut access = HostAccess::default();
            within(offset, out.len(), self.len())?;
            self.declare(
                &mut access,
                Span::new(self.start() + offset as u64, out.len(), AccessMode::Read),
            );
            access.wait(self.context()).and_then(|()| self.download(offset, out))
        };
        copy().map_err(|error| error.reporting("read device memory"))
    }

    /// Copies what the bytes at `offset` hold now into `out`, and waits for no queued work. This is
    /// for watching a running kernel, so a value of more than one word can be torn.
    pub fn peek(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        (this_thread::may_block().and_then(|()| within(offset, out.len(), self.len())))
            .and_then(|_| self.download(offset, out))
            .map_err(|error| error.reporting("peek at device memory"))
    }

    /// `out` fits the memory at `offset`.
    fn download(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let (to, from) = (out.as_mut_ptr().cast(), self.start() + offset as u64);
        self.context().on_side_stream(|driver, stream| match out.len() {
            0 => Ok(()),
            // SAFETY: both ranges are in bounds, and the copy is waited for.
            len => unsafe { driver.cuMemcpyDtoHAsync(to, from, len, stream) },
        })
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it comes from a stream-ordered pool, as all does that this library allocates on a
    /// device that has them.
    #[doc(hidden)]
    #[inline]
    pub fn is_pooled(&self) -> bool {
        self.0.is_pooled
    }

    /// The device address, valid while this handle or an owner of it exists. From here on
    /// [reads](Self::copy_to) take it that any work may have been given it.
    #[inline]
    pub fn address(&self) -> CUdeviceptr {
        self.0.lend();
        self.0.address
    }

    /// The address, for work that declares its use of the memory.
    #[doc(hidden)]
    #[inline]
    pub fn start(&self) -> CUdeviceptr {
        self.0.address
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.0.is_lent.load(Relaxed)
    }

    /// Adds these of its bytes to `access`.
    #[doc(hidden)]
    pub fn declare(&self, access: &mut HostAccess, span: Span) {
        access.add(span, self.is_lent());
    }

    /// Notes that the address has been given out, if `value` is what an [owner](Self::owner) holds.
    pub(crate) fn lend_owned(value: &dyn Any) {
        value.downcast_ref::<Boxed<Inner>>().inspect(|memory| memory.lend());
    }

    /// The context that the memory belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Tells it and its clones from all other memory that is alive, even at the same address.
    #[doc(hidden)]
    #[inline]
    pub fn id(&self) -> usize {
        self.0.address().get()
    }

    /// Keeps the memory alive.
    #[inline]
    pub fn owner(&self) -> Owner {
        self.0.owner(self.0.len)
    }

    /// Returns the memory to the pool now if nothing else holds it, and reports the driver's error.
    pub fn close(self) -> Result<Closed> {
        self.0.close()
    }
}
