//! `cargo xtask test` and `cargo xtask test-gpu`.

use std::{fs::File, io, path::Path, process::Command, thread};

use anyhow::{Context, Result};

use crate::{
    wheel,
    workspace::{self, cargo},
};

/// Tells the suite which driver to run on: `sim`, `sim-12.4` or `gpu`.
const BACKEND: &str = "CUDA_SUITE_BACKEND";

/// Tells the library where to look for NVRTC first.
const NVRTC: &str = "NVRTC_PATH";

/// Every command has these packages and features, so that they share one build.
const TEST: &str = "test --workspace --exclude xtask --all-features";

/// Many tests wait more than they compute, so two series of them run side by side.
pub fn without_gpu() -> Result<()> {
    let nvrtc = wheel::nvrtc()?;
    workspace::run(cargo(TEST).arg("--no-run"))?;

    let log = workspace::target().join("test.log");
    let file = File::create(&log).with_context(|| format!("cannot write {}", log.display()))?;
    let (first, second) = thread::scope(|scope| {
        let second = scope.spawn(|| {
            second_series(&nvrtc).iter_mut().try_for_each(|command| {
                workspace::run(command.stdout(file.try_clone()?).stderr(file.try_clone()?))
            })
        });
        let first = workspace::run(cargo(TEST).env(BACKEND, "sim").env(NVRTC, &nvrtc));
        println!(
            "waiting for the 12.4 driver's suite, the examples and loom, which write to {}",
            log.display()
        );
        (first, second.join().expect("running a command does not panic"))
    });
    // After a failure, the last thing printed is that failure.
    if first.is_ok() || second.is_err() {
        io::copy(&mut File::open(&log)?, &mut io::stdout())?;
    }
    second.and(first)
}

fn second_series(nvrtc: &Path) -> Vec<Command> {
    let mut older = cargo(TEST);
    older.args(["--test", "suite"]).env(BACKEND, "sim-12.4").env(NVRTC, nvrtc);

    let examples = ["quickstart", "capture", "replay", "solver", "raw_graph"]
        .map(|name| cargo(&format!("run --example {name}")));

    // As on a machine that has no NVRTC of ours.
    let mut profile = cargo("run --example solver -- --profile");
    profile.arg(workspace::target().join("solver.json")).env(NVRTC, "");

    let mut loom = cargo("test --package cuda-handles --lib --profile loom --target-dir");
    loom.arg(workspace::target().join("loom"))
        .arg("cleanup::models")
        .env("RUSTFLAGS", "--cfg loom");

    [older].into_iter().chain(examples).chain([profile, loom]).collect()
}

pub fn on_gpu(harness_args: &[&str]) -> Result<()> {
    // Says once why there is no GPU, where each test would say it again.
    workspace::run(&mut cargo("run --release --package cuda-sys --example devices"))?;
    let nvrtc = wheel::nvrtc()?;
    let test = |targets: &str, args: &[&str]| {
        workspace::run(
            cargo(&format!("{TEST} --release {targets}"))
                .args(args)
                .env(BACKEND, "gpu")
                .env(NVRTC, &nvrtc)
                // Tests share the device, and some hold it busy.
                .env("RUST_TEST_THREADS", "1"),
        )
    };
    test("--test suite --test manual --test libraries -- --include-ignored", harness_args)?;
    if harness_args.is_empty() { test("--test faults -- sweep::", &[]) } else { Ok(()) }
}
