//! A device that poses as the oldest supported GPU, and a driver that poses as the oldest supported one,
//! so that the library takes the ways that it has for those. And a driver that notes failed queries.

use std::{
    ffi::{CStr, c_int},
    ptr,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use cuda_graph::{
    Error, ErrorKind,
    sys::{CUdevice, CUdevice_attribute as Attribute, CUfunction, CUresult, Driver, Version},
};
use cuda_sim::Options;

use crate::{
    refused,
    rig::{Outcome, Rig, on_sim, run, run_on, sim_options, wants_gpu},
};

unsafe extern "C" fn attribute(
    out: *mut c_int,
    attribute: Attribute,
    device: CUdevice,
) -> CUresult {
    let real = Driver::load().unwrap().table().cuDeviceGetAttribute.unwrap();
    let value = match attribute {
        Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => 7,
        Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => 5,
        // SAFETY: these are the caller's arguments.
        _ => return unsafe { real(out, attribute, device) },
    };
    // SAFETY: the caller gives a valid place.
    unsafe { out.write(value) };
    CUresult::CUDA_SUCCESS
}

/// As [`run`](crate::run), on a device that reports compute capability 7.5.
pub fn run_as_sm_75(test: impl FnOnce(&Rig) -> Outcome) {
    if !wants_gpu() {
        let mut options = sim_options();
        options.compute_capability = (7, 5);
        return on_sim(options, |rig, _| test(rig));
    }
    // SAFETY: it has that function's signature, and calls it.
    unsafe { run_replacing(c"cuDeviceGetAttribute", attribute as *const (), test) };
}

unsafe extern "C" fn attribute_without_pools(
    out: *mut c_int,
    attribute: Attribute,
    device: CUdevice,
) -> CUresult {
    let real = Driver::load().unwrap().table().cuDeviceGetAttribute.unwrap();
    // SAFETY: these are the caller's arguments, and it gives a valid place.
    unsafe {
        let code = real(out, attribute, device);
        if let Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        | Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        | Attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED =
            attribute
        {
            out.write(0);
        }
        code
    }
}

/// As [`run`](crate::run), on a device that reports neither memory pools nor virtual memory management, as
/// a fractional vGPU does.
pub fn run_without_pools(test: impl FnOnce(&Rig) -> Outcome) {
    if !wants_gpu() {
        let mut options = sim_options();
        options.memory_pools = false;
        return on_sim(options, |rig, _| test(rig));
    }
    // SAFETY: it has that function's signature, and calls it.
    unsafe { run_replacing(c"cuDeviceGetAttribute", attribute_without_pools as *const (), test) };
}

unsafe extern "C" fn oldest_version(out: *mut c_int) -> CUresult {
    // SAFETY: the caller gives a valid place.
    unsafe { out.write(Version::OLDEST_SUPPORTED.as_raw()) };
    CUresult::CUDA_SUCCESS
}

/// As [`run`](crate::run), on a driver that reports CUDA 12.4.
pub fn run_as_12_4(test: impl FnOnce(&Rig) -> Outcome) {
    if !wants_gpu() {
        let mut options = Options::default();
        options.version = Version::OLDEST_SUPPORTED;
        return on_sim(options, |rig, _| test(rig));
    }
    // SAFETY: it has that function's signature.
    unsafe { run_replacing(c"cuDriverGetVersion", oldest_version as *const (), test) };
}

/// As [`run`](crate::run), for a test of what a driver has from `first` on. On an older one it must end in
/// the error that says so.
#[track_caller]
pub fn run_from(first: Version, test: impl FnOnce(&Rig) -> Outcome) {
    run(|t| {
        if t.has_cuda(first) {
            return test(t);
        }
        let error = test(t).map_err(|error| *error.downcast::<Error>().expect("it is ours"));
        refused(error, ErrorKind::Unsupported, &[&format!("CUDA {first}")]);
        Ok(())
    });
}

static FAILED_QUERIES: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" fn param_info(
    function: CUfunction,
    index: usize,
    offset: *mut usize,
    size: *mut usize,
) -> CUresult {
    let real = Driver::load().unwrap().table().cuFuncGetParamInfo.unwrap();
    // SAFETY: these are the caller's arguments.
    let code = unsafe { real(function, index, offset, size) };
    FAILED_QUERIES.fetch_add((code != CUresult::CUDA_SUCCESS).into(), SeqCst);
    code
}

/// As [`run`](crate::run), and asserts that no query of a kernel's parameters fails, which
/// compute-sanitizer would report. On the simulator no call at all may.
pub fn run_without_failed_calls(test: impl FnOnce(&Rig) -> Outcome) {
    if !wants_gpu() {
        return on_sim(sim_options(), |rig, sim| {
            test(rig).map(|()| assert_eq!(sim.failed_calls(), [""; 0]))
        });
    }
    // SAFETY: it has that function's signature, and calls it.
    unsafe { run_replacing(c"cuFuncGetParamInfo", param_info as *const (), test) };
    assert_eq!(FAILED_QUERIES.swap(0, SeqCst), 0);
}

/// # Safety
/// `function` can stand in for the driver's function of this name.
unsafe fn run_replacing(
    replaced: &'static CStr,
    function: *const (),
    test: impl FnOnce(&Rig) -> Outcome,
) {
    let (real, function) = (Driver::load().unwrap(), function.expose_provenance());
    let lookup = move |name: &CStr, version: Version| {
        let mut address = ptr::null_mut();
        // SAFETY: the name is a C string, and the status is optional.
        let _ = unsafe {
            real.cuGetProcAddress(name.as_ptr(), &mut address, version.as_raw(), 0, ptr::null_mut())
        };
        if name == replaced { ptr::with_exposed_provenance_mut(function) } else { address }
    };
    // SAFETY: each function is the driver's, or the caller's.
    run_on(&unsafe { Driver::from_lookup(lookup) }.unwrap(), test);
}
