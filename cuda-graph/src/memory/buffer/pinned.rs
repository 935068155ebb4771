//! What only pinned buffers do.

use std::mem;

use bytemuck::Pod;
use cuda_handles::{PinnedMemory, ReadGuard, Result, WriteGuard};

use super::Buffer;
use crate::device::context::Context;

/// A [`Buffer`] in page-locked host memory, which the device copies at the link's speed and
/// kernels can use directly.
///
/// The host reaches it through guards. A guard waits for the queued work that conflicts with it,
/// and while it is held, conflicting work and conflicting guards are refused with
/// [`Guarded`](crate::ErrorKind::Guarded).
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
pub type PinnedBuffer<T> = Buffer<T, PinnedMemory>;

impl<T: Pod> PinnedBuffer<T> {
    /// Takes the elements of `vec`, and pins them where they lie, so that every view of them goes by the
    /// device's own copies. If it fails, `vec` keeps them.
    pub fn pin(context: &Context, vec: &mut Vec<T>) -> Result<Self>
    where
        T: Send + Sync,
    {
        Self::allocate(context, vec.len(), |_| PinnedMemory::pin(context.handle(), vec))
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

    /// Waits for the queued work that writes these elements. Once the [address](Self::address) has been taken, every
    /// guard also waits for the work that may have been given it.
    pub fn read(&self) -> Result<ReadGuard<'_, T>> {
        self.memory.read(self.bytes())
    }

    /// Waits for the queued work that reads or writes these elements.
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
