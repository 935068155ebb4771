//! The simulator's copy of the library's kernels, which it compiles for the host.
//!
//! A package cannot reach another's files, and not every clone has symbolic links.

use std::fs;

use anyhow::Result;

use super::LIBRARY;
use crate::workspace::{self, Mode};

const COPIES: &str = "tests/sim/kernels";
const INCLUDER: &str = "tests/sim/src/builtin.cpp";
const NOTICE: &str =
    "// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.\n";

pub fn copy_sources(mode: Mode) -> Result<()> {
    let root = workspace::root();
    let includer = fs::read_to_string(root.join(INCLUDER))?;
    for source in fs::read_dir(root.join(LIBRARY))? {
        let source = source?.path();
        let name = source.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with(".cuh") || includer.contains(&format!("#include \"{name}\"")) {
            let copy = NOTICE.to_owned() + &fs::read_to_string(&source)?;
            mode.emit(&root.join(COPIES).join(&*name), copy.as_bytes())?;
        }
    }
    Ok(())
}
