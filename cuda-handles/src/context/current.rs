//! The calling thread's driver state, changed for the length of a call and then put back.
#![allow(unsafe_code)]

use std::ptr;

use cuda_sys::{CUcontext, CUstreamCaptureMode, Driver};

use crate::base::{error::Result, this_thread};

/// Runs `call` with `context` current.
///
/// # Safety
/// `context` is a live context of `driver`.
#[inline(always)]
pub(super) unsafe fn with_context<T>(
    driver: &Driver,
    context: CUcontext,
    call: impl FnOnce(&Driver) -> Result<T>,
) -> Result<T> {
    this_thread::may_call_driver()?;
    let mut current = ptr::null_mut();
    // SAFETY: `current` is a valid place, and the caller vouches for the context.
    unsafe {
        driver.cuCtxGetCurrent(&mut current)?;
        if current != context {
            driver.cuCtxPushCurrent(context)?;
        }
    }
    scopeguard::defer! {
        if current != context {
            // SAFETY: this pops what was pushed above. What `call` did stands even if it fails.
            let _ = unsafe { driver.cuCtxPopCurrent(&mut ptr::null_mut()) };
        }
    }
    call(driver)
}

/// Puts the thread in relaxed capture mode, in which allocating, freeing and waiting do not
/// invalidate anyone's capture. Returns the mode that it was in.
pub(super) fn relax(driver: &Driver) -> Result<CUstreamCaptureMode> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` is a valid place that holds a valid mode.
    unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
    Ok(mode)
}

/// Runs `call` in relaxed capture mode.
pub(super) fn relaxed<T>(driver: &Driver, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
    let _restore = scopeguard::guard(relax(driver)?, |mut mode| {
        // SAFETY: as in `relax`.
        let _ = unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut mode) };
    });
    call(driver)
}
