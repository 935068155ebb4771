//! The library's own streams.
//!
//! Work that a caller waits for at once has one to itself, which does not take turns with the
//! default stream. So that work waits for no other, and holds up none.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use cuda_sys::{CUDA_MEMCPY3D, CUdeviceptr, CUmemorytype, CUstream, CUstream_flags, Driver};
use scopeguard::{ScopeGuard, guard};

use super::Context;
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        sync::lock,
    },
    ownership::handle::Raw,
    stream::Fence,
};

/// A driver that fails a wait this often has shut down.
const TRIES: u32 = 16;

/// Up to this size, new memory gets its first contents through [`Context::store_small`].
pub(crate) const SMALL_BYTES: usize = 255 << 10;

/// Between the two rows of such a copy, so that the driver does not take them for one.
const GAP: usize = 256;

/// For a caller that lets go of what the work uses whatever comes of `attempt`. Only a fault or a
/// driver that has shut down is taken for an answer.
#[inline]
pub(crate) fn insist(mut attempt: impl FnMut() -> Result<()>) -> Result<()> {
    for _ in 1..TRIES {
        match attempt() {
            Err(error) if error.kind() != ErrorKind::DeviceFault => {}
            outcome => return outcome,
        }
    }
    attempt()
}

impl Context {
    /// Has `enqueue` put work on a stream of the library's, and waits for it. It waits even if
    /// `enqueue` fails or panics, because nothing holds the memory that the work has borrowed.
    #[doc(hidden)]
    #[inline]
    pub fn on_side_stream(
        &self,
        enqueue: impl FnOnce(&Driver, CUstream) -> Result<(), cuda_sys::Error>,
    ) -> Result<()> {
        self.enter_relaxed(|driver| {
            let mut raw = lock(&self.0.side_streams).pop().map_or(ptr::null_mut(), |side| side.0);
            if raw.is_null() {
                // SAFETY: `raw` is a valid place.
                unsafe {
                    driver.cuStreamCreate(&mut raw, CUstream_flags::CU_STREAM_NON_BLOCKING.0)
                }?;
            }
            scopeguard::defer!(lock(&self.0.side_streams).push(Raw(raw)));
            // SAFETY: the stream is out of the list, so nothing else uses or destroys it.
            let wait = || insist(|| Ok(unsafe { driver.cuStreamSynchronize(raw) }?));
            let unwinding = guard((), |()| drop(wait()));
            let queued = enqueue(driver, raw).map_err(Error::from);
            ScopeGuard::into_inner(unwinding);
            queued.and(wait()).inspect_err(|error| self.note_fault(error))
        })
    }

    /// An event behind the default stream's work. It is recorded on a blocking stream, because on
    /// the default stream itself it would make all blocking streams wait for each other, and spoil
    /// the capture of any.
    pub(crate) fn fence_default_stream(&self) -> Result<Arc<Fence>> {
        let record = |driver: &Driver| {
            let kept = &mut *lock(&self.0.blocking_stream);
            if kept.is_empty() {
                let mut raw = ptr::null_mut();
                // SAFETY: `raw` is a valid place.
                unsafe { driver.cuStreamCreate(&mut raw, CUstream_flags::CU_STREAM_DEFAULT.0) }?;
                kept.push(Raw(raw));
            }
            // SAFETY: the stream is not destroyed while its list is locked.
            unsafe { Fence::record(driver, self, kept[0].0) }
        };
        self.enter_relaxed(record).inspect_err(|error| self.note_fault(error))
    }

    /// Gives `len` bytes of device memory these contents, or zeros.
    ///
    /// A fill or a short linear copy takes a turn among the kernels of all streams, which share a
    /// few queues. A pitched copy from pinned memory goes straight to a copy engine. So this copies
    /// two rows.
    ///
    /// # Safety
    /// `address` has `len` bytes, which nothing else uses. So has `contents`, and they are at least
    /// 2 and at most [`SMALL_BYTES`].
    pub(crate) unsafe fn store_small(
        &self,
        address: CUdeviceptr,
        len: usize,
        contents: Option<&[u8]>,
    ) -> Result<()> {
        let (width, pitch) = (len / 2, len / 2 + GAP);
        // An odd length takes a second copy, one byte further on.
        let (block, shifts) = (self.take_block(SMALL_BYTES + 2 * GAP)?, 0..=len % 2);
        for (row, from) in [(0, 0), (pitch, width)] {
            let count = width + shifts.end();
            // SAFETY: the block has room for both rows, and the caller vouches for the contents.
            unsafe {
                let row = block.start().add(row);
                match contents {
                    Some(bytes) => row.copy_from_nonoverlapping(bytes[from..].as_ptr(), count),
                    None => row.write_bytes(0, count),
                }
            }
        }
        let copy = |shift: usize| CUDA_MEMCPY3D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: block.start().wrapping_add(shift).cast(),
            srcPitch: pitch,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstDevice: address + shift as u64,
            dstPitch: width,
            WidthInBytes: width,
            Height: 2,
            Depth: 1,
            ..Default::default()
        };
        let stored = self.on_side_stream(|driver, stream| {
            // SAFETY: the rows lie within the block and the caller's memory, and the copy is waited
            // for.
            shifts
                .into_iter()
                .try_for_each(|shift| unsafe { driver.cuMemcpy3DAsync(&copy(shift), stream) })
        });
        stored.and(self.give_back_block(block))
    }
}
