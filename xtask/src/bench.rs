//! `cargo xtask bench`.

use anyhow::Result;

use crate::workspace::{self, cargo};

pub fn run(args: &[&str]) -> Result<()> {
    workspace::run(cargo("run --release --package cuda-suite --bin bench --").args(args))
}
