//! Whether time and memory grow in proportion: each phase at two sizes, one ten times the other.

use std::time::Instant;

use cuda_suite::{
    Rig, resident_kib,
    scale::{self, Scenario},
};

use crate::Result;

const SCENARIOS: [(Scenario, u32); 6] = [
    (scale::chain, 100_000),
    (scale::other_chains, 100_000),
    (scale::program, 100_000),
    (scale::block, 30_000),
    (scale::owners, 1_000_000),
    (scale::fan, 100_000),
];

/// Each phase's name, and for each item its microseconds and the bytes that the process has grown by.
fn phases(t: &Rig, scenario: Scenario, size: u32) -> Result<Vec<(&'static str, f64, f64)>> {
    t.context.trim()?;
    // SAFETY: it only gives free memory back, which would else hide the growth.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
    let (mut all, resident, mut start) = (Vec::new(), resident_kib()?, Instant::now());
    scenario(t, size, &mut |name| {
        let (time, grown) = (start.elapsed(), resident_kib().unwrap_or(0).saturating_sub(resident));
        let size = f64::from(size);
        all.push((name, time.as_secs_f64() * 1e6 / size, (grown << 10) as f64 / size));
        start = Instant::now();
    })?;
    Ok(all)
}

pub fn report(t: &Rig, json: bool) -> Result<()> {
    for (scenario, size) in SCENARIOS {
        let (small, large) = (phases(t, scenario, size / 10)?, phases(t, scenario, size)?);
        for ((name, us, bytes), (_, large_us, large_bytes)) in small.into_iter().zip(large) {
            let sizes = [size / 10, size];
            if json {
                println!(
                    "{{\"name\": \"scale\", \"phase\": {name:?}, \"sizes\": {sizes:?}, \
                     \"each_us\": [{us:.3}, {large_us:.3}], \"each_bytes\": [{bytes:.0}, {large_bytes:.0}]}}"
                );
            } else {
                println!(
                    "{name:<36} of {sizes:?}: {us:.2} and {large_us:.2} µs each, at {bytes:.0} and \
                     {large_bytes:.0} B each"
                );
            }
        }
    }
    Ok(())
}
