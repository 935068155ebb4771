//! Where a kernel's parameters lie.
//!
//! The driver gives each parameter's place, and not how many there are. Asking for one past the
//! last fails, which compute-sanitizer counts as an error of the program. So each function here
//! learns beforehand where to stop. If that is too late, the failed call still ends the list.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr};

use cuda_sys::{
    CUDA_KERNEL_NODE_PARAMS, CUfunction, CUfunction_attribute as Attribute, CUgraphNodeParams,
    CUgraphNodeType, CUresult, Driver,
};

use crate::base::error::Result;

/// The most that a kernel's parameters can take, and so the most that there can be.
const MAX_BYTES: usize = 32_764;

/// Where one parameter lies in a kernel's packed arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParamInfo {
    /// In bytes from the start of the arguments. A parameter that is aligned to more than 16 bytes
    /// is not where C's rules put it, and can have padding before it even if it is the first.
    pub offset: usize,
    /// In bytes.
    pub size: usize,
}

impl ParamInfo {
    /// Lists parameters until `are_all` says of those so far that there are no more.
    ///
    /// # Safety
    /// `function` is alive, and its context is current.
    pub(super) unsafe fn until(
        driver: &Driver,
        function: CUfunction,
        are_all: impl Fn(&[Self]) -> bool,
    ) -> Result<Vec<Self>> {
        let mut params = Vec::new();
        while !are_all(&params) {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: the caller's promise, and both places are valid.
            match unsafe {
                driver.cuFuncGetParamInfo(function, params.len(), &mut offset, &mut size)
            } {
                Ok(()) => params.push(Self { offset, size }),
                Err(error) if error.code() == Some(CUresult::CUDA_ERROR_INVALID_VALUE) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(params)
    }

    /// The parameters that packed arguments of this many bytes reach.
    ///
    /// # Safety
    /// `function` is alive, and its context is current.
    #[doc(hidden)]
    pub unsafe fn within(driver: &Driver, function: CUfunction, bytes: usize) -> Result<Vec<Self>> {
        let end = |params: &[Self]| params.last().map_or(0, |last| last.offset + last.size);
        // SAFETY: the caller's promise.
        unsafe { Self::until(driver, function, |params| end(params) >= bytes) }
    }

    /// The parameters of a node that has a pointer to each argument.
    ///
    /// The driver's list of pointers cannot overlap the arguments, so the room between the start of
    /// the one and that of the other bounds the list's length. Driver 580 leaves none to spare.
    ///
    /// # Safety
    /// `function` is alive, and its context is current. `list` is the `kernelParams` that
    /// `cuGraphKernelNodeGetParams` gave for a node of it, whose `extra` was null.
    #[doc(hidden)]
    pub unsafe fn listed(
        driver: &Driver,
        function: CUfunction,
        list: *const *mut c_void,
    ) -> Result<Vec<Self>> {
        let are_all = |params: &[Self]| {
            let Some(first) = params.first() else { return list.is_null() };
            // SAFETY: the kernel has a first parameter, so the list has a first pointer.
            let args = unsafe { list.read() }.addr().wrapping_sub(first.offset);
            args.wrapping_sub(list.addr()) == params.len() * size_of::<*mut c_void>()
        };
        // SAFETY: the caller's promise.
        unsafe { Self::until(driver, function, are_all) }
    }

    /// The parameters of a kernel of which nothing is known, from a node that never runs.
    ///
    /// # Safety
    /// `function` is alive, and its context is current.
    pub(super) unsafe fn of_unknown(driver: &Driver, function: CUfunction) -> Result<Vec<Self>> {
        let mut graph = ptr::null_mut();
        // SAFETY: `graph` is a valid place.
        unsafe { driver.cuGraphCreate(&mut graph, 0) }?;
        let zeros = vec![0u8; MAX_BYTES];
        let mut list = vec![zeros.as_ptr().cast_mut().cast::<c_void>(); MAX_BYTES];
        // SAFETY: the caller's promise. No kernel has more parameters than the list, or a longer
        // one than the zeros, and every member of the union is valid when it is all zeros.
        let mut read = || unsafe {
            let type_ = CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL;
            let mut params = CUgraphNodeParams { type_, ..Default::default() };
            let kernel = &mut params.__bindgen_anon_1.kernel;
            [kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ] = least_grid(driver, function)?;
            [kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ] = [1; 3];
            (kernel.func, kernel.kernelParams) = (function, list.as_mut_ptr());
            let (mut node, mut lent) = (ptr::null_mut(), CUDA_KERNEL_NODE_PARAMS::default());
            match driver.cuGraphAddNode(&mut node, graph, ptr::null(), ptr::null(), 0, &mut params)
            {
                Ok(()) => driver.cuGraphKernelNodeGetParams(node, &mut lent)?,
                // It may have been compiled for one shape of block, which the driver does not tell.
                Err(error) if error.code() == Some(CUresult::CUDA_ERROR_INVALID_VALUE) => {
                    return Self::until(driver, function, |_| false);
                }
                Err(error) => return Err(error.into()),
            }
            if lent.extra.is_null() {
                Self::listed(driver, function, lent.kernelParams)
            } else {
                Self::until(driver, function, |_| false)
            }
        };
        let params = read();
        // SAFETY: nothing else knows the graph, it has no copies, and a failure leaves it alive.
        let destroy = || unsafe { driver.cuGraphDestroy(graph) };
        // It must not outlive its kernel, so the cleanup thread cannot be left to try again.
        destroy().inspect_err(|_| _ = destroy())?;
        params
    }
}

/// One cluster of the size that the kernel was compiled for, which the driver is made to allow.
///
/// # Safety
/// `function` is alive, and its context is current.
unsafe fn least_grid(driver: &Driver, function: CUfunction) -> Result<[u32; 3]> {
    const PORTABLE_CLUSTER_BLOCKS: u32 = 8;
    let mut blocks = [1; 3];
    let attributes = [
        Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
        Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
        Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
    ];
    for (count, attribute) in blocks.iter_mut().zip(attributes) {
        let mut value = 0;
        // SAFETY: the caller's promise, and `value` is a valid place.
        unsafe { driver.cuFuncGetAttribute(&mut value, attribute, function) }?;
        *count = value.unsigned_abs().max(1);
    }
    if blocks.iter().product::<u32>() > PORTABLE_CLUSTER_BLOCKS {
        let allowed = Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
        // SAFETY: the caller's promise. Without this the kernel cannot run at all.
        unsafe { driver.cuFuncSetAttribute(function, allowed, 1) }?;
    }
    Ok(blocks)
}
