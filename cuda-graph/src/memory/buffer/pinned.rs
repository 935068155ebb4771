//! What only pinned buffers do.
#![allow(unsafe_code)]

use std::{
    mem,
    ops::{Deref, DerefMut},
};

use bytemuck::Pod;
use cuda_handles::{Custody, PinnedMemory, ReadGuard, Result, WriteGuard};

use super::{Buffer, byte_len, raw_byte_len};
use crate::device::context::Context;

/// A [`Buffer`] in page-locked host memory, which the device copies at the link's speed and
/// kernels can use directly. It is mapped for its own context's device only.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let input = PinnedBuffer::<u32>::zeroed(&context, 1)?;
/// let log = DeviceBuffer::<u32>::zeroed(&context, 3)?;
/// for step in 0..3 {
///     input.write()?[0] = 10 * step as u32; // waits for the upload before
///     stream.submit(Transfer::new(&input, &log.slice(step..=step)?)?)?;
/// }
/// assert_eq!(log.to_vec()?, [0, 10, 20]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Guards
///
/// The device may be using the memory, so the host gets references to it only through guards.
/// [`read`](Buffer::read) waits for the queued work that writes those elements, and
/// [`write`](Buffer::write) for all that uses them. The `try_` forms do not wait. On
/// [lent memory](Buffer#lent-memory) all four follow more work, and a `try_` form can take 0.2 ms to
/// ask about it.
///
/// While a guard is held or waited for, conflicting work and conflicting guards are refused with
/// [`Guarded`](crate::ErrorKind::Guarded). Slices and strided views that have no byte in common are
/// guarded apart. A launch conflicts only through the operands that it has now, and not through those
/// that an update has replaced.
///
/// A [host callback](crate::HostCall) gets no references. It copies in and out of the buffers that
/// it has declared.
///
/// # Pinning memory where it lies
///
/// [`zeroed`](Buffer::zeroed) and [`from_slice`](Buffer::from_slice) allocate new pinned memory.
/// Memory that the program has already can be pinned without a copy:
///
/// | The memory is | Use |
/// |---|---|
/// | a `Vec` | [`pin`](Buffer::pin), and [`unpin`](Buffer::unpin) to get it back |
/// | a mapped file, or any other owner of a slice | [`pin_read_only`](Buffer::pin_read_only) or [`pin_writable`](Buffer::pin_writable) |
/// | pinned already, by another library | the unsafe `from_raw` |
/// | borrowed | [`pin_scope`](crate::transfer::pin_scope), which gives views for copies, and no buffer for a graph or a kernel |
///
/// The driver waits for the whole device when it unpins memory. A drop never waits, so the library
/// releases such a buffer later: when the context is idle, or when the
/// [memory budget](Context::set_memory_budget) calls for it.
///
/// # Each byte is pinned once
///
/// A range that shares a byte with one that is pinned already is refused.
///
/// The same goes for memory that a graph reads through
/// [`Change::pageable_source`](crate::Change::pageable_source) or
/// [`Foreign::reads_pageable`](crate::Foreign::reads_pageable). It cannot be pinned while the graph
/// or an executable has it, and those calls refuse memory that is pinned.
///
/// Memory that is pinned in part can still be copied whole by this library. The driver refuses such a
/// copy from other libraries.
pub type PinnedBuffer<T> = Buffer<T, PinnedMemory>;

impl<T: Pod> PinnedBuffer<T> {
    /// Takes the elements of `vec` and pins them where they lie, so that the device can copy them by
    /// itself. [`unpin`](Self::unpin) gives them back.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let mut pinned = PinnedBuffer::pin(&context, &mut vec![0u32; 2])?;
    /// stream.submit(Fill::new(&pinned, 7)?)?;
    /// assert_eq!(pinned.unpin()?, [7, 7]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If the driver cannot pin the memory. Then `vec` keeps its elements.
    pub fn pin(context: &Context, vec: &mut Vec<T>) -> Result<Self>
    where
        T: Send + Sync,
    {
        Self::allocate(context, vec.len(), |_| PinnedMemory::pin(context.handle(), vec))
    }

    /// Pins the elements of `owner` where they lie. It can be a mapped file such as `memmap2`'s `Mmap`,
    /// an `Arc<[T]>`, or anything else that dereferences to a slice. Copies, kernels and guards that
    /// would write the buffer are refused.
    ///
    /// The owner is dropped on the cleanup thread once the memory has been released, or if this fails.
    ///
    /// ```
    /// # use cuda_graph::{*, transfer::*};
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let table: std::sync::Arc<[u32]> = [1, 2, 3].into();
    /// let pinned = PinnedBuffer::pin_read_only(&context, table.clone())?;
    /// let on_device = DeviceBuffer::zeroed(&context, 3)?;
    /// copy(&pinned, &on_device, Some(&stream))?;
    /// assert_eq!(on_device.to_vec()?, *table);
    /// assert!(copy(&on_device, &pinned, Some(&stream)).is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Mapped files
    ///
    /// Pinning reads the whole range into memory and keeps it there. To copy a tensor out of the file's
    /// bytes, [`reinterpret`](crate::transfer::View::reinterpret) a view of a slice of the buffer.
    ///
    /// For pages that cannot be written, the library's first call to the driver fails, which
    /// compute-sanitizer reports. On Linux the library then turns off huge pages for them, because the
    /// driver can hang on those.
    ///
    /// # Errors
    /// If some of the memory is [pinned already](crate::PinnedBuffer#each-byte-is-pinned-once), or the
    /// system does not pin its kind.
    pub fn pin_read_only(
        context: &Context,
        owner: impl Deref<Target = [T]> + Send + 'static,
    ) -> Result<Self> {
        byte_len::<T>(0)?;
        PinnedMemory::pin_read_only(context.handle(), owner)
            .map(|memory| Self::whole(memory, context))
    }

