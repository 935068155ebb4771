//! What the tests share: a rig on either driver, a gate that holds work in flight, and probes that
//! show when an owner is released.
#![allow(unsafe_code, missing_debug_implementations)]

mod dot;
mod exact;
mod foreign;
mod gate;
mod hopper;
mod kernels;
mod library;
#[cfg(unix)]
mod mapping;
mod older;
mod probe;
mod raw_conditional;
#[cfg(doctest)]
mod rejected;
mod rig;
pub mod scale;
mod stress;
mod tensor_files;
mod topology;
mod traces;
mod traffic;
mod usage;

use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

use cuda_graph::{Error, ErrorKind};

#[cfg(unix)]
pub use crate::mapping::Mapping;
pub use crate::{
    dot::edges_of,
    exact::{converted, hard_cases},
    foreign::{OnDrop, RawMemory},
    gate::Gate,
    hopper::Hopper,
    kernels::{Kernels, MixKernel, PTX, folded, mixed},
    library::{Calls, Library, Tensor, tensor},
    older::{run_as_12_4, run_as_sm_75, run_from, run_without_failed_calls, run_without_pools},
    probe::Probe,
    raw_conditional::{raw_conditional, raw_handle},
    rig::{
        Outcome, Rig, await_nothing_left, on_sim, run, run_on, run_without_races, simulator,
        test_driver, wants_gpu,
    },
    stress::{Counts, Length, Mix, Progress, Summary, stress},
    tensor_files::{TempFile, TempFolder, TensorEntry, safetensors_bytes},
    topology::{Lanes, TOPOLOGIES, Topology},
    traces::Traces,
    traffic::{Traffic, TrafficLog},
    usage::resident_kib,
};

/// The next `len` bytes of `rng`.
pub fn random_bytes(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// Waits until `condition` holds, and panics if that takes 20 seconds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(20), "timed out waiting until {what}");
        thread::sleep(Duration::from_micros(200));
    }
}

/// Asserts that `result` is an error of this kind whose message has each of `phrases`.
#[track_caller]
pub fn refused<T: Debug>(result: Result<T, Error>, kind: ErrorKind, phrases: &[&str]) -> Error {
    let error = result.expect_err("this should have been refused");
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "{phrase:?} is not in: {error}");
    }
    error
}

/// Asserts that each of `lines` is in the replay's explanation.
#[track_caller]
pub fn assert_says(replay: &cuda_graph::Replay, lines: &[&str]) {
    let text = replay.explain().unwrap();
    lines.iter().for_each(|line| assert!(text.contains(line), "{line:?} is not in:\n{text}"));
}
