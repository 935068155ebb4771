//! Opening a driver: what is asked of it, and each way in which that fails.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::{Arc, Mutex},
};

use cuda_sys::{CUresult, Driver, Error, Version};

unsafe extern "C" fn writes<const VALUE: i32>(out: *mut i32) -> CUresult {
    // SAFETY: the caller passes a place for the result.
    unsafe { out.write(VALUE) };
    CUresult::CUDA_SUCCESS
}

extern "C" fn returns<const CODE: u32>(_flags: u32) -> CUresult {
    CUresult(CODE)
}

fn lookup<const VERSION: i32, const INIT: u32, const DEVICES: i32>(
    name: &CStr,
    _: Version,
) -> *mut c_void {
    match name.to_bytes() {
        b"cuDriverGetVersion" => writes::<VERSION> as *mut c_void,
        b"cuInit" => returns::<INIT> as *mut c_void,
        b"cuDeviceGetCount" => writes::<DEVICES> as *mut c_void,
        _ => ptr::null_mut(),
    }
}

fn driver<const VERSION: i32, const INIT: u32, const DEVICES: i32>() -> Result<Driver, Error> {
    // SAFETY: the three functions have the signatures of their names.
    unsafe { Driver::from_lookup(lookup::<VERSION, INIT, DEVICES>) }
}

#[test]
fn a_missing_library_is_named() {
    // SAFETY: there is no such library.
    let error = unsafe { Driver::open("libno-such-driver.so.1") }.unwrap_err();
    assert!(matches!(error, Error::NoDriver(_)));
    assert!(cfg!(windows) || error.to_string().contains("libno-such-driver.so.1"), "{error}");
}

#[test]
fn a_library_without_the_api_is_no_driver() {
    // SAFETY: the look-up offers no function.
    let error = unsafe { Driver::from_lookup(|_, _| ptr::null_mut()) }.unwrap_err();
    assert!(matches!(error, Error::NoDriver(_)), "{error}");
}

#[test]
fn an_old_driver_is_refused_with_both_versions() {
    assert_eq!(
        driver::<12030, 0, 1>().unwrap_err().to_string(),
        "the driver supports CUDA 12.3, and 12.4 or later is needed; update it"
    );
    assert_eq!(driver::<12040, 0, 1>().unwrap().version(), Version::new(12, 4));
}

#[test]
fn no_device_is_one_error_however_the_driver_says_it() {
    assert_eq!(driver::<13000, 100, 1>().unwrap_err(), Error::NoDevice);
    assert_eq!(driver::<13000, 0, 0>().unwrap_err(), Error::NoDevice);
}

#[test]
fn result_codes_are_kept_whether_known_or_not() {
    let known = driver::<13000, 34, 1>().unwrap_err();
    assert_eq!(known.to_string(), "cuInit returned CUDA_ERROR_STUB_LIBRARY (34)");
    let unknown = driver::<13000, 31337, 1>().unwrap_err();
    assert_eq!(unknown.to_string(), "cuInit returned an unknown result code (31337)");
    assert_eq!(unknown.code(), Some(CUresult(31337)));
}

#[test]
fn calling_a_missing_entry_is_an_error() {
    let driver = driver::<12040, 0, 1>().unwrap();
    // SAFETY: the entry is absent, so nothing is called.
    let error = unsafe { driver.cuCtxSynchronize_v13000(ptr::null_mut()) }.unwrap_err();
    assert_eq!(error.to_string(), "the CUDA driver lacks cuCtxSynchronize as CUDA 13.0 defines it");
    assert!(driver.table().missing().contains(&"cuCtxSynchronize_v13000"));
    assert!(!driver.table().missing().contains(&"cuInit"));
}

#[test]
fn each_entry_is_asked_for_at_the_version_of_its_typedef() {
    let asked = Arc::new(Mutex::new(Vec::new()));
    let log = asked.clone();
    let recording = move |name: &CStr, version: Version| {
        log.lock().unwrap().push((name.to_owned(), version.as_raw()));
        lookup::<13000, 0, 1>(name, version)
    };
    // SAFETY: as in `driver`.
    unsafe { Driver::from_lookup(recording) }.unwrap();

    let asked = asked.lock().unwrap();
    let versions = |function: &CStr| -> Vec<i32> {
        asked.iter().filter(|(name, _)| **name == *function).map(|&(_, version)| version).collect()
    };
    assert_eq!(versions(c"cuMemAlloc"), [3020]);
    assert_eq!(versions(c"cuGraphAddKernelNode"), [12000]);
    assert_eq!(versions(c"cuEventElapsedTime"), [2000, 12080]);
    assert_eq!(versions(c"cuStreamGetCtx"), [9020, 12050]);
    assert_eq!(versions(c"cuCtxGetDevice"), [2000, 13000]);
    assert_eq!(versions(c"cuCtxRecordEvent"), [12050]);
}

#[test]
fn no_abi_is_asked_for_that_is_newer_than_the_driver() {
    let newest = Arc::new(Mutex::new(Version::from_raw(0)));
    let seen = newest.clone();
    let recording = move |name: &CStr, version: Version| {
        let mut seen = seen.lock().unwrap();
        *seen = version.max(*seen);
        lookup::<12050, 0, 1>(name, version)
    };
    // SAFETY: as in `driver`.
    unsafe { Driver::from_lookup(recording) }.unwrap();
    assert_eq!(*newest.lock().unwrap(), Version::new(12, 5));
}
