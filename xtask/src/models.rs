//! `cargo xtask check-models`: real models load on the simulator as Python reads them.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::{wheel, workspace};

/// The format's package and the Hub's client, with what that needs.
const PACKAGES: [(&str, &str); 16] = [
    ("safetensors", "0.8.0"),
    ("huggingface-hub", "2.9.0"),
    ("anyio", "4.17.0"),
    ("click", "8.5.1"),
    ("filelock", "4.7.0"),
    ("fsspec", "2026.9.0"),
    ("h11", "0.16.0"),
    ("hf-xet", "1.8.2"),
    ("httpcore2", "2.18.4"),
    ("httpx2", "2.18.4"),
    ("idna", "3.22"),
    ("packaging", "26.4"),
    ("pyyaml", "6.0.5"),
    ("tqdm", "4.70.2"),
    ("truststore", "0.10.5"),
    ("typing-extensions", "4.16.0"),
];

/// Downloads the models, and writes what they must load as.
pub fn script() -> PathBuf {
    workspace::root().join("xtask/models.py")
}

pub fn check() -> Result<()> {
    let packages = wheel::fetch_together("safetensors-0.8-hub-2.9", &PACKAGES)?;
    let folder = workspace::target().join("models");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    workspace::run(Command::new("python3").env("PYTHONPATH", packages).arg(script()).arg(&folder))
        .context("cannot prepare the models, which takes Python 3.11 and the Hugging Face hub")?;
    workspace::run(workspace::cargo("run --bin check_models").arg(folder.join("cases.json")))?;
    Ok(fs::remove_dir_all(folder)?)
}
