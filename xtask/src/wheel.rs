//! Fetches NVIDIA's headers and compilers, and Python's linters and packages, from their wheels.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::workspace;

/// Unpacks a wheel under `target/`, once, and returns its folder.
pub fn fetch(name: &str, version: &str) -> Result<PathBuf> {
    fetch_together(&format!("{name}-{version}"), &[(name, version)])
}

/// NVRTC and its headers for the oldest supported driver and for a current one. `.cargo/config.toml` names this folder too.
pub fn nvrtc() -> Result<PathBuf> {
    let wheels = [
        ("nvidia-cuda-nvrtc-cu12", "12.4.127"),
        ("nvidia-cuda-runtime-cu12", "12.4.127"),
        ("nvidia-cuda-nvrtc", "13.0.88"),
        ("nvidia-cuda-runtime", "13.0.96"),
    ];
    fetch_together("nvrtc-12.4-13.0", &wheels)
}

/// As [`fetch`], for wheels by name and version that must lie in one `folder`.
pub fn fetch_together(folder: &str, wanted: &[(&str, &str)]) -> Result<PathBuf> {
    let wheels = workspace::target().join("wheels");
    let dir = wheels.join(folder);
    if !dir.exists() {
        // An interrupted download must not pass for a whole one.
        let partial = wheels.join(format!("{folder}.partial"));
        workspace::run(
            Command::new("python3")
                .env("PIP_ROOT_USER_ACTION", "ignore")
                .args(["-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"])
                .args(["--only-binary=:all:", "--target"])
                .arg(&partial)
                .args(wanted.iter().map(|(name, version)| format!("{name}=={version}"))),
        )
        .with_context(|| format!("cannot fetch {folder}, which takes python3 and pip"))?;
        fs::rename(partial, &dir)?;
    }
    Ok(dir)
}
