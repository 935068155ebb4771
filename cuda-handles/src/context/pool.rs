//! A context's stream-ordered memory pool, and the private stream that orders it.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use cuda_sys::{
    CUdevice, CUdevice_attribute, CUdeviceptr, CUmemAccess_flags, CUmemAccessDesc,
    CUmemAllocationType, CUmemLocationType, CUmemPool_attribute as Attribute, CUmemPoolHandle_st,
    CUmemPoolProps, CUstream_flags, CUstream_st, Driver,
};
use scopeguard::{ScopeGuard, guard};

use super::insist;
use crate::{
    base::error::{ErrorKind, Result, recoverably},
    ownership::handle::Raw,
};

/// Its methods need the context to be current.
#[derive(Default)]
pub(crate) struct Pool {
    /// `None` on a device that has no pools. The stream carries only allocations and frees, which
    /// take no turn on the device.
    raw: Option<(Raw<CUmemPoolHandle_st>, Raw<CUstream_st>)>,
    /// The bytes that were freed since the pool was last trimmed.
    freed: AtomicUsize,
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
        let (threshold, mut keep_all) = (Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        let has_pools = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;

        let (mut is_supported, mut pool, mut stream) = (0, ptr::null_mut(), ptr::null_mut());
        // SAFETY: all places are valid, the attribute is a `u64`, and the rollback destroys a pool
        // that nobody else has seen.
        unsafe {
            driver.cuDeviceGetAttribute(&mut is_supported, has_pools, device)?;
            if is_supported == 0 {
                return Ok(Self::default());
            }
            driver.cuMemPoolCreate(&mut pool, &props)?;
            let pool = guard(pool, |pool| drop(driver.cuMemPoolDestroy(pool)));
            driver.cuMemPoolSetAttribute(*pool, threshold, (&raw mut keep_all).cast())?;
            driver.cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING.0)?;
            let raw = Some((Raw(ScopeGuard::into_inner(pool)), Raw(stream)));
            Ok(Self { raw, ..Self::default() })
        }
    }

    pub(crate) fn exists(&self) -> bool {
        self.raw.is_some()
    }

    /// The memory is ready for any stream. Without a pool it comes from `cuMemAlloc`.
    pub(crate) fn allocate(&self, driver: &Driver, len: usize) -> Result<CUdeviceptr> {
        let address = self.order(driver, len)?;
        // SAFETY: nobody else has seen the memory.
        self.settle(driver).inspect_err(|_| drop(unsafe { self.free(driver, address) }))?;
        Ok(address)
    }

    /// As [`allocate`](Self::allocate), but the memory can only be freed until the pool has
    /// [settled](Self::settle).
    pub(crate) fn order(&self, driver: &Driver, len: usize) -> Result<CUdeviceptr> {
        let mut address = 0;
        // SAFETY: the place is valid, and both objects live as long as `self`.
        unsafe {
            match &self.raw {
                Some((pool, stream)) => {
                    driver.cuMemAllocFromPoolAsync(&mut address, len, pool.0, stream.0)
                }
                None => driver.cuMemAlloc(&mut address, len),
            }
        }?;
        Ok(address)
    }

    /// Waits for the allocations and frees so far.
    pub(crate) fn settle(&self, driver: &Driver) -> Result<()> {
        let Some((_, stream)) = &self.raw else { return Ok(()) };
        // SAFETY: the stream lives as long as `self`.
        Ok(unsafe { driver.cuStreamSynchronize(stream.0) }?)
    }

    /// Has `len` bytes mapped in one call, for allocations that follow, each of which would map
    /// only 32 MiB more. It ignores a shortage, which they then report.
    pub(crate) fn grow(&self, driver: &Driver, len: usize) -> Result<()> {
        match self.exists().then(|| recoverably(|| self.order(driver, len))) {
            // SAFETY: nobody else has seen the memory.
            Some(Ok(address)) => insist(|| Ok(unsafe { self.free(driver, address) }?)),
            Some(Err(error)) if error.kind() != ErrorKind::OutOfMemory => Err(error),
            _ => Ok(()),
        }
    }

    /// Lets another device, which is a peer, read and write its memory.
    pub(super) fn open_to(&self, driver: &Driver, device: CUdevice) -> Result<()> {
        let Some((pool, _)) = &self.raw else { return Ok(()) };
        let mut access = CUmemAccessDesc::default();
        access.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        access.location.id = device;
        // SAFETY: the places are valid, and the pool lives as long as `self`.
        unsafe {
            driver.cuMemPoolGetAccess(&mut access.flags, pool.0, &mut access.location)?;
            if access.flags != CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE {
                access.flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
                driver.cuMemPoolSetAccess(pool.0, &access, 1)?;
            }
        }
        Ok(())
    }

    /// Without a pool this waits for the device.
    ///
    /// # Safety
    /// `address` is from `cuMemAlloc` or a pool, and nothing uses or frees it again.
    pub(crate) unsafe fn free(
        &self,
        driver: &Driver,
        address: CUdeviceptr,
    ) -> Result<(), cuda_sys::Error> {
        // SAFETY: the caller's promise, and the stream lives as long as `self`.
        unsafe {
            match &self.raw {
                Some((_, stream)) => driver.cuMemFreeAsync(address, stream.0),
                None => driver.cuMemFree(address),
            }
        }
    }

    /// Notes that `len` bytes have come back, and keeps the free memory within `limit`.
    pub(crate) fn limit(&self, driver: &Driver, len: usize, limit: usize) -> Result<()> {
        if self.freed.fetch_add(len, Relaxed) + len < limit / 4 {
            return Ok(());
        }
        self.trim(driver, limit - limit / 4)
    }

    fn attribute(&self, driver: &Driver, attribute: Attribute) -> Result<usize> {
        let mut bytes = 0u64;
        if let Some((pool, _)) = &self.raw {
            // SAFETY: the pool lives as long as `self`, and each attribute that is asked for is a
            // `u64`.
            unsafe { driver.cuMemPoolGetAttribute(pool.0, attribute, (&raw mut bytes).cast()) }?;
        }
        Ok(bytes as usize)
    }

    pub(super) fn free_bytes(&self, driver: &Driver) -> Result<usize> {
        let used = self.attribute(driver, Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        let reserved = self.attribute(driver, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        Ok(reserved.saturating_sub(used))
    }

    /// Gives back all but `keep` bytes of the free memory. That waits for no other work.
    pub(super) fn trim(&self, driver: &Driver, keep: usize) -> Result<()> {
        let Some((pool, _)) = &self.raw else { return Ok(()) };
        self.freed.store(0, Relaxed);
        self.settle(driver)?;
        let used = self.attribute(driver, Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        // SAFETY: the pool lives as long as `self`.
        Ok(unsafe { driver.cuMemPoolTrimTo(pool.0, used.saturating_add(keep)) }?)
    }

    /// # Safety
    /// The pool is not used again.
    pub(super) unsafe fn destroy(&self, driver: &Driver) -> Result<()> {
        let Some((pool, stream)) = &self.raw else { return Ok(()) };
        let settled = self.settle(driver);
        // SAFETY: the caller promises that neither object is used again.
        let destroyed =
            unsafe { driver.cuStreamDestroy(stream.0).and(driver.cuMemPoolDestroy(pool.0)) };
        settled.and(destroyed.map_err(Into::into))
    }
}
