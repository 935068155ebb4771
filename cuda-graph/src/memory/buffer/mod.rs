//! Typed buffers, on the device or pinned.

mod any;
mod device;
mod graph;
mod kind;
mod memory;
mod pinned;
mod shared;

use std::{
    any::type_name,
    fmt,
    marker::PhantomData,
    ops::{Range, RangeBounds},
};

use bytemuck::Pod;
use cuda_handles::{ALIGNMENT, Error, ErrorKind, Owner, Result, sys::CUdeviceptr};

pub use self::{
    any::AnyBuffer,
    device::DeviceBuffer,
    graph::GraphBuffer,
    kind::MemoryKind,
    memory::{Allocate, AnyMemory, GraphMemory, Memory},
    pinned::PinnedBuffer,
};
pub(crate) use self::{
    memory::{Requirement, Storage},
    shared::SharedWords,
};
use crate::{base::error::invalid, device::context::Context, strided::layout::resolve};

/// A run of elements in memory of kind `M`: see [`DeviceBuffer`], [`PinnedBuffer`],
/// [`AnyBuffer`] and [`GraphBuffer`].
///
/// Clones and slices are cheap, and share the memory. It is released when all of them, and all
/// graphs and queued work that use it, are gone.
///
/// # What the host waits for
///
/// Each operation knows the bytes that it reads and writes. So there is no need to synchronize before
/// a read: the host waits for exactly the streams that have work on those bytes, and holds up no other.
///
/// | Call | Waits for |
/// |---|---|
/// | [`to_vec`](Self::to_vec), a download, or a pinned buffer's [`read`](Self::read) | the queued writes to those bytes, on any stream |
/// | a [`copy`] or a [`Batch`] without a stream, or a pinned buffer's [`write`](Self::write) | those, and the queued reads of the bytes that it writes |
/// | [`peek`](Self::peek) | nothing, so it can watch a running loop |
///
/// The wait ends at the next mark behind that work on its stream. A completion and a recorded event
/// each leave a mark, and a graph launch has one on either side. Without a mark, the wait also covers
/// the other operations that were queued on that stream before the read.
///
/// So a copy without a stream would wait for a running loop that polls its destination. To raise a
/// flag for such a loop, copy it on a non-blocking stream of its own, or cancel the loop through its
/// [`Monitor`](crate::flow::Monitor).
///
/// # Lent memory
///
/// Device or pinned memory is *lent* if it is another library's, once its [`address`](Self::address)
/// has been taken, or once a graph or an executable that uses it has been lent to another library.
/// Work that has not declared the memory might then use it. So a read of it, or a guard on it, also
/// waits for:
///
/// - other libraries' graphs, and kernels that [`keep`](crate::Launch::keep) anything;
/// - all work on the default stream, and on the streams that were borrowed from another library or
///   lent to one;
/// - all work on the blocking streams, in the case of a guard or of a read that blocks. Those give
///   [`Capturing`](ErrorKind::Capturing) while such a stream is being captured.
///
/// The driver has no way to wait for a stream while another library captures it. So a read of lent
/// memory waits up to 2 s for such a capture of a shared stream to end, and then gives `Capturing`.
///
/// If you launch an [`Executable`](crate::Executable) on the default stream, a read of lent memory
/// makes the blocking streams wait for each other, as those launches do. That lasts until you drop
/// both the executable and that [`Stream`](crate::Stream). Keep one of the two between launches,
/// because a launch beside a read that began while neither existed can report a failure and yet run.
///
/// [`copy`]: crate::transfer::copy
/// [`Batch`]: crate::transfer::Batch
pub struct Buffer<T, M> {
    memory: M,
    /// Whole elements, within the memory.
    bytes: Range<usize>,
    context: Context,
    element: PhantomData<fn() -> T>,
}

/// The size of `len` elements.
pub(crate) fn byte_len<T>(len: usize) -> Result<usize> {
    let invalid = |cause: &str| {
        Error::new(ErrorKind::InvalidArgument, cause)
            .reporting(format_args!("make a buffer of {len} `{}`", type_name::<T>()))
    };
    if size_of::<T>() == 0 {
        return Err(invalid("the type has no size"));
    }
    if align_of::<T>() > ALIGNMENT {
        return Err(invalid(&format!("the type's alignment is more than {ALIGNMENT} bytes")));
    }
    len.checked_mul(size_of::<T>()).ok_or_else(|| invalid("its size in bytes overflows"))
}

