//! `cargo xtask kernels`: compiles each `.cu` file to the committed PTX beside it.

mod nvidia;

use std::fs;

use anyhow::{Context, Result};

use self::nvidia::{Compiler, Output};
use crate::workspace::{self, Mode};

const FOLDERS: [&str; 3] = ["cuda-graph/kernels", "cuda-graph/examples", "tests/kernels"];

/// The suite also loads this source as machine code, for each family that the compiler knows.
const BINARY_SAMPLE: &str = "tests/kernels/sample.cu";
const ARCHITECTURES: [u32; 3] = [75, 80, 90];

pub fn run(mode: Mode) -> Result<()> {
    let compiler = Compiler::fetch()?;
    for folder in FOLDERS {
        for entry in fs::read_dir(workspace::root().join(folder)).context(folder)? {
            let source = entry?.path();
            if source.extension().is_some_and(|extension| extension == "cu") {
                mode.emit(&source.with_extension("ptx"), &compiler.compile(&source, Output::Ptx)?)?;
            }
        }
    }

    let source = workspace::root().join(BINARY_SAMPLE);
    for architecture in ARCHITECTURES {
        let cubin = compiler.compile(&source, Output::Cubin(architecture))?;
        mode.emit(&source.with_extension(format!("sm_{architecture}.cubin")), &cubin)?;
    }
    let fatbin = compiler.fatbin(&compiler.compile(&source, Output::Ptx)?)?;
    mode.emit(&source.with_extension("fatbin"), &fatbin)
}
