//! Copies to another context's device memory.
#![allow(unsafe_code)]

use cuda_sys::{CUdeviceptr, CUresult, Driver};

use super::Context;
use crate::base::error::{Error, Result};

impl Context {
    /// Lets this context, which is current, reach the memory of `peer` if their devices can. That
    /// lasts, since other libraries may come to depend on it.
    fn reach_peer(&self, driver: &Driver, peer: &Self) -> Result<()> {
        let mut can_access = 0;
        if self.device() != peer.device() {
            // SAFETY: the place is valid.
            unsafe { driver.cuDeviceCanAccessPeer(&mut can_access, self.device(), peer.device()) }?;
        }
        if can_access == 0 {
            return Ok(());
        }
        // SAFETY: `peer` holds its context.
        if let Err(error) = unsafe { driver.cuCtxEnablePeerAccess(peer.as_raw(), 0) } {
            match Error::from(error) {
                error if error.code() == Some(CUresult::CUDA_ERROR_TOO_MANY_PEERS) => return Ok(()),
                error if error.code() == Some(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => {
                }
                error => return Err(error),
            }
        }
        // That does not cover pools.
        peer.pool().open_to(driver, self.device())
    }

    /// Copies `len` bytes and waits for that. Unless the devices are peers, the driver takes them
    /// through the host.
    ///
    /// # Safety
    /// `from` is device memory of this context and `to` of `peer`, which has the same driver. Both
    /// have `len` bytes, and do not overlap.
    #[doc(hidden)]
    pub unsafe fn copy_to_peer(
        &self,
        from: CUdeviceptr,
        peer: &Self,
        to: CUdeviceptr,
        len: usize,
    ) -> Result<()> {
        self.enter_relaxed(|driver| self.reach_peer(driver, peer))?;
        // SAFETY: the caller's promise, and the copy is waited for.
        self.on_side_stream(|driver, stream| unsafe {
            driver.cuMemcpyPeerAsync(to, peer.as_raw(), from, self.as_raw(), len, stream)
        })
    }
}
