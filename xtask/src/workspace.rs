//! Paths in the workspace, commands run there, and its generated files.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

pub fn target() -> PathBuf {
    env::var_os("CARGO_TARGET_DIR").map_or_else(|| root().join("target"), PathBuf::from)
}

/// A cargo command with the given space-separated arguments.
pub fn cargo(args: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root()).args(args.split(' '));
    command
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

/// As [`run`], and returns what it has printed.
pub fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(output.stdout)
}

/// What a generator does with its output.
#[derive(Clone, Copy)]
pub enum Mode {
    Write,
    Check,
}

impl Mode {
    /// Writes the committed file at `path`, or fails if it differs from `contents`.
    pub fn emit(self, path: &Path, contents: &[u8]) -> Result<()> {
        let shown = path.strip_prefix(root()).unwrap_or(path).display();
        match self {
            Self::Write => {
                fs::write(path, contents).with_context(|| format!("cannot write {shown}"))?;
                println!("wrote {shown}");
            }
            Self::Check => {
                let current = fs::read(path).is_ok_and(|committed| committed == contents);
                ensure!(current, "{shown} is out of date: run this command without --check");
                println!("{shown} is up to date");
            }
        }
        Ok(())
    }
}
