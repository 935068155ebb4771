//! Fetches NVIDIA's headers and compilers from its Python wheels.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::workspace;

/// Unpacks a wheel under `target/`, once, and returns its folder.
pub fn fetch(name: &str, version: &str) -> Result<PathBuf> {
    let wheels = workspace::target().join("wheels");
    let dir = wheels.join(format!("{name}-{version}"));
    if !dir.exists() {
        // An interrupted download must not pass for a whole one.
        let partial = wheels.join(format!("{name}.partial"));
        workspace::run(
            Command::new("python3")
                .env("PIP_ROOT_USER_ACTION", "ignore")
                .args(["-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"])
                .args(["--only-binary=:all:", "--target"])
                .arg(&partial)
                .arg(format!("{name}=={version}")),
        )
        .with_context(|| format!("cannot fetch {name} {version}, which takes python3 and pip"))?;
        fs::rename(partial, &dir)?;
    }
    Ok(dir)
}
