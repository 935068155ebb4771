//! A current ptxas and fatbinary. NVRTC passes inline PTX through unread, so only ptxas finds an
//! instruction that a GPU lacks.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, anyhow};

use crate::{wheel, workspace};

const ARCHITECTURES: [u32; 10] = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120];
const FIRST_WITH_WAITS: u32 = 90;

pub struct Assembler(PathBuf);

impl Assembler {
    pub fn fetch() -> Result<Self> {
        Ok(Self(wheel::fetch("nvidia-cuda-nvcc", "13.0.88")?.join("nvidia/cu13/bin")))
    }

    /// Assembles `ptx` for each GPU that it serves, as the library loads it there.
    pub fn check(&self, ptx: &Path, served: Range<u32>) -> Result<()> {
        let (text, rewritten) =
            (fs::read_to_string(ptx)?, workspace::target().join("rewritten.ptx"));
        let text = cuda_handles::with_waits(&text)
            .map_err(|why| anyhow!("a kernel of {} {why}", ptx.display()))?;
        fs::write(&rewritten, text)?;
        ARCHITECTURES.into_iter().filter(|number| served.contains(number)).try_for_each(|number| {
            self.assemble(if number < FIRST_WITH_WAITS { ptx } else { &rewritten }, number)
                .map(drop)
        })
    }

    /// The cubin for one GPU.
    pub fn assemble(&self, ptx: &Path, number: u32) -> Result<Vec<u8>> {
        let output = workspace::target().join("assembled.cubin");
        workspace::run(
            Command::new(self.0.join("ptxas"))
                .arg(format!("--gpu-name=sm_{number}"))
                .arg("--output-file")
                .args([&output, ptx]),
        )?;
        Ok(fs::read(output)?)
    }

    /// A fatbin of `images`, each as `--image3` takes it, that is compressed as nvcc does in this `mode`.
    pub fn compress(&self, mode: &str, images: &[&str]) -> Result<Vec<u8>> {
        let output = workspace::target().join("compressed.fatbin");
        workspace::run(
            Command::new(self.0.join("fatbinary"))
                .current_dir(workspace::root().join("tests/kernels"))
                .args(["--64", "--compress-all", &format!("--compress-mode={mode}")])
                .arg(format!("--create={}", output.display()))
                .args(images.iter().map(|image| format!("--image3={image}"))),
        )?;
        Ok(fs::read(output)?)
    }
}
