//! The driver's own upload of ordinary host memory.
//!
//! It refuses a copy that starts in a pinned range and runs past its end, and any thread can pin a
//! part of memory that is shared. Such an upload is made again through memory of its own. A
//! download cannot meet that, since it would have the range's last byte, which whoever pinned it
//! has borrowed.
#![allow(unsafe_code)]

use std::ptr;

use cuda_sys::{CUdeviceptr, CUresult};

use crate::{
    base::error::{Error, Result},
    context::Context,
};

const PIECE_BYTES: usize = 1 << 20;

fn is_refused(error: &Error) -> bool {
    error.code() == Some(CUresult::CUDA_ERROR_INVALID_VALUE)
}

impl Context {
    /// Copies `len` bytes to the device, behind no other work, and waits for that.
    ///
    /// # Safety
    /// Both sides have that many bytes, and nothing writes the host's.
    #[doc(hidden)]
    pub unsafe fn upload(&self, to: CUdeviceptr, from: *const u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise, of the whole or a piece, and the copy is waited for.
        let copy = |to, from: *const u8, len| unsafe {
            self.on_side_stream(|driver, stream| {
                driver.cuMemcpyHtoDAsync(to, from.cast(), len, stream)
            })
        };
        match copy(to, from, len) {
            Err(error) if is_refused(&error) => (0..len).step_by(PIECE_BYTES).try_for_each(|at| {
                let count = PIECE_BYTES.min(len - at);
                // SAFETY: the piece lies within the host's bytes.
                let piece = unsafe { &*ptr::slice_from_raw_parts(from.add(at), count) }.to_vec();
                copy(to + at as u64, piece.as_ptr(), count)
            }),
            outcome => outcome,
        }
    }
}