/// The size of `len` elements at another library's `address`. If they are refused, the owner in `custody` is dropped
/// where it would have been later.
fn raw_byte_len<T, C: Send + 'static>(
    context: &Context,
    address: CUdeviceptr,
    len: usize,
    custody: C,
) -> Result<(usize, C)> {
    let error = match byte_len::<T>(len) {
        Ok(bytes) if address.is_multiple_of(align_of::<T>() as u64) => return Ok((bytes, custody)),
        Ok(_) => invalid(format!("it is not a multiple of {}", align_of::<T>()))
            .reporting(format_args!("make a buffer of `{}` at {address:#x}", type_name::<T>())),
        Err(error) => error,
    };
    drop(context.foreign_owner(custody));
    Err(error)
}

/// Refuses a copy between different numbers of elements.
pub(crate) fn check_lengths(source: usize, destination: usize) -> Result<()> {
    if source == destination {
        return Ok(());
    }
    let cause = format!("the source has {source} elements and the destination {destination}");
    Err(Error::new(ErrorKind::InvalidArgument, cause))
}

impl<T: Pod, M: Allocate> Buffer<T, M> {
    /// `len` elements whose bytes are zero. The buffer is ready for any stream.
    pub fn zeroed(context: &Context, len: usize) -> Result<Self> {
        Self::allocate(context, len, |bytes| M::zeroed(context.handle(), bytes))
    }
}

impl<T: Pod, M: Memory> Buffer<T, M> {
    pub(crate) fn allocate(
        context: &Context,
        len: usize,
        allocate: impl FnOnce(usize) -> Result<M>,
    ) -> Result<Self> {
        let bytes = byte_len::<T>(len)?;
        Ok(Self::of(allocate(bytes)?, 0..bytes, context))
    }

    /// `bytes` are whole, aligned elements of `memory`, which is of `context`.
    pub(crate) fn of(memory: M, bytes: Range<usize>, context: &Context) -> Self {
        Self { memory, bytes, context: context.clone(), element: PhantomData }
    }

    /// A buffer for some of these elements. Pinned slices that do not overlap are guarded apart.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = resolve((range.start_bound(), range.end_bound()), self.len())
            .map_err(|error| error.reporting("slice a buffer"))?;
        let byte = |index| self.bytes.start + index * size_of::<T>();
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

    /// The first element's address on the device.
    ///
    /// The address keeps nothing alive. A launch that gets it by other means than an argument must
    /// declare the buffer with [`Launch::reads`] or [`Launch::writes`].
    ///
    /// From here on the memory counts as [lent](Buffer#lent-memory), since any work might have been
    /// given the address. The host's reads of it then wait for other libraries' work too.
    ///
    /// [`Launch::reads`]: crate::Launch::reads
    /// [`Launch::writes`]: crate::Launch::writes
    #[inline]
    pub fn address(&self) -> CUdeviceptr {
        self.memory.lend();
        self.start()
    }

    /// The address, for work that declares its use of the buffer.
    #[inline]
    pub(crate) fn start(&self) -> CUdeviceptr {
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

    pub(crate) fn as_bytes(&self) -> Buffer<u8, M> {
        let Self { memory, bytes, context, .. } = self.clone();
        Buffer { memory, bytes, context, element: PhantomData }
    }

    pub(crate) fn kind(&self) -> MemoryKind {
        self.memory.kind()
    }

    pub(crate) fn memory(&self) -> &M {
        &self.memory
    }

    pub(crate) fn bytes(&self) -> Range<usize> {
        self.bytes.clone()
    }
}

impl<T, M: Memory> Clone for Buffer<T, M> {
    fn clone(&self) -> Self {
        let (memory, context) = (self.memory.clone(), self.context.clone());
        Self { memory, bytes: self.bytes.clone(), context, element: PhantomData }
    }
}

/// Buffers are equal if they are the same elements of the same memory.
impl<T: Pod, M: Memory> PartialEq for Buffer<T, M> {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes && self.memory.is_same(&other.memory)
    }
}

impl<T: Pod, M: Memory> Eq for Buffer<T, M> {}

impl<T: Pod, M: Memory> fmt::Debug for Buffer<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "[{}; {}] in {} at {:#x}",
            type_name::<T>(),
            self.len(),
            self.kind(),
            self.start()
        )
    }
}
