//! `cargo xtask test` and `cargo xtask test-gpu`.

use anyhow::Result;

use crate::{
    candle, wheel,
    workspace::{self, cargo},
};

/// Tells the suite which driver to run on: `sim`, `sim-12.4` or `gpu`.
const BACKEND: &str = "CUDA_SUITE_BACKEND";

/// Tells the library where to look for NVRTC first.
const NVRTC: &str = "NVRTC_PATH";

pub fn without_gpu() -> Result<()> {
    let nvrtc = wheel::nvrtc()?;
    workspace::run(
        cargo("test --workspace --exclude xtask --all-features")
            .env(BACKEND, "sim")
            .env(NVRTC, &nvrtc),
    )?;
    workspace::run(
        cargo("test --workspace --exclude xtask --all-features --test suite")
            .env(BACKEND, "sim-12.4")
            .env(NVRTC, &nvrtc),
    )?;
    for example in ["quickstart", "capture", "replay", "solver", "raw_graph"] {
        workspace::run(cargo("run --example").arg(example))?;
    }
    let trace = workspace::target().join("solver.json");
    // As on a machine that has no NVRTC of ours.
    workspace::run(cargo("run --example solver -- --profile").arg(trace).env(NVRTC, ""))?;
    workspace::run(&mut candle::cargo("test"))?;
    workspace::run(
        cargo("test --package cuda-handles --lib --release --target-dir")
            .arg(workspace::target().join("loom"))
            .arg("cleanup::models")
            .env("RUSTFLAGS", "--cfg loom"),
    )
}

pub fn on_gpu(harness_args: &[&str]) -> Result<()> {
    // Says once why there is no GPU, where each test would say it again.
    workspace::run(&mut cargo("run --release --package cuda-sys --example devices"))?;
    workspace::run(
        cargo("test --release --package cuda-suite --test suite --test libraries -- --include-ignored")
            .args(harness_args)
            .env(BACKEND, "gpu").env(NVRTC, wheel::nvrtc()?)
            // Tests share the device, and some hold it busy.
            .env("RUST_TEST_THREADS", "1"),
    )
}
