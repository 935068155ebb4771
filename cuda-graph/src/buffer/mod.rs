//! Typed buffers, on the device or pinned.

mod device;
mod memory;
mod pinned;

use std::{
    any::type_name,
    fmt,
    marker::PhantomData,
    ops::{Bound, Range, RangeBounds},
};

use bytemuck::Pod;
use cuda_handles::{ALIGNMENT, Error, ErrorKind, Owner, Result, sys::CUdeviceptr};

pub(crate) use self::memory::Place;
pub use self::{device::DeviceBuffer, memory::Memory, pinned::PinnedBuffer};
use crate::{builtin::SCRATCH_BYTES, context::Context};

/// A run of elements in memory of kind `M`: see [`DeviceBuffer`] and [`PinnedBuffer`].
///
/// Clones and slices are cheap, and share the memory. It is released when all of them, and all
/// graphs and queued work that use it, are gone.
pub struct Buffer<T, M> {
    memory: M,
    /// Whole elements, within the memory.
    bytes: Range<usize>,
    context: Context,
    element: PhantomData<fn() -> T>,
}

/// The size of `len` elements.
fn byte_len<T>(len: usize) -> Result<usize> {
    let invalid = |cause: &str| {
        Error::new(ErrorKind::InvalidArgument, cause)
            .attempting(format_args!("make a buffer of {len} `{}`", type_name::<T>()))
    };
    if size_of::<T>() == 0 {
        return Err(invalid("the type has no size"));
    }
    if align_of::<T>() > ALIGNMENT {
        return Err(invalid(&format!("the type's alignment is more than {ALIGNMENT} bytes")));
    }
    len.checked_mul(size_of::<T>()).ok_or_else(|| invalid("its size in bytes overflows"))
}

/// Refuses a copy between different numbers of elements.
pub(crate) fn check_lengths(source: usize, destination: usize) -> Result<()> {
    if source == destination {
        return Ok(());
    }
    let cause = format!("the source has {source} elements and the destination {destination}");
    Err(Error::new(ErrorKind::InvalidArgument, cause))
}

impl<T: Pod, M: Memory> Buffer<T, M> {
    /// `len` elements whose bytes are zero. The buffer is ready for any stream.
    pub fn zeroed(context: &Context, len: usize) -> Result<Self> {
        Self::allocate(context, len, |bytes| M::zeroed(context.handle(), bytes))
    }

    /// A copy of `elements`. The buffer is ready for any stream.
    pub fn from_slice(context: &Context, elements: &[T]) -> Result<Self> {
        Self::allocate(context, elements.len(), |_| {
            M::from_bytes(context.handle(), bytemuck::cast_slice(elements))
        })
    }

    fn allocate(
        context: &Context,
        len: usize,
        allocate: impl FnOnce(usize) -> Result<M>,
    ) -> Result<Self> {
        let bytes = byte_len::<T>(len)?;
        let memory = allocate(bytes)?;
        Ok(Self { memory, bytes: 0..bytes, context: context.clone(), element: PhantomData })
    }

    /// A buffer for some of these elements. Pinned slices that do not overlap are guarded apart.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len() as u128,
        };
        if start > end || end > self.len() as u128 {
            let message = format!("cannot slice {start}..{end} of a buffer of {}", self.len());
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let byte = |index: u128| self.bytes.start + index as usize * size_of::<T>();
        Ok(Self { bytes: byte(start)..byte(end), ..self.clone() })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The first element's address on the device. It keeps nothing alive: a launch that gets it by
    /// other means than an argument declares the buffer with [`Launch::reads`] or
    /// [`Launch::writes`].
    ///
    /// [`Launch::reads`]: crate::Launch::reads
    /// [`Launch::writes`]: crate::Launch::writes
    #[inline]
    pub fn address(&self) -> CUdeviceptr {
        self.memory.address() + self.bytes.start as u64
    }

    /// Keeps the whole allocation alive.
    #[inline]
    pub fn owner(&self) -> Owner {
        self.memory.owner()
    }

    /// The context that the buffer belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn memory(&self) -> &M {
        &self.memory
    }

    pub(crate) fn bytes(&self) -> Range<usize> {
        self.bytes.clone()
    }

    /// The driver has no node that does nothing and can later do something. So an operation on an
    /// empty buffer runs on this instead: the context's scratch memory of the same kind.
    pub(crate) fn scratch(context: &Context) -> Result<Self> {
        Self::allocate(context, SCRATCH_BYTES / size_of::<T>(), |_| {
            M::scratch(context.builtins(), context.handle())
        })
    }
}

impl<T, M: Memory> Clone for Buffer<T, M> {
    fn clone(&self) -> Self {
        let (memory, context) = (self.memory.clone(), self.context.clone());
        Self { memory, bytes: self.bytes.clone(), context, element: PhantomData }
    }
}

impl<T: Pod, M: Memory> fmt::Debug for Buffer<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}; {}] in {} at {:#x}", type_name::<T>(), self.len(), M::PLACE, self.address())
    }
}
