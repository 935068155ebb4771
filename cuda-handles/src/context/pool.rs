//! A context's stream-ordered memory pool, and the private stream that orders it.
#![allow(unsafe_code)]

use std::ptr;

use cuda_sys::{
    CUdevice, CUmemAllocationType, CUmemLocationType, CUmemPool_attribute, CUmemPoolHandle_st,
    CUmemPoolProps, CUstream_flags, CUstream_st, Driver,
};
use scopeguard::{ScopeGuard, guard};

use crate::{error::Result, handle::Raw};

/// Its methods need the context to be current.
pub(crate) struct Pool {
    pub(crate) raw: Raw<CUmemPoolHandle_st>,
    /// Carries only allocations, their first contents and frees, so it never waits for user work.
    pub(crate) stream: Raw<CUstream_st>,
}

impl Pool {
    pub(super) fn new(driver: &Driver, device: CUdevice) -> Result<Self> {
        let mut props = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            ..Default::default()
        };
        props.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        props.location.id = device;
        // By default a pool gives its free memory back at every wait, and maps it anew afterwards.
        let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut keep_all = u64::MAX;

        let (mut pool, mut stream) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: all places are valid, the attribute is a `u64`, and the rollback destroys a pool
        // that nobody else has seen.
        unsafe {
            driver.cuMemPoolCreate(&mut pool, &props)?;
            let pool = guard(pool, |pool| drop(driver.cuMemPoolDestroy(pool)));
            driver.cuMemPoolSetAttribute(*pool, threshold, (&raw mut keep_all).cast())?;
            driver.cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING.0)?;
            Ok(Self { raw: Raw(ScopeGuard::into_inner(pool)), stream: Raw(stream) })
        }
    }

    pub(super) fn trim(&self, driver: &Driver) -> Result<()> {
        // SAFETY: both objects live as long as `self`.
        unsafe {
            driver.cuStreamSynchronize(self.stream.0)?;
            Ok(driver.cuMemPoolTrimTo(self.raw.0, 0)?)
        }
    }

    /// # Safety
    /// The pool is not used again.
    pub(super) unsafe fn destroy(&self, driver: &Driver) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let freed = driver.cuStreamSynchronize(self.stream.0);
            let stream = driver.cuStreamDestroy(self.stream.0);
            Ok(freed.and(stream).and(driver.cuMemPoolDestroy(self.raw.0))?)
        }
    }
}
