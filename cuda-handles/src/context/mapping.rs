//! Pinned memory as the driver hands it out.
//!
//! Memory from `cuMemCreate` comes and goes without stalling other threads. Where a system has none
//! of that, it comes from `cuMemHostAlloc`, whose release waits for the device.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr};

use cuda_sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUdevice, CUdevice_attribute as Attribute,
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationProp, CUmemAllocationType, CUmemLocation,
    CUmemLocationType, Driver, Version,
};
use scopeguard::{ScopeGuard, guard};

use super::{Context, pile::Release};
use crate::{base::error::Result, ownership::handle::Raw};

/// A mapping's size is a multiple of this.
pub(super) const GRANULE: usize = 2 << 20;

/// Its methods need the context to be current. If it is dropped, the memory is leaked.
pub(super) struct Mapping {
    pub(super) start: Raw<c_void>,
    pub(super) len: usize,
    /// Whether its release waits for the device.
    pub(super) stalls: bool,
}

/// The NUMA node nearest to the device, if the driver can map memory there.
pub(super) fn host_node(driver: &Driver, device: CUdevice) -> Result<Option<i32>> {
    let ask = |attribute| {
        let mut value = 0;
        // SAFETY: `value` is a valid place, and the driver checks the attribute.
        unsafe { driver.cuDeviceGetAttribute(&mut value, attribute, device) }.map(|()| value)
    };
    let is_supported = ask(match driver.version() >= Version::new(12, 9) {
        true => Attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        false => Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    })? != 0;
    // A host without NUMA gives -1, and takes 0.
    let node =
        is_supported.then(|| ask(Attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)).transpose()?;
    Ok(node.map(|node| node.max(0)))
}

impl Mapping {
    /// `len` is a multiple of [`GRANULE`].
    pub(super) fn new(
        driver: &Driver,
        device: CUdevice,
        node: Option<i32>,
        len: usize,
    ) -> Result<Self> {
        // One node can be full, or barred to the process, while the host has room.
        if let Some(Ok(mapping)) = node.map(|node| Self::map(driver, device, node, len)) {
            return Ok(mapping);
        }
        let (mut start, flags) =
            (ptr::null_mut(), CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: `start` is a valid place.
        unsafe { driver.cuMemHostAlloc(&mut start, len, flags) }?;
        Ok(Self { start: Raw(start), len, stalls: true })
    }

    fn map(driver: &Driver, device: CUdevice, node: i32, len: usize) -> Result<Self> {
        let host =
            CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA, id: node };
        let device =
            CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device };
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = [host, device].map(|location| CUmemAccessDesc { location, flags });
        let type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        let props = CUmemAllocationProp { type_, location: host, ..Default::default() };
        let (mut handle, mut address) = (0, 0);
        // SAFETY: all places are valid, and each rollback undoes the call before it.
        unsafe {
            driver.cuMemCreate(&mut handle, len, &props, 0)?;
            let created = guard(handle, |handle| drop(driver.cuMemRelease(handle)));
            driver.cuMemAddressReserve(&mut address, len, 0, 0, 0)?;
            let reserved = guard((), |()| drop(driver.cuMemAddressFree(address, len)));
            driver.cuMemMap(address, len, 0, handle, 0)?;
            (driver.cuMemSetAccess(address, len, access.as_ptr(), access.len()))
                // A mapping keeps the memory by itself.
                .and_then(|()| driver.cuMemRelease(handle))
                .inspect_err(|_| drop(driver.cuMemUnmap(address, len)))?;
            ScopeGuard::into_inner(created);
            ScopeGuard::into_inner(reserved);
        }
        let start = Raw(ptr::with_exposed_provenance_mut(address as usize));
        Ok(Self { start, len, stalls: false })
    }

    /// # Safety
    /// Nothing uses the memory, and this has not succeeded before.
    pub(super) unsafe fn free(&self, driver: &Driver) -> Result<()> {
        let address = self.start.0.addr() as u64;
        // SAFETY: the caller promises that the memory is unused and not freed yet, and `stalls`
        // tells which call made it.
        unsafe {
            if self.stalls {
                return Ok(driver.cuMemFreeHost(self.start.0)?);
            }
            driver.cuMemUnmap(address, self.len)?;
            // The memory is gone, so this must not be tried again. A failure loses only addresses.
            let _ = driver.cuMemAddressFree(address, self.len);
        }
        Ok(())
    }
}

impl Release for Mapping {
    fn name(&self) -> &'static str {
        "pinned memory"
    }

    fn release(&mut self, context: &Context) -> Result<()> {
        // SAFETY: only an unused mapping is put off, and one that has been released is dropped.
        context.enter_relaxed(|driver| unsafe { self.free(driver) })
    }
}
