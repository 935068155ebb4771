//! A current ptxas. NVRTC passes inline PTX through unread, so only this finds an instruction that a
//! GPU lacks.

use std::{
    ops::Range,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{wheel, workspace};

const ARCHITECTURES: [u32; 10] = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120];

pub struct Assembler(PathBuf);

impl Assembler {
    pub fn fetch() -> Result<Self> {
        Ok(Self(wheel::fetch("nvidia-cuda-nvcc", "13.0.88")?.join("nvidia/cu13/bin/ptxas")))
    }

    /// Assembles `ptx` for each GPU that it serves.
    pub fn check(&self, ptx: &Path, served: Range<u32>) -> Result<()> {
        ARCHITECTURES.iter().filter(|number| served.contains(number)).try_for_each(|number| {
            workspace::run(
                Command::new(&self.0)
                    .arg(format!("--gpu-name=sm_{number}"))
                    .arg("--output-file")
                    .arg(workspace::target().join("assembled.cubin"))
                    .arg(ptx),
            )
        })
    }
}
