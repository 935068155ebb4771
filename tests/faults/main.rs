//! The tests that need the simulator's controls: injected failures, call counts, and its reports.
#![allow(unsafe_code)]

mod codes;
mod compilers;
mod copies;
mod editing;
mod first_uses;
mod images;
mod injected;
mod interop;
mod mistakes;
mod pinning;
mod programs;
mod races;
mod reclaiming;
mod scale;
mod simulator;
mod sweep;
#[cfg(target_os = "linux")]
mod tensor_files;

use cuda_graph::sys::{CUresult, CUstream_flags};
use cuda_sim::{Hold, Sim};
use cuda_suite::{Outcome, Rig};

/// A code that the library has no handling of its own for.
const FAILURE: CUresult = CUresult::CUDA_ERROR_OPERATING_SYSTEM;

/// Runs `attempt` with its first driver call failing, then its second, and so on until none is left.
/// It is told whether a failure struck.
fn fail_each_call(
    mut attempt: impl FnMut(&dyn Fn(&Sim), &dyn Fn(&Sim) -> bool) -> Outcome,
) -> Outcome {
    let struck = std::cell::Cell::new(true);
    for calls in (0..).take_while(|_| struck.get()) {
        attempt(&|sim| sim.fail_after(calls, FAILURE), &|sim| {
            struck.set(sim.cancel_failures() == 0);
            struck.get()
        })?;
    }
    Ok(())
}

/// Another library's work, on a stream that this one was never given.
fn hold_unseen(t: &Rig, sim: &Sim) -> cuda_graph::Result<Option<Hold>> {
    let (mut stream, flags) = (std::ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING.0);
    // SAFETY: the place is valid, and a stream's work goes on after it is destroyed.
    t.raw(|driver| unsafe {
        driver.cuStreamCreate(&mut stream, flags)?;
        let hold = sim.hold(stream);
        driver.cuStreamDestroy(stream).map(|()| hold)
    })
}