    /// As [`pin_read_only`](Self::pin_read_only), for an owner whose elements can be written, such as
    /// `memmap2`'s `MmapMut`.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let pinned = PinnedBuffer::pin_writable(&context, Box::<[u32]>::from([0; 2]))?;
    /// stream.submit(Fill::new(&pinned, 7)?)?;
    /// assert_eq!(*pinned.read()?, [7, 7]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn pin_writable(
        context: &Context,
        owner: impl DerefMut<Target = [T]> + Send + 'static,
    ) -> Result<Self> {
        byte_len::<T>(0)?;
        PinnedMemory::pin_writable(context.handle(), owner)
            .map(|memory| Self::whole(memory, context))
    }

    /// `len` elements of another library's pinned memory. It is a buffer like any other, except
    /// that it is [lent](Buffer#lent-memory), so its guards also follow that library's work.
    ///
    /// With [`Custody::Borrowed`], the buffer holds the owner for as long as any work uses the block.
    /// With [`Custody::Adopted`], it frees the block.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// let mut block = std::ptr::null_mut();
    /// context.handle().enter(|driver| Ok(unsafe { driver.cuMemHostAlloc(&mut block, 8, 0) }?))?;
    /// // SAFETY: the block has two words, which are initialized, and nothing else has it.
    /// let pinned = unsafe {
    ///     block.cast::<[u32; 2]>().write([1, 2]);
    ///     PinnedBuffer::<u32>::from_raw(&context, block.cast(), 2, Custody::Adopted(()))
    /// }?;
    /// assert_eq!(*pinned.read()?, [1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If `start` is not aligned for `T` or the driver says that the range is not pinned, and as for
    /// [`PinnedMemory::from_raw`].
    ///
    /// # Safety
    /// The elements are initialized and can be written. Guards know nothing of the host's other ways to them, such
    /// as a second buffer from this call, so none of those is used in conflict with a guard or with queued work. If they
    /// are borrowed, they stay pinned as long as the owner lives. If they are adopted, they come from `cuMemHostAlloc`,
    /// and nothing else frees them or uses them afterwards.
    pub unsafe fn from_raw(
        context: &Context,
        start: *mut T,
        len: usize,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        let (bytes, custody) = raw_byte_len::<T, _>(context, start.addr() as u64, len, custody)?;
        // SAFETY: the caller's promise.
        let memory =
            unsafe { PinnedMemory::from_raw(context.handle(), start.cast(), bytes, custody) };
        memory.map(|memory| Self::whole(memory, context))
    }

    fn whole(memory: PinnedMemory, context: &Context) -> Self {
        let bytes = 0..memory.len();
        Self::of(memory, bytes, context)
    }

    /// Gives back the whole `Vec` of [`pin`](Self::pin), and leaves this buffer empty. It waits for the
    /// device.
    ///
    /// # Errors
    /// If the memory is no `Vec`, or another buffer, a view or a graph holds it. This is then as it was.
    pub fn unpin(&mut self) -> Result<Vec<T>> {
        drop(self.memory.write::<u8>(0..self.memory.len())?);
        let scratch = self.context.builtins().pinned_scratch(self.context.handle())?.clone();
        match mem::replace(&mut self.memory, scratch).unpin() {
            Ok(vec) => {
                self.bytes = 0..0;
                Ok(vec)
            }
            Err((memory, error)) => {
                self.memory = memory;
                Err(error)
            }
        }
    }

    /// Gives shared access to the elements, once the queued work that writes them has finished. If the
    /// memory is [lent](Buffer#lent-memory), every guard also waits for the work that may know it.
    ///
    /// # Errors
    /// [`Guarded`](crate::ErrorKind::Guarded) if a conflicting guard exists. Also a device fault, or a
    /// failure of a host callback before that work that no wait has reported yet.
    pub fn read(&self) -> Result<ReadGuard<'_, T>> {
        self.memory.read(self.bytes())
    }

    /// Gives exclusive access to the elements, once the queued work that reads or writes them has
    /// finished.
    ///
    /// # Errors
    /// If the memory was pinned [read-only](Self::pin_read_only), and as for [`read`](Self::read).
    pub fn write(&self) -> Result<WriteGuard<'_, T>> {
        self.memory.write(self.bytes())
    }

    /// As [`read`](Self::read), but gives `None` where that would wait.
    pub fn try_read(&self) -> Result<Option<ReadGuard<'_, T>>> {
        self.memory.try_read(self.bytes())
    }

    /// As [`write`](Self::write), but gives `None` where that would wait.
    pub fn try_write(&self) -> Result<Option<WriteGuard<'_, T>>> {
        self.memory.try_write(self.bytes())
    }
}
