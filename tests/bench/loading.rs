//! What rewriting adds to the time that a module takes to load.

use cuda_graph::{Context, Module};
use cuda_suite::Rig;

use crate::{
    Result,
    decoder::PTX,
    timing::{Medians, compare, discard, timed, without_jit_cache},
};

/// The argument that makes this program time the loads and end.
pub const LOADS: &str = "--loads";

/// Prints each side's median.
pub fn loads() -> Result<()> {
    let context = Context::new(0)?;
    let Medians { ours_us, baseline_us } = compare(
        10,
        || discard(timed(|| Module::from_ptx(&context, PTX))?),
        || discard(timed(|| Module::from_ptx_unchanged(&context, PTX))?),
    )?;
    println!("{ours_us} {baseline_us}");
    Ok(())
}

pub fn load_ptx(_: &Rig) -> Result<Medians> {
    without_jit_cache(LOADS).map(|[ours_us, baseline_us]| Medians { ours_us, baseline_us })
}
