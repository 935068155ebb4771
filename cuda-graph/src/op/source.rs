//! CUDA C++, and its compilation to PTX for a context.
#![allow(unsafe_code)]

use std::{
    fs,
    path::{Path, PathBuf},
};

use cuda_handles::{
    Error, ErrorKind, Result,
    nvrtc::{Code, Nvrtc, Unit},
    sys::Version,
};

use crate::{
    base::error::invalid,
    device::{builtin::capability, context::Context},
};

/// CUDA C++ with its headers, defines and options, for [`Module::compile`](crate::Module::compile).
/// A string converts to a source that has none of those.
///
/// ```
/// use cuda_graph::{DevicePtr, Module, nvrtc::Source};
/// # let context = cuda_graph::Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
///
/// let text = r#"
///     #include "step.h"
///     template <class T> __global__ void advance(T *x) { x[threadIdx.x] += step * STEPS; }
/// "#;
/// let source = Source::new(text)
///     .header("step.h", "constexpr float step = 0.5f;")
///     .define("STEPS", 4)
///     .option("--use_fast_math")
///     .template("advance<float>");
/// let module = Module::compile(&context, source)?;
/// let advance = module.kernel::<(DevicePtr<f32>,)>("advance<float>")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # What NVRTC compiles
/// NVRTC compiles only device code, and has no standard library. `printf` and the functions of
/// `math.h` need no header. CUDA's own headers, such as `<cuda_fp16.h>`, `<cuda_bf16.h>` and
/// `<cuda/std/cstdint>`, are found if they are installed beside NVRTC.
///
/// The target is the newest that both the device and NVRTC have, unless an [option](Self::option)
/// names one.
///
/// Any text may have Windows line ends. It may also have a byte-order mark, unless it is a header
/// that NVRTC reads from a folder.
///
/// # Getting NVRTC
/// The library opens NVRTC at run time. Every CUDA toolkit has it, and so has a Python environment
/// with PyTorch for CUDA. Otherwise install NVIDIA's wheels, of which the second has the headers:
///
/// ```sh
/// # For a driver of CUDA 13.0 or later:
/// pip install "nvidia-cuda-nvrtc==13.0.*" "nvidia-cuda-runtime==13.0.*"
/// # For any driver from CUDA 12.4 on:
/// pip install "nvidia-cuda-nvrtc-cu12==12.4.*" "nvidia-cuda-runtime-cu12==12.4.*"
/// ```
///
/// A driver cannot read the PTX of an NVRTC that is newer than itself. So the library takes the
/// first NVRTC in these places that is no newer than the driver, and that can compile for the
/// device:
///
/// 1. `NVRTC_PATH`, which is a list like `PATH`. Each entry is the library, its folder, a toolkit,
///    a Python environment or a folder of wheels.
/// 2. `CUDA_HOME` and `CUDA_PATH`.
/// 3. `VIRTUAL_ENV`, `CONDA_PREFIX` and `PYTHONPATH`.
/// 4. The places that the system's loader knows, such as `LD_LIBRARY_PATH`, or `PATH` on Windows.
/// 5. `/usr/local/cuda`, `/opt/cuda`, `/usr/local/cuda-*` and `~/.local`.
/// 6. The installation of each `python3` and `nvcc` on the `PATH`, and `/usr/local`.
///
/// [`nvrtc`](Self::nvrtc) names one place, and then no other counts.
#[derive(Clone, Debug)]
#[must_use]
pub struct Source {
    unit: Unit,
    defines: Vec<(String, String)>,
    folders: Vec<PathBuf>,
    nvrtc: Option<PathBuf>,
}

/// What [`Source::compile`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Compiled {
    /// The code, for [`Module::from_ptx`](crate::Module::from_ptx), which needs no NVRTC. It was
    /// made for this driver and this GPU, and so may not load on older ones. A target with a
    /// suffix, such as `compute_90a`, does not load on newer GPUs either.
    pub ptx: String,
    /// The compiler's warnings, with their lines. It is empty if there are none.
    pub warnings: String,
    /// The version of the NVRTC that was used.
    pub nvrtc: Version,
}

/// Says what to do about the compiler's messages that do not tell.
fn advised(error: Error, has_cuda_headers: bool) -> Error {
    let message = error.to_string();
    if message.contains('\u{feff}') {
        return error.advising(
            "NVRTC cannot read a header from a folder if it starts with a byte-order mark: save it without one, or give \
            its text with `Source::header`",
        );
    }
    let missing =
        message.split_once("open source file \"").and_then(|(_, rest)| rest.split_once('"'));
    let Some((header, _)) = missing else { return error };
    let is_of_cuda = ["cuda", "cooperative_groups", "crt/", "nv/", "mma.h", "cub/", "thrust/"]
        .iter()
        .any(|start| header.starts_with(start));
    error.advising(match (is_of_cuda, has_cuda_headers) {
        (true, false) => {
            "CUDA's headers are not beside this NVRTC: install the toolkit's, or NVIDIA's wheel \
            `nvidia-cuda-runtime` (`nvidia-cuda-runtime-cu12` for CUDA 12), or name their folder with `Source::include_dir`"
        }
        (true, true) => {
            "name its folder with `Source::include_dir`; among NVIDIA's wheels, `nvidia-cuda-cccl` has `cuda/std`, and \
            `nvidia-cuda-crt` has `crt` (`nvidia-cuda-cccl-cu12` and `nvidia-cuda-nvcc-cu12` for CUDA 12)"
        }
        (false, _) => {
            "give it with `Source::header`, or its folder with `Source::include_dir`; NVRTC has no standard \
            library, but `printf` and the functions of `math.h` need no header, and `<cuda/std/..>` has much of the rest"
        }
    })
}

