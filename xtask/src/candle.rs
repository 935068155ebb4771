//! `cargo xtask candle ARGS`: cargo in `cuda-graph-candle`, able to build its `cuda` feature with no GPU or toolkit.
//!
//! nvcc comes from NVIDIA's wheels. The linker gets stubs of CUDA's libraries, and the programs load the real ones.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{wheel, workspace};

const TOOLKIT: [(&str, &str); 5] = [
    ("nvidia-cuda-nvcc", "13.0.88"),
    ("nvidia-cuda-crt", "13.0.88"),
    ("nvidia-nvvm", "13.0.88"),
    ("nvidia-cuda-runtime", "13.0.96"),
    ("nvidia-cuda-cccl", "13.0.85"),
];

/// Each library that cudarc links, with its major version and cudarc's module for it.
const LIBRARIES: [(&str, u32, &str); 5] = [
    ("cuda", 1, "driver"),
    ("cublas", 13, "cublas"),
    ("cublasLt", 13, "cublaslt"),
    ("curand", 10, "curand"),
    ("nvrtc", 13, "nvrtc"),
];

/// The GPUs that candle's PTX is for, unless `CUDA_COMPUTE_CAP` is set.
const COMPUTE_CAPABILITY: &str = "90";

pub fn folder() -> PathBuf {
    workspace::root().join("cuda-graph-candle")
}

pub fn target() -> PathBuf {
    workspace::root().join(workspace::target()).join("candle")
}

/// A cargo command for the crate without its `cuda` feature.
pub fn cargo(args: &str) -> Command {
    let mut command = workspace::cargo(args);
    command.current_dir(folder()).env("CARGO_TARGET_DIR", target());
    command
}

/// A cargo command that can also build the `cuda` feature.
pub fn cargo_for_cuda(args: &str) -> Result<Command> {
    let toolkit = workspace::root().join(wheel::fetch_together("toolkit-13.0", &TOOLKIT)?);
    let capability = std::env::var_os("CUDA_COMPUTE_CAP").unwrap_or(COMPUTE_CAPABILITY.into());
    let mut command = cargo(args);
    command
        .env("NVCC", workspace::root().join("xtask/nvcc.sh"))
        .env("REAL_NVCC", toolkit.join("nvidia/cu13/bin/nvcc"))
        .env("CUDA_COMPUTE_CAP", capability)
        .env("CUDARC_CUDA_VERSION", "13000")
        .env("LIBRARY_PATH", stubs()?);
    Ok(command)
}

pub fn run(command: &str, args: &[&str]) -> Result<()> {
    workspace::run(cargo_for_cuda(command)?.args(args))
}

/// Makes the stubs, once for each version of the crates that declare their functions, and returns their folder.
fn stubs() -> Result<PathBuf> {
    let metadata = workspace::output(&mut cargo("metadata --format-version 1 --features cuda"))
        .context("cannot resolve the dependencies of cuda-graph-candle")?;
    let metadata: Value = serde_json::from_slice(&metadata)?;
    let source = |name: &str| {
        let package = metadata["packages"].as_array()?.iter().find(|it| it["name"] == name)?;
        Some(Path::new(package["manifest_path"].as_str()?).with_file_name("src"))
    };
    let [cudarc, kernels] = ["cudarc", "candle-kernels"]
        .map(|name| source(name).with_context(|| format!("candle does not depend on {name}")));
    let (cudarc, kernels) = (cudarc?, kernels?);

    let stubs = target().join("stubs");
    let (stamp, sources) = (stubs.join("sources"), format!("{cudarc:?} {kernels:?}"));
    if fs::read_to_string(&stamp).is_ok_and(|made_from| made_from == sources) {
        return Ok(stubs);
    }
    fs::create_dir_all(&stubs)?;
    let compile = |code: String, args: &[&str]| {
        fs::write(stubs.join("stub.c"), code)?;
        workspace::run(Command::new("cc").current_dir(&stubs).args(["-fPIC", "stub.c"]).args(args))
    };
    for (name, version, module) in LIBRARIES {
        let mut functions = functions(&cudarc.join(module).join("sys/mod.rs"))?;
        functions.retain(|function| function.starts_with("cu") || function.starts_with("nvrtc"));
        let code = functions.iter().map(|function| format!("void {function}(void) {{}}\n"));
        let (file, soname) =
            (format!("lib{name}.so"), format!("-Wl,-soname,lib{name}.so.{version}"));
        compile(code.collect(), &["-shared", &soname, "-o", &file])?;
    }

    // Only the kernels that `nvcc.sh` leaves out need the CUDA runtime, so their entry points take its place.
    let mut code = String::from("#include <stdio.h>\n#include <stdlib.h>\n");
    for function in functions(&kernels.join("ffi.rs"))? {
        let message =
            format!("`cargo xtask candle` does not build {function}; use a CUDA toolkit\\n");
        code += &format!("void {function}(void) {{ fputs(\"{message}\", stderr); abort(); }}\n");
    }
    compile(code, &["-c", "-o", "unbuilt.o"])?;
    workspace::run(Command::new("ar").current_dir(&stubs).args([
        "rcs",
        "libcudart.a",
        "unbuilt.o",
    ]))?;
    fs::write(stamp, sources)?;
    Ok(stubs)
}

/// The names of the functions in a Rust file.
fn functions(file: &Path) -> Result<BTreeSet<String>> {
    let text =
        fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let names = text.split("fn ").skip(1).filter_map(|rest| Some(rest.split_once('(')?.0));
    let is_name = |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    Ok(names.filter(is_name).filter(|name| !name.is_empty()).map(String::from).collect())
}
