//! What only pinned buffers do.

use bytemuck::Pod;
use cuda_handles::{PinnedMemory, ReadGuard, Result, WriteGuard};

use super::Buffer;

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
    /// Waits for the queued work that writes these elements.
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
