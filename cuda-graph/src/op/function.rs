//! A kernel of any library, by the driver's handle, and what the driver knows of it.
#![allow(unsafe_code)]

use std::{ffi::CStr, ptr};

use cuda_handles::{
    Context, Function, GridWait, ParamInfo, Result, TwinId,
    sys::{CUdevice_attribute, CUfunction, CUfunction_attribute as Attribute, Driver},
};

use crate::base::grid::{BlockLimits, Dim3, Grid};

/// It keeps nothing alive. Each `unsafe` method asks that the kernel is alive and of `context`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawFunction(
    pub(crate) CUfunction,
    pub(crate) GridWait,
    pub(crate) Option<TwinId>,
);

// SAFETY: the driver's functions are not tied to a thread.
unsafe impl Send for RawFunction {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawFunction {}

impl RawFunction {
    #[inline]
    pub(crate) fn of(function: &Function) -> Self {
        Self(function.as_raw(), function.grid_wait(), function.twin_id())
    }

    #[inline]
    pub(crate) fn wait(self) -> GridWait {
        self.1
    }

    pub(crate) unsafe fn name(self, context: &Context) -> Result<String> {
        context.enter(|driver| {
            let mut name = ptr::null();
            // SAFETY: the caller's promise, and the name is a C string that lives as long.
            unsafe {
                driver.cuFuncGetName(&mut name, self.0)?;
                Ok(CStr::from_ptr(name).to_string_lossy().into_owned())
            }
        })
    }

    /// The parameters that packed arguments of this many bytes reach.
    pub(crate) unsafe fn params(self, context: &Context, bytes: usize) -> Result<Vec<ParamInfo>> {
        // SAFETY: the caller's promise.
        context.enter(|driver| unsafe { ParamInfo::within(driver, self.0, bytes) })
    }

    unsafe fn attribute(self, driver: &Driver, attribute: Attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the caller's promise, and `value` is a valid place.
        unsafe { driver.cuFuncGetAttribute(&mut value, attribute, self.0) }?;
        Ok(value.unsigned_abs())
    }

    pub(crate) unsafe fn limits(self, context: &Context) -> Result<BlockLimits> {
        context.enter(|driver| {
            // SAFETY: the caller's promise.
            let get = |attribute| unsafe { self.attribute(driver, attribute) };
            Ok(BlockLimits {
                threads: get(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
                shared_bytes: get(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?,
                cluster: Dim3 {
                    x: get(Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)?,
                    y: get(Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT)?,
                    z: get(Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH)?,
                },
            })
        })
    }

    /// Raises the limits that `grid` needs raised.
    pub(crate) unsafe fn admit(self, context: &Context, grid: &Grid) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if grid.has_large_clusters() {
                self.allow_large_clusters(context)?;
            }
            if grid.shared_bytes > 0 && grid.shared_bytes > self.limits(context)?.shared_bytes {
                self.raise_limits(context)?;
            }
        }
        Ok(())
    }

    /// Allows the kernel clusters that are larger than every GPU with clusters takes.
    pub(crate) unsafe fn allow_large_clusters(self, context: &Context) -> Result<()> {
        let allowed = Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
        // SAFETY: the caller's promise. A higher limit changes no launch that was valid.
        context.enter(|driver| Ok(unsafe { driver.cuFuncSetAttribute(self.0, allowed, 1) }?))
    }

    /// Allows the kernel all the dynamic shared memory that the device can give a block.
    pub(crate) unsafe fn raise_limits(self, context: &Context) -> Result<BlockLimits> {
        let all = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
        let all = context.attribute(all)?;
        // SAFETY: the caller's promise. A higher limit changes no launch that was valid.
        context.enter(|driver| unsafe {
            let fixed = self.attribute(driver, Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
            let dynamic = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            driver.cuFuncSetAttribute(self.0, dynamic, all.saturating_sub_unsigned(fixed))?;
            self.limits(context)
        })
    }
}
