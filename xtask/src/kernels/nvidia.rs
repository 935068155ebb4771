//! NVRTC and nvFatbin 12.4, whose output the oldest supported driver reads.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char, c_int, c_void},
    fs,
    path::Path,
    ptr,
};

use anyhow::{Context, Error, Result};
use cuda_handles::nvrtc::{Code, Nvrtc, Unit};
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
    nvrtc: &'static Nvrtc,
    fatbin: Library,
}

impl Compiler {
    pub fn fetch() -> Result<Self> {
        let nvrtc = wheel::nvrtc()?.join("nvidia/cuda_nvrtc/lib");
        let fatbin = wheel::fetch("nvidia-nvfatbin-cu12", VERSION)?.join("nvidia/nvfatbin/lib");
        // SAFETY: NVIDIA's libraries ask nothing of the program that loads them.
        unsafe {
            Ok(Self {
                nvrtc: Nvrtc::open(&nvrtc.join("libnvrtc.so.12")).map_err(Error::msg)?,
                fatbin: Library::new(fatbin.join("libnvfatbin.so.12"))?,
            })
        }
    }

    pub fn compile(&self, path: &Path, output: Output) -> Result<Vec<u8>> {
        let (target, code) = match output {
            Output::Ptx(architecture) => (format!("compute_{architecture}"), Code::Ptx),
            Output::Cubin(architecture) => (format!("sm_{architecture}"), Code::Cubin),
        };
        let unit = Unit {
            name: path.file_name().context("no file name")?.to_string_lossy().into(),
            text: fs::read_to_string(path)?,
            options: vec![
                format!("--gpu-architecture={target}"),
                format!("--include-path={}", path.parent().context("no folder")?.display()),
                "--std=c++17".into(),
                "--device-as-default-execution-space".into(),
            ],
            ..Unit::default()
        };
        Ok(self.nvrtc.compile(&unit, code)?.code)
    }

    /// Wraps PTX in an uncompressed fatbin.
    pub fn fatbin(&self, ptx: &[u8]) -> Result<Vec<u8>> {
        let ptx = CString::new(ptx)?;
        let options = [c"-compress=false".as_ptr()];
        let (library, mut handle) = (&self.fatbin, ptr::null_mut());
        // SAFETY: the signatures are those of nvFatbin.h, the strings outlive the calls, and the buffer has the size
        // that was asked for.
        unsafe {
            call!(library, "nvFatbinCreate", &mut handle => *mut Handle,
                options.as_ptr() => *const Text, options.len() => usize)?;
            call!(library, "nvFatbinAddPTX", handle => Handle, ptx.as_ptr() => Text,
                ptx.count_bytes() + 1 => usize, c"75".as_ptr() => Text,
                c"sample".as_ptr() => Text, c"".as_ptr() => Text)?;
            let mut size = 0;
            call!(library, "nvFatbinSize", handle => Handle, &mut size => *mut usize)?;
            let mut fatbin = vec![0; size];
            call!(library, "nvFatbinGet", handle => Handle, fatbin.as_mut_ptr() => *mut u8)?;
            call!(library, "nvFatbinDestroy", &mut handle => *mut Handle)?;
            Ok(fatbin)
        }
    }
}
