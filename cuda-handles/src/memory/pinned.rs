//! Page-locked host memory: a block of the context's cache, or memory that is pinned where it lies.
#![allow(unsafe_code)]

use std::{
    any::Any,
    ffi::c_void,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytemuck::Pod;
use cuda_sys::CUdeviceptr;

use super::within;
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        trace,
    },
    bytes::{footprint::Footprint, span::AccessMode},
    cleanup,
    context::{Backlog, Block, Context, Registered, Release, Size},
    effects::access::{Access, Ledger},
    ownership::{
        handle::{Boxed, Closed, Handle, Raw, Resource},
        owner::Owner,
    },
};

/// Host memory that the device can read and write.
///
/// Queued work can use it at any moment, so the host reaches it only through guards. A guard waits
/// for the work that conflicts with it, and more such work is refused while it exists.
///
/// ```
/// use cuda_handles::{Context, ErrorKind, PinnedMemory};
///
/// # let context = Context::new(cuda_sim::Sim::new()?.driver(), 0)?;
/// let memory = PinnedMemory::zeroed(&context, 16)?;
/// let mut words = memory.write::<u32>(0..8)?;
/// words.fill(7);
/// assert_eq!(memory.read::<u32>(4..16).unwrap_err().kind(), ErrorKind::Guarded);
/// drop(words);
/// assert_eq!(*memory.read::<u32>(4..16)?, [7, 0, 0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct PinnedMemory(Handle<Inner>);

struct Inner {
    backing: Backing,
    len: usize,
    ledger: Arc<Ledger>,
    /// Whether its address has been given out.
    is_lent: AtomicBool,
    context: Context,
}

pub(super) enum Backing {
    Block(Block),
    Registered(Registered),
    /// Another library or a scope has pinned it, and ends that. It does not count as in use.
    /// That of a scope has no owner.
    Borrowed {
        start: Raw<c_void>,
        owner: Option<Owner>,
    },
}

impl Resource for Inner {
    const NAME: &'static str = "pinned memory";

    fn destroy(self) -> Result<()> {
        let Self { backing, len, context, .. } = self;
        // Guards hold the memory, as queued work does, so none of them is left.
        match backing {
            Backing::Block(block) => {
                context.usage().pinned.fetch_sub(len, Relaxed);
                context.free_block(block)
            }
            Backing::Registered(registered) => {
                Dropped { registered: Some(registered), len, context: context.clone() }
                    .release(&context)
            }
            Backing::Borrowed { .. } => Ok(()),
        }
    }

    fn backlog(&self) -> impl Send + use<> {
        let is_borrowed = matches!(self.backing, Backing::Borrowed { .. });
        Some(Backlog::of_memory(&self.context, if is_borrowed { 0 } else { self.len }))
    }

    fn retire(self) {
        let Self { backing, len, context, .. } = self;
        match backing {
            Backing::Block(block) => {
                context.usage().pinned.fetch_sub(len, Relaxed);
                trace::released(Self::NAME, context.give_back_block(block));
            }
            Backing::Registered(registered) => {
                let held = Size { device: 0, host: registered.capacity };
                let dropped =
                    Dropped { registered: Some(registered), len, context: context.clone() };
                context.put_off(dropped, Size::default(), held);
            }
            Backing::Borrowed { .. } => {}
        }
    }
}

/// Memory that nothing uses, and that counts as in use until it is unregistered.
struct Dropped {
    registered: Option<Registered>,
    len: usize,
    context: Context,
}

