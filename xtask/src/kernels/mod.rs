//! `cargo xtask kernels`: compiles each `.cu` file to the committed PTX beside it, and copies the library's to
//! the simulator.

mod assembler;
mod nvidia;
mod simulator;

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result};

use self::{
    assembler::Assembler,
    nvidia::{Compiler, Output},
};
use crate::workspace::{self, Mode};

const LIBRARY: &str = "cuda-graph/kernels";
const FOLDERS: [&str; 4] =
    [LIBRARY, "cuda-graph/examples", "cuda-graph/examples/with_cudarc", "tests/kernels"];

/// The oldest supported GPU.
const OLDEST: u32 = 75;

/// The sources whose names start so have a second build, for the first GPU with instructions for every
/// narrow float.
const NEWER: (&str, u32) = ("convert_", 89);

/// The suite also loads this source as machine code, for each family that the compiler knows.
const BINARY_SAMPLE: &str = "tests/kernels/sample.cu";
const ARCHITECTURES: [u32; 3] = [75, 80, 90];

/// And as compressed fatbins. The first has what nvcc makes by default, and the second no PTX.
const COMPRESSED: [(&str, &str, &[&str]); 2] = [
    (
        "zstd.fatbin",
        "default",
        &["kind=elf,sm=75,file=sample.sm_75.cubin", "kind=ptx,sm=75,file=sample.ptx"],
    ),
    (
        "lz4.fatbin",
        "speed",
        &["kind=elf,sm=80,file=sample.sm_80.cubin", "kind=elf,sm=90,file=sample.sm_90.cubin"],
    ),
];

/// This is written as PTX, and also loaded as machine code.
const HOPPER: &str = "tests/kernels/hopper.ptx";

pub fn run(mode: Mode) -> Result<()> {
    simulator::copy_sources(mode)?;
    let (compiler, assembler) = (Compiler::fetch()?, Assembler::fetch()?);
    for folder in FOLDERS {
        let entries = fs::read_dir(workspace::root().join(folder)).context(folder)?;
        // NVRTC numbers calls across all that it compiles, so the order shows in its output.
        for source in entries.map(|it| Ok(it?.path())).collect::<Result<BTreeSet<_>>>()? {
            let name = source.file_name().unwrap_or_default().to_string_lossy();
            let newer = name.starts_with(NEWER.0).then_some(NEWER.1);
            let builds = match (name.ends_with(".cu"), newer) {
                (false, _) => vec![],
                (true, None) => vec![("ptx".into(), OLDEST..u32::MAX)],
                (true, Some(first)) => {
                    vec![
                        ("ptx".into(), OLDEST..first),
                        (format!("sm_{first}.ptx"), first..u32::MAX),
                    ]
                }
            };
            for (extension, served) in builds {
                let path = source.with_extension(extension);
                mode.emit(&path, &compiler.compile(&source, Output::Ptx(served.start))?)?;
                assembler.check(&path, served)?;
            }
        }
    }

    let source = workspace::root().join(BINARY_SAMPLE);
    for architecture in ARCHITECTURES {
        let cubin = compiler.compile(&source, Output::Cubin(architecture))?;
        mode.emit(&source.with_extension(format!("sm_{architecture}.cubin")), &cubin)?;
    }
    let fatbin = compiler.fatbin(&compiler.compile(&source, Output::Ptx(OLDEST))?)?;
    mode.emit(&source.with_extension("fatbin"), &fatbin)?;
    for (extension, compression, images) in COMPRESSED {
        mode.emit(&source.with_extension(extension), &assembler.compress(compression, images)?)?;
    }
    let hopper = workspace::root().join(HOPPER);
    mode.emit(&hopper.with_extension("sm_90.cubin"), &assembler.assemble(&hopper, 90)?)
}
