//! What only buffers on the device do.
#![allow(unsafe_code)]

use bytemuck::Pod;
use cuda_handles::{DeviceMemory, Error, ErrorKind, Result};

use super::Buffer;
use crate::context::Context;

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

    /// Downloads the elements on the default stream. This follows the work already queued on every
    /// stream but the [non-blocking](crate::Stream::non_blocking) ones, and waits for it.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = Vec::new();
        elements.try_reserve_exact(self.len()).map_err(|error| {
            Error::new(ErrorKind::OutOfMemory, error.to_string())
                .attempting(format_args!("download {} bytes", self.bytes.len()))
        })?;
        elements.resize(self.len(), T::zeroed());
        self.memory.copy_to(self.bytes.start, bytemuck::cast_slice_mut(&mut elements))?;
        Ok(elements)
    }
}