impl Release for Dropped {
    fn name(&self) -> &'static str {
        Inner::NAME
    }

    fn release(&mut self, context: &Context) -> Result<()> {
        // SAFETY: queued work holds the memory, so none that uses it is left.
        match self.registered.take().map(|registered| unsafe { registered.release(context) }) {
            Some(Err((registered, error))) => {
                self.registered = Some(registered);
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Dropped {
    fn drop(&mut self) {
        self.context.usage().pinned.fetch_sub(self.len, Relaxed);
    }
}

impl PinnedMemory {
    /// `len` bytes of zeros.
    pub fn zeroed(context: &Context, len: usize) -> Result<Self> {
        let memory = Self::allocate(context, len)?;
        // SAFETY: the block has at least `len` bytes, and nobody else has it.
        unsafe { memory.as_ptr().write_bytes(0, len) };
        Ok(memory)
    }

    /// A copy of `bytes`.
    pub fn from_bytes(context: &Context, bytes: &[u8]) -> Result<Self> {
        let memory = Self::allocate(context, bytes.len())?;
        // SAFETY: the block is at least as long as `bytes`, and nobody else has it.
        unsafe { memory.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(memory)
    }

    /// `len` bytes of whatever was there before.
    ///
    /// # Safety
    /// Each byte is written before anything reads it.
    #[doc(hidden)]
    pub unsafe fn uninit(context: &Context, len: usize) -> Result<Self> {
        Self::allocate(context, len)
    }

    /// The caller initializes all `len` bytes before anyone else sees them.
    pub(super) fn allocate(context: &Context, len: usize) -> Result<Self> {
        let block = (context.take_block(len))
            .map_err(|e| e.reporting(format_args!("allocate {len} bytes of pinned memory")))?;
        Ok(Self::of(context, Backing::Block(block), len, AccessMode::Write))
    }

    /// `most` is what work and guards may do with it.
    pub(super) fn of(context: &Context, backing: Backing, len: usize, most: AccessMode) -> Self {
        if !matches!(backing, Backing::Borrowed { .. }) {
            context.usage().pinned.fetch_add(len, Relaxed);
        }
        let (ledger, is_lent) = (Arc::new(Ledger::new(most)), false.into());
        let inner = Inner { backing, len, ledger, is_lent, context: context.clone() };
        let memory = Self(Handle::new(inner));
        context.streams().forget_writes(memory.start(), len);
        memory
    }

    /// Gives back the `Vec` of [`pin`](Self::pin). This waits for the device.
    ///
    /// # Errors
    /// If it was no such `Vec`, or a clone or queued work still holds it. The memory comes back
    /// with the error.
    pub fn unpin<T: Pod>(self) -> Result<Vec<T>, (Self, Error)> {
        let blame = |memory, error: Error| (memory, error.reporting("unpin memory"));
        let invalid = |cause| Error::new(ErrorKind::InvalidArgument, cause);
        if !matches!(&self.0.backing, Backing::Registered(vec) if vec.is_of::<T>()) {
            return Err(blame(self, invalid("it was not pinned from a `Vec` of this type")));
        }
        if let Err(error) = cleanup::flush() {
            return Err(blame(self, error));
        }
        let shared = "a clone, a view, a graph or queued work still holds it; drop that first";
        let Inner { backing, len, context, .. } =
            self.0.into_resource().map_err(|handle| blame(Self(handle), invalid(shared)))?;
        context.usage().pinned.fetch_sub(len, Relaxed);
        let Backing::Registered(vec) = backing else { unreachable!("it was checked above") };
        // SAFETY: queued work holds the memory, so none that uses it is left.
        match unsafe { vec.release(&context) } {
            // Its type was checked above.
            Ok(vec) => Ok(vec.downcast().map_or(vec![], |vec| *vec)),
            Err((vec, error)) => Err(blame(
                Self::of(&context, Backing::Registered(vec), len, AccessMode::Write),
                error,
            )),
        }
    }

    /// Declares that some work uses these bytes, for [`HostEffects`](crate::HostEffects).
    pub fn access(&self, bytes: Range<usize>, mode: AccessMode) -> Result<Access> {
        let count = bytes.end.checked_sub(bytes.start).ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, format!("the range {bytes:?} runs backwards"))
        })?;
        self.access_at(bytes.start, count, mode)
    }

    /// As [`access`](Self::access), for bytes with gaps that others may use meanwhile.
    #[doc(hidden)]
    pub fn strided_access(&self, bytes: Footprint, mode: AccessMode) -> Result<Access> {
        within(bytes.span().start, bytes.span().len(), self.len())?;
        Access::new(&self.0.ledger, bytes, mode)
    }

    pub(crate) fn access_at(&self, start: usize, count: usize, mode: AccessMode) -> Result<Access> {
        Access::new(&self.0.ledger, within(start, count, self.len())?.into(), mode)
    }

    pub(super) fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }

    /// Whether it is pinned only for a [scope](super::ScopedPin), so that no graph may have it.
    #[doc(hidden)]
    #[inline]
    pub fn is_scoped(&self) -> bool {
        matches!(self.0.backing, Backing::Borrowed { owner: None, .. })
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        match &self.0.backing {
            Backing::Block(block) => block.start(),
            Backing::Registered(Registered { start, .. }) | Backing::Borrowed { start, .. } => {
                start.0.cast()
            }
        }
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address, which is the same on the host and the device, and valid while this handle or
    /// an owner of it exists. From here on guards take it that any work may have been given it.
    #[inline]
    pub fn address(&self) -> CUdeviceptr {
        self.0.is_lent.store(true, Relaxed);
        self.start()
    }

    /// The address, for work that declares its use of the memory.
    #[doc(hidden)]
    #[inline]
    pub fn start(&self) -> CUdeviceptr {
        self.as_ptr().expose_provenance() as CUdeviceptr
    }

    pub(super) fn is_lent(&self) -> bool {
        self.0.is_lent.load(Relaxed)
    }

    /// Notes that the address has been given out, if `value` is what an [owner](Self::owner) holds.
    pub(crate) fn lend_owned(value: &dyn Any) {
        value.downcast_ref::<Boxed<Inner>>().inspect(|memory| memory.is_lent.store(true, Relaxed));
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
        self.0.owner(match &self.0.backing {
            Backing::Block(block) => block.capacity,
            Backing::Registered(_) | Backing::Borrowed { .. } => self.len(),
        })
    }

    /// Frees the memory now if nothing else holds it, and reports the driver's error. For memory
    /// that was pinned in place or adopted this waits for the device, and other threads' launches
    /// wait for it.
    pub fn close(self) -> Result<Closed> {
        self.0.close()
    }
}
