//! Page-locked host memory: a block of the context's cache, or a `Vec` that is pinned where it lies.
#![allow(unsafe_code)]

use std::{
    any::Any,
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
        handle::{Boxed, Closed, Handle, Resource},
        owner::Owner,
    },
};

/// Host memory that the device can read and write. The host reaches it only through guards, which
/// exclude the queued work that conflicts with them.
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

enum Backing {
    Block(Block),
    Vec(Registered),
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
            Backing::Vec(vec) => {
                DroppedVec { vec: Some(vec), len, context: context.clone() }.release(&context)
            }
        }
    }

    fn backlog(&self) -> impl Send + use<> {
        Some(Backlog::of_memory(&self.context, self.len))
    }

    fn retire(self) {
        let Self { backing, len, context, .. } = self;
        match backing {
            Backing::Block(block) => {
                context.usage().pinned.fetch_sub(len, Relaxed);
                trace::released(Self::NAME, context.give_back_block(block));
            }
            Backing::Vec(vec) => {
                let held = Size { device: 0, host: vec.capacity };
                let dropped = DroppedVec { vec: Some(vec), len, context: context.clone() };
                context.put_off(dropped, Size::default(), held);
            }
        }
    }
}

/// A `Vec` that nothing uses, and that counts as in use until it is unregistered.
struct DroppedVec {
    vec: Option<Registered>,
    len: usize,
    context: Context,
}

impl Release for DroppedVec {
    fn name(&self) -> &'static str {
        Inner::NAME
    }

    fn release(&mut self, context: &Context) -> Result<()> {
        context.enter_relaxed(|driver| {
            // SAFETY: queued work holds the memory, so none that uses it is left.
            match self.vec.take().map(|vec| unsafe { vec.release(driver) }) {
                Some(Err((vec, error))) => {
                    self.vec = Some(vec);
                    Err(error.into())
                }
                _ => Ok(()),
            }
        })
    }
}

impl Drop for DroppedVec {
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
    fn allocate(context: &Context, len: usize) -> Result<Self> {
        let block = (context.take_block(len))
            .map_err(|e| e.reporting(format_args!("allocate {len} bytes of pinned memory")))?;
        Ok(Self::of(context, Backing::Block(block), len))
    }

    fn of(context: &Context, backing: Backing, len: usize) -> Self {
        context.usage().pinned.fetch_add(len, Relaxed);
        let (ledger, is_lent) = Default::default();
        let inner = Inner { backing, len, ledger, is_lent, context: context.clone() };
        let memory = Self(Handle::new(inner));
        context.streams().forget_writes(memory.start(), len);
        memory
    }

    /// Takes the elements of `vec`, and pins them where they lie. If this fails, `vec` keeps them.
    pub fn pin<T: Pod + Send + Sync>(context: &Context, vec: &mut Vec<T>) -> Result<Self> {
        let len = size_of_val(&vec[..]);
        let register = || context.enter_relaxed(|driver| Registered::new(driver, vec));
        (context.keep_pace_with_leftovers().and_then(|()| context.reclaiming(register)))
            .map(|registered| Self::of(context, Backing::Vec(registered), len))
            .map_err(|error| error.reporting(format_args!("pin a `Vec` of {len} bytes")))
    }

    /// Gives back the `Vec` of [`pin`](Self::pin). This waits for the device.
    ///
    /// # Errors
    /// If it was no such `Vec`, or a clone or queued work still holds it. The memory comes back with
    /// the error.
    pub fn unpin<T: Pod>(self) -> Result<Vec<T>, (Self, Error)> {
        let blame = |memory, error: Error| (memory, error.reporting("unpin memory"));
        let invalid = |cause| Error::new(ErrorKind::InvalidArgument, cause);
        if !matches!(&self.0.backing, Backing::Vec(vec) if vec.is_of::<T>()) {
            return Err(blame(self, invalid("it was not pinned from a `Vec` of this type")));
        }
        if let Err(error) = cleanup::flush() {
            return Err(blame(self, error));
        }
        let shared = "a clone, a view, a graph or queued work still holds it; drop that first";
        let Inner { backing, len, context, .. } =
            self.0.into_resource().map_err(|handle| blame(Self(handle), invalid(shared)))?;
        context.usage().pinned.fetch_sub(len, Relaxed);
        let mut backing = Some(backing);
        let released = context.enter_relaxed(|driver| {
            let Some(Backing::Vec(vec)) = backing.take() else { return Ok(None) };
            // SAFETY: queued work holds the memory, so none that uses it is left.
            unsafe { vec.release(driver) }.map(Some).map_err(|(vec, error)| {
                backing = Some(Backing::Vec(vec));
                error.into()
            })
        });
        match (released, backing) {
            (Err(error), Some(backing)) => Err(blame(Self::of(&context, backing, len), error)),
            // Its type was checked above.
            (vec, _) => {
                Ok(vec.ok().flatten().and_then(|v| v.downcast().ok()).map_or(vec![], |v| *v))
            }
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
        Ok(Access::new(&self.0.ledger, bytes, mode))
    }

    pub(crate) fn access_at(&self, start: usize, count: usize, mode: AccessMode) -> Result<Access> {
        Ok(Access::new(&self.0.ledger, within(start, count, self.len())?.into(), mode))
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        match &self.0.backing {
            Backing::Block(block) => block.start(),
            Backing::Vec(vec) => vec.start.0.cast(),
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

    /// Keeps the memory alive.
    #[inline]
    pub fn owner(&self) -> Owner {
        self.0.owner(match &self.0.backing {
            Backing::Block(block) => block.capacity,
            Backing::Vec(_) => self.len(),
        })
    }

    /// Frees the memory now if nothing else holds it, and reports the driver's error. For a pinned
    /// `Vec` this waits for the device, and other threads' launches wait for it.
    pub fn close(self) -> Result<Closed> {
        self.0.close()
    }
}
