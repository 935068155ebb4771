//! Lists the GPUs with `cuda-sys` alone, or says why there are none.
#![allow(unsafe_code)]

use std::{ffi::CStr, process::ExitCode};

use cuda_sys::{Driver, Error};

fn list() -> Result<(), Error> {
    let driver = Driver::load()?;
    println!("driver for CUDA {}", driver.version());
    let missing = driver.table().missing();
    if !missing.is_empty() {
        println!("it lacks {}", missing.join(", "));
    }

    let mut count = 0;
    // SAFETY: `count` is a valid place for the result.
    unsafe { driver.cuDeviceGetCount(&mut count) }?;
    for ordinal in 0..count {
        let (mut device, mut name) = (0, [0u8; 256]);
        // SAFETY: both are valid places, and the length given is the buffer's.
        unsafe {
            driver.cuDeviceGet(&mut device, ordinal)?;
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device)?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        println!("device {ordinal}: {}", name.to_string_lossy());
    }
    Ok(())
}

fn main() -> ExitCode {
    match list() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("no GPU: {error}");
            ExitCode::FAILURE
        }
    }
}
