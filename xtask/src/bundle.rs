//! `cargo xtask bundle DIR [PART]..` and `cargo xtask bundle --candle DIR`: tests, examples and benchmarks for a GPU
//! host without Rust.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::{
    candle,
    workspace::{self, cargo},
};

const MIB: u64 = 1 << 20;

/// What can be bundled by itself.
struct Part {
    name: &'static str,
    /// Cargo's arguments that select its targets.
    targets: &'static str,
    /// The programs that it puts in `bin`. Cargo builds every program for a test, and those of other parts
    /// are left out.
    programs: &'static [&'static str],
}

/// The tests come with `devices`, which says once why there is no GPU, where each test would say it again.
const PARTS: [Part; 6] = [
    Part {
        name: "suite",
        targets: "--test suite --test manual --bin teardown --example devices",
        programs: &["suite", "manual", "teardown"],
    },
    Part {
        name: "libraries",
        targets: "--test libraries --bin nccl_ranks --example devices",
        programs: &["libraries", "nccl_ranks"],
    },
    Part { name: "faults", targets: "--test faults", programs: &["faults"] },
    Part { name: "bench", targets: "--bin bench", programs: &["bench"] },
    Part { name: "stress", targets: "--bin stress", programs: &["stress"] },
    Part { name: "examples", targets: "--examples", programs: &[] },
];

const CANDLE: Part = Part {
    name: "candle",
    targets: "--test gpu --bench decode --example llama",
    programs: &["gpu", "decode"],
};

/// No names select every part.
fn select(names: &[&str]) -> Result<Vec<&'static Part>> {
    let known = PARTS.each_ref().map(|part| part.name);
    if let Some(unknown) = names.iter().find(|name| !known.contains(name)) {
        bail!("a bundle has no part `{unknown}`; there are {}", known.join(", "));
    }
    Ok(PARTS.iter().filter(|part| names.is_empty() || names.contains(&part.name)).collect())
}

/// Builds the binaries. Returns where each belongs in the bundle, and where it is.
fn build(mut cargo: Command, parts: &[&Part]) -> Result<Vec<(PathBuf, PathBuf)>> {
    cargo.args(parts.iter().flat_map(|part| part.targets.split(' ')));
    let output = workspace::output(cargo.arg("--message-format=json-render-diagnostics"))
        .context("the build failed")?;

    let mut binaries = Vec::new();
    for message in serde_json::Deserializer::from_slice(&output).into_iter::<Value>() {
        let message = message?;
        let target = &message["target"];
        if let (Some(path), Some(name)) = (message["executable"].as_str(), target["name"].as_str())
        {
            if target["kind"][0] == "example" {
                binaries.push((Path::new("examples").join(name), path.into()));
            } else if parts.iter().any(|part| part.programs.contains(&name)) {
                binaries.push((Path::new("bin").join(name), path.into()));
            }
        }
    }
    Ok(binaries)
}

pub fn run(dir: &Path, parts: &[&str]) -> Result<()> {
    let cargo = cargo("build --profile bundle --workspace --exclude xtask --all-features");
    write(dir, build(cargo, &select(parts)?)?, "xtask/run.sh")
}

pub fn candle(dir: &Path) -> Result<()> {
    let cargo = candle::cargo_for_cuda("build --release --features cuda")?;
    write(dir, build(cargo, &[&CANDLE])?, "xtask/run-candle.sh")
}

/// Each program is packed with gzip, to about a third of its size, and `script` unpacks it.
fn write(dir: &Path, programs: Vec<(PathBuf, PathBuf)>, script: &str) -> Result<()> {
    let mut total = 0;
    for (name, program) in &programs {
        let packed = dir.join(name).with_extension("gz");
        let file = fs::create_dir_all(packed.parent().unwrap_or(dir))
            .and_then(|()| fs::File::create(&packed))
            .with_context(|| format!("cannot write {}", packed.display()))?;
        workspace::run(Command::new("gzip").stdin(fs::File::open(program)?).stdout(file))?;
        total += fs::metadata(packed)?.len();
    }
    total += fs::copy(workspace::root().join(script), dir.join("run"))
        .with_context(|| format!("cannot write {}", dir.join("run").display()))?;
    println!("{}: {} files, {} MiB", dir.display(), programs.len() + 1, total.div_ceil(MIB));

    for program in PARTS.iter().flat_map(|part| part.programs) {
        let name = Path::new("bin").join(program);
        let packed = dir.join(&name).with_extension("gz");
        if packed.exists() && programs.iter().all(|(written, _)| *written != name) {
            println!("{} is left from an earlier bundle", packed.display());
        }
    }
    Ok(())
}
