//! Which of the two NVRTCs that `cargo xtask nvrtc` fetches a driver and a device get, and where it is found.

use std::{env, path::PathBuf, process::Command};

use cuda_graph::{
    Context, DevicePtr, ErrorKind, Module, Result,
    handles::nvrtc::{Code, Nvrtc, Unit},
    nvrtc::{Compiled, Source},
    sys::Version,
};
use cuda_sim::Options;
use cuda_suite::{on_sim, refused, run, simulator};

const OLD: Version = Version::new(12, 4);
const NEW: Version = Version::new(13, 0);
const TEXT: &str = "#include <cuda_bf16.h>
    template <class T> __global__ void scale(T *x, float by) { *x *= by; }
    template __global__ void scale<float>(float *, float);";

fn wheels() -> PathBuf {
    let folder = PathBuf::from(env::var_os("NVRTC_PATH").unwrap_or_default());
    assert!(folder.join("nvidia/cu13").exists(), "these tests need NVRTC: run `cargo xtask nvrtc`");
    folder
}

fn compile(source: &Source, driver: Version, capability: (u8, u8)) -> Result<Compiled> {
    let mut options = Options::default();
    options.version = driver;
    options.compute_capability = capability;
    source.compile(&Context::with_driver(simulator(options).driver(), 0)?)
}

fn with_nvrtc_of(folder: &str) -> Source {
    // SAFETY: the wheels are NVIDIA's.
    unsafe { Source::new(TEXT).nvrtc(wheels().join(folder)) }
}

#[test]
fn the_nvrtc_and_the_target_fit_the_driver_and_the_device() {
    for (folder, driver, capability, nvrtc, target) in [
        ("", NEW, (9, 0), NEW, 90),
        ("", OLD, (9, 0), OLD, 90),
        ("", NEW, (7, 0), OLD, 70),
        ("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", NEW, (12, 0), OLD, 90),
    ] {
        let compiled = compile(&with_nvrtc_of(folder), driver, capability).unwrap();
        assert_eq!(compiled.nvrtc, nvrtc);
        assert!(compiled.ptx.contains(&format!(".target sm_{target}\n")), "{}", compiled.ptx);
    }
}

#[test]
fn an_nvrtc_that_does_not_fit_is_refused_with_the_one_to_install() {
    let source = with_nvrtc_of("nvidia/cu13");
    let phrases = ["NVRTC 13.0, whose PTX this driver cannot read", "nvrtc-cu12==12.4.*"];
    refused(compile(&source, OLD, (9, 0)), ErrorKind::Unavailable, &phrases);
    refused(compile(&source, NEW, (7, 0)), ErrorKind::Unavailable, &["cannot compile for sm_70"]);
}

/// From compute capability 10.0 on, NVRTC has another back end.
#[test]
fn a_signature_is_checked_against_the_ptx_for_the_newest_gpus() {
    let ptx = compile(&with_nvrtc_of(""), NEW, (10, 0)).unwrap().ptx;
    let mut options = Options::default();
    options.compute_capability = (10, 0);
    on_sim(options, |t, _| {
        let module = Module::from_ptx(&t.context, &ptx)?;
        module.kernel::<(DevicePtr<f32>, f32)>("scale<float>")?;
        let wrong = module.kernel::<(cuda_graph::ConstPtr<f32>, f32)>("scale<float>");
        refused(wrong, ErrorKind::InvalidArgument, &["writes through"]);
        refused(
            module.kernel::<(f64, f32)>("scale<float>"),
            ErrorKind::InvalidArgument,
            &["`f64`"],
        );
        Ok(())
    });
}

#[test]
fn a_cubins_kernels_have_their_cpp_names() {
    // SAFETY: the wheels are NVIDIA's.
    let nvrtc = unsafe { Nvrtc::find(Some(&wheels()), OLD, 90) }.unwrap();
    let (name, text) = ("k.cu".into(), TEXT.split_once('\n').unwrap().1.into());
    let unit = Unit { name, text, options: vec!["-arch=sm_90".into()], ..Unit::default() };
    let cubin = nvrtc.compile(&unit, Code::Cubin).unwrap().code;
    on_sim(Options::default(), |t, _| {
        // SAFETY: the image is the compiler's.
        let module = unsafe { Module::from_binary(&t.context, &cubin) }?;
        let scale = module.kernel::<(DevicePtr<f32>, f32)>("scale<float>")?;
        assert_eq!(scale.name(), "_Z5scaleIfEvPT_f");
        refused(module.kernel::<()>("scale"), ErrorKind::NotFound, &["has `scale<float>`"]);
        Ok(())
    });
}

/// It runs itself again for each variable, with no other.
#[test]
fn each_variable_leads_to_nvrtc_and_its_headers() {
    const CHILD: &str = "CUDA_SUITE_FINDS_NVRTC";
    if env::var_os(CHILD).is_some() {
        return run(|t| {
            assert_eq!(Source::new(TEXT).compile(&t.context)?.nvrtc, OLD);
            Ok(())
        });
    }
    let folder = wheels().join("nvidia/cuda_nvrtc");
    for variable in
        ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "LD_LIBRARY_PATH"]
    {
        let mut child = Command::new(env::current_exe().unwrap());
        child.arg("each_variable_leads_to_nvrtc").env_clear().env(CHILD, "").env(variable, &folder);
        let output = child.output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains("1 passed"), "{variable}: {report}");
    }
}
