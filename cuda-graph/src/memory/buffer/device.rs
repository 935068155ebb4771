//! What only buffers on the device do.
#![allow(unsafe_code)]

use bytemuck::Pod;
use cuda_handles::{Custody, DeviceMemory, Result, sys::CUdeviceptr};

use super::{Buffer, raw_byte_len};
use crate::device::context::Context;

/// A [`Buffer`] in the device's memory.
///
/// ```
/// # let context = cuda_graph::Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// let buffer = cuda_graph::DeviceBuffer::from_slice(&context, &[1u32, 2, 3, 4])?;
/// assert_eq!(buffer.slice(1..3)?.to_vec()?, [2, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub type DeviceBuffer<T> = Buffer<T, DeviceMemory>;

impl<T: Pod> DeviceBuffer<T> {
    /// `len` elements of whatever was there before.
    ///
    /// # Safety
    /// Each element is written before anything reads it.
    pub unsafe fn uninit(context: &Context, len: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::allocate(context, len, |bytes| unsafe {
            DeviceMemory::uninit(context.handle(), bytes)
        })
    }

    /// `len` elements of another library's device memory. It is a buffer like any other, except that it
    /// does not count as [in use](Context::memory_in_use).
    ///
    /// Buffers of the same address and length are equal, whatever their owners. So a replay that is
    /// given a second borrowing of the same memory keeps the one that it has.
    ///
    /// # Errors
    /// If `address` is not aligned for `T`, and as for [`DeviceMemory::from_raw`].
    ///
    /// # Safety
    /// The elements are initialized, and their allocation comes before the work that this library is given
    /// for them, on whichever stream. If they are borrowed, they live as long as the owner. If they are
    /// adopted, they come from `cuMemAlloc` or a pool, and nothing else frees them or uses them afterwards.
    pub unsafe fn from_raw(
        context: &Context,
        address: CUdeviceptr,
        len: usize,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        let (bytes, custody) = raw_byte_len::<T, _>(context, address, len, custody)?;
        // SAFETY: the caller's promise.
        let memory = unsafe { DeviceMemory::from_raw(context.handle(), address, bytes, custody) }?;
        Ok(Self::of(memory, 0..bytes, context))
    }
}