impl Source {
    /// This text, which the compiler's messages call `source.cu`. It may have a byte-order mark and
    /// any line ends.
    pub fn new(text: impl Into<String>) -> Self {
        let unit = Unit { name: "source.cu".into(), text: text.into(), ..Unit::default() };
        Self { unit, defines: Vec::new(), folders: Vec::new(), nvrtc: None }
    }

    /// The text of a file, which can include the headers beside it.
    ///
    /// # Errors
    /// [`File`](ErrorKind::File), if it cannot be read or is not UTF-8.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (path, name) = (path.as_ref(), path.as_ref().display());
        let text = fs::read_to_string(path).map_err(|error| {
            Error::new(ErrorKind::File, error.to_string()).reporting(format_args!("read `{name}`"))
        })?;
        let folder = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        Ok(Self::new(text).name(name.to_string()).include_dir(folder))
    }

    /// Sets the name of the file in the compiler's messages.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.unit.name = name.into();
        self
    }

    /// Adds a header that `#include` finds by this name, in place of an earlier one of that name.
    pub fn header(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        let name = name.into();
        self.unit.headers.retain(|(known, _)| *known != name);
        self.unit.headers.push((name, text.into()));
        self
    }

    /// Adds a folder in which `#include` looks. CUDA's own headers come after these, if they are
    /// installed beside NVRTC.
    pub fn include_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folders.push(folder.into());
        self
    }

    /// Defines a macro, in place of an earlier one of that name.
    pub fn define(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        let name = name.into();
        self.defines.retain(|(known, _)| *known != name);
        self.defines.push((name, value.to_string()));
        self
    }

    /// Adds one of NVRTC's options, such as `--use_fast_math` or `--std=c++20`. An option that
    /// names a target, such as `--gpu-architecture=compute_90a`, takes the place of the library's
    /// choice.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.unit.options.push(option.into());
        self
    }

    /// Asks for an instance of a kernel's template, such as `scale<float>`.
    ///
    /// A module has only those instances that were asked for, either here or in the source with
    /// `template __global__ void scale<float>(float *, float, unsigned);`. An instance from this
    /// call can also be [found](crate::Module::kernel) by the name as you write it here, with your
    /// aliases and constants. It keeps that name in its [PTX](Compiled::ptx).
    pub fn template(mut self, name: impl Into<String>) -> Self {
        let name = name.into();
        if !self.unit.instances.contains(&name) {
            self.unit.instances.push(name);
        }
        self
    }

    /// Uses the NVRTC at `place` and no other. That is the library, its folder, a toolkit or a
    /// Python environment.
    ///
    /// # Safety
    /// If `place` is a library, or has some that are named as NVRTC is, they are NVRTC. They are
    /// loaded into the process.
    pub unsafe fn nvrtc(mut self, place: impl Into<PathBuf>) -> Self {
        self.nvrtc = Some(place.into());
        self
    }

    /// Compiles the source for the context's driver and device, and loads nothing. Use this to read
    /// the warnings, or to keep the PTX so that a later run needs no NVRTC.
    ///
    /// ```
    /// use cuda_graph::{Module, nvrtc::Source};
    /// # use cuda_graph::Context;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    ///
    /// let compiled = Source::new("__global__ void halve(float *x) { *x /= 2; }").compile(&context)?;
    /// eprint!("{}", compiled.warnings);
    /// let module = Module::from_ptx(&context, &compiled.ptx)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Module::compile`](crate::Module::compile).
    pub fn compile(&self, context: &Context) -> Result<Compiled> {
        self.run_nvrtc(context.handle())
            .map_err(|error| error.reporting(format_args!("compile `{}`", self.unit.name)))
    }

    fn run_nvrtc(&self, context: &cuda_handles::Context) -> Result<Compiled> {
        let (driver, capability) = (context.driver().version(), capability(context)?);
        // SAFETY: only `Source::nvrtc` sets a place, and its caller has vouched for what is there.
        let nvrtc = unsafe { Nvrtc::find(self.nvrtc.as_deref(), driver, capability) }?;

        let (mut unit, cuda_headers) = (self.unit.clone(), nvrtc.include_folders());
        let is_target =
            |it: &String| ["-arch", "--gpu-arch"].iter().any(|name| it.trim().starts_with(name));
        if !unit.options.iter().any(is_target) {
            let target = nvrtc.architecture_for(capability);
            unit.options.extend(target.map(|it| format!("--gpu-architecture=compute_{it}")));
        }
        for (name, value) in &self.defines {
            if name.is_empty() || name.contains(['=', '\n']) || value.contains('\n') {
                return Err(invalid(format!("{name:?} cannot be defined as {value:?}"))
                    .advising("give a macro's name, and a value of one line"));
            }
            unit.options.push(format!("--define-macro={name}={value}"));
        }
        for folder in self.folders.iter().chain(&cuda_headers) {
            let Some(text) = folder.to_str().filter(|_| folder.is_dir()) else {
                let cause =
                    format!("`{}` is no folder, or its name is not UTF-8", folder.display());
                return Err(
                    Error::new(ErrorKind::File, cause).advising("check `Source::include_dir`")
                );
            };
            unit.options.push(format!("--include-path={text}"));
        }
        let output = nvrtc
            .compile(&unit, Code::Ptx)
            .map_err(|error| advised(error, !cuda_headers.is_empty()))?;
        let ptx = String::from_utf8_lossy(&output.code).into_owned();
        Ok(Compiled { ptx, warnings: output.log, nvrtc: nvrtc.version() })
    }
}

impl From<&str> for Source {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl From<String> for Source {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl From<&String> for Source {
    fn from(text: &String) -> Self {
        Self::new(text)
    }
}

impl From<&Source> for Source {
    fn from(source: &Source) -> Self {
        source.clone()
    }
}
