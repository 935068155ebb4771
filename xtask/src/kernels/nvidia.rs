//! NVRTC and nvFatbin 12.4, whose output the oldest supported driver reads.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    fs,
    path::Path,
    ptr,
};

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;

use crate::wheel;

const VERSION: &str = "12.4.127";

type Handle = *mut c_void;
type Text = *const c_char;

/// Calls a function of `$library` that returns a status, which is zero for success.
macro_rules! call {
    ($library:expr, $name:expr $(, $arg:expr => $type:ty)*) => {{
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name)?;
        match function($($arg),*) {
            0 => Ok(()),
            status => Err(anyhow::anyhow!("{} returned {status}", $name)),
        }
    }};
}

#[derive(Clone, Copy)]
pub enum Output {
    /// For one `compute_` architecture and all later ones.
    Ptx(u32),
    /// For one `sm_` architecture.
    Cubin(u32),
}

pub struct Compiler {
    nvrtc: Library,
    fatbin: Library,
    /// NVRTC opens this by name, and finds it only if it is loaded already.
    _builtins: Library,
}

/// Reads an output through one function that gives its size and one that copies it.
///
/// # Safety
/// `handle` is a live object of `library`, for which that pair exists.
unsafe fn read(library: &Library, handle: Handle, sizer: &str, getter: &str) -> Result<Vec<u8>> {
    let mut size = 0;
    // SAFETY: the caller vouches for the handle, and the buffer has the size that was asked for.
    unsafe {
        call!(library, sizer, handle => Handle, &mut size => *mut usize)?;
        let mut bytes = vec![0; size];
        call!(library, getter, handle => Handle, bytes.as_mut_ptr() => *mut u8)?;
        Ok(bytes)
    }
}

impl Compiler {
    pub fn fetch() -> Result<Self> {
        let nvrtc = wheel::fetch("nvidia-cuda-nvrtc-cu12", VERSION)?.join("nvidia/cuda_nvrtc/lib");
        let fatbin = wheel::fetch("nvidia-nvfatbin-cu12", VERSION)?.join("nvidia/nvfatbin/lib");
        // SAFETY: NVIDIA's libraries ask nothing of the program that loads them.
        unsafe {
            Ok(Self {
                _builtins: Library::new(nvrtc.join("libnvrtc-builtins.so.12.4"))?,
                nvrtc: Library::new(nvrtc.join("libnvrtc.so.12"))?,
                fatbin: Library::new(fatbin.join("libnvfatbin.so.12"))?,
            })
        }
    }

    pub fn compile(&self, path: &Path, output: Output) -> Result<Vec<u8>> {
        let source = CString::new(fs::read(path)?)?;
        let name = CString::new(path.file_name().context("no file name")?.as_encoded_bytes())?;
        let (target, getter) = match output {
            Output::Ptx(architecture) => (format!("compute_{architecture}"), "nvrtcGetPTX"),
            Output::Cubin(architecture) => (format!("sm_{architecture}"), "nvrtcGetCUBIN"),
        };
        let target = CString::new(format!("--gpu-architecture={target}"))?;
        let folder = path.parent().context("no folder")?.display();
        let headers = CString::new(format!("--include-path={folder}"))?;
        let options = [&*target, &*headers, c"--std=c++17", c"--device-as-default-execution-space"]
            .map(CStr::as_ptr);
        let (nvrtc, mut program) = (&self.nvrtc, ptr::null_mut());
        // SAFETY: the signatures are those of nvrtc.h, and the strings outlive the calls.
        let mut code = unsafe {
            call!(nvrtc, "nvrtcCreateProgram", &mut program => *mut Handle, source.as_ptr() => Text,
                name.as_ptr() => Text, 0 => c_int, ptr::null() => *const Text,
                ptr::null() => *const Text)?;
            let compiled = call!(nvrtc, "nvrtcCompileProgram", program => Handle,
                options.len() as c_int => c_int, options.as_ptr() => *const Text);
            if compiled.is_err() {
                let log = read(nvrtc, program, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog")?;
                bail!("{}", CStr::from_bytes_until_nul(&log)?.to_string_lossy());
            }
            let code = read(nvrtc, program, &format!("{getter}Size"), getter)?;
            call!(nvrtc, "nvrtcDestroyProgram", &mut program => *mut Handle)?;
            code
        };
        if let Output::Ptx(_) = output {
            ensure!(code.pop() == Some(0), "the PTX has no terminator");
        }
        Ok(code)
    }

    /// Wraps PTX in an uncompressed fatbin.
    pub fn fatbin(&self, ptx: &[u8]) -> Result<Vec<u8>> {
        let ptx = CString::new(ptx)?;
        let options = [c"-compress=false".as_ptr()];
        let (library, mut handle) = (&self.fatbin, ptr::null_mut());
        // SAFETY: the signatures are those of nvFatbin.h, and the strings outlive the calls.
        unsafe {
            call!(library, "nvFatbinCreate", &mut handle => *mut Handle,
                options.as_ptr() => *const Text, options.len() => usize)?;
            call!(library, "nvFatbinAddPTX", handle => Handle, ptx.as_ptr() => Text,
                ptx.count_bytes() + 1 => usize, c"75".as_ptr() => Text,
                c"sample".as_ptr() => Text, c"".as_ptr() => Text)?;
            let fatbin = read(library, handle, "nvFatbinSize", "nvFatbinGet")?;
            call!(library, "nvFatbinDestroy", &mut handle => *mut Handle)?;
            Ok(fatbin)
        }
    }
}
