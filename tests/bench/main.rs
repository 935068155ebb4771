//! The benchmarks: the public API against the raw driver, in alternating rounds on a real GPU.
//!
//! `bench [--json] [--no-context] [NAME]..`
//!
//! The baselines need the context to be current, so it is, for both sides. With `--no-context` it
//! is only for the baselines, and each of our calls pays for setting and restoring it.
#![allow(unsafe_code)]

mod busy;
mod chain;
#[cfg(target_os = "linux")]
mod checkpoints;
mod decoder;
mod flow;
mod graphs;
mod link;
mod loading;
mod optimizer;
mod pitches;
mod profile;
mod raw;
mod raw_flow;
mod rebinds;
mod replays;
mod scale;
mod shapes;
mod staging;
mod stalls;
mod timing;
mod transfers;
mod waits;
mod whole;

use std::{env, error::Error, process::ExitCode};

use cuda_graph::Context;
use cuda_suite::Rig;

use crate::timing::Medians;

type Result<T, E = Box<dyn Error>> = std::result::Result<T, E>;

struct Benchmark {
    name: &'static str,
    /// The highest ratio of our time to the baseline's that is acceptable.
    target: Option<f64>,
    run: fn(&Rig) -> Result<Medians>,
}

const BENCHMARKS: &[Benchmark] = &[
    Benchmark { name: "launch", target: Some(1.05), run: graphs::launch },
    Benchmark { name: "launch_unlent", target: None, run: graphs::launch_unlent },
    Benchmark { name: "replay", target: Some(1.02), run: graphs::replay },
    Benchmark { name: "build", target: Some(1.5), run: graphs::build },
    Benchmark { name: "build_again", target: None, run: graphs::build_again },
    Benchmark { name: "instantiate", target: Some(1.15), run: graphs::instantiate },
    Benchmark { name: "node_update", target: Some(1.4), run: graphs::node_update },
    Benchmark { name: "node_update_late", target: Some(1.1), run: graphs::node_update_late },
    Benchmark { name: "whole_update", target: Some(1.4), run: graphs::whole_update },
    Benchmark { name: "replay_launch", target: Some(1.35), run: replays::replay_launch },
    Benchmark { name: "rebind", target: Some(1.5), run: rebinds::rebind },
    Benchmark { name: "rebind_inferred", target: Some(1.5), run: rebinds::rebind_inferred },
    Benchmark { name: "rebind_ahead", target: None, run: rebinds::rebind_ahead },
    Benchmark { name: "replay_build", target: Some(2.5), run: decoder::replay_build },
    Benchmark { name: "resume_call", target: Some(1.5), run: replays::resume_call },
    Benchmark { name: "decoder_ordered", target: Some(0.82), run: decoder::decoder_ordered },
    Benchmark { name: "chain_small", target: Some(0.82), run: optimizer::chain_small },
    Benchmark { name: "chain_large", target: Some(1.0), run: optimizer::chain_large },
    Benchmark { name: "decoder_135m", target: Some(0.68), run: decoder::decoder_135m },
    Benchmark { name: "decoder_1b", target: Some(0.84), run: decoder::decoder_1b },
    Benchmark { name: "decoder_8b", target: Some(0.93), run: decoder::decoder_8b },
    Benchmark { name: "decoder_wired", target: Some(0.87), run: decoder::decoder_wired },
    Benchmark { name: "never_slower", target: Some(1.05), run: optimizer::never_slower },
    Benchmark { name: "short_loops", target: Some(1.2), run: optimizer::short_loops },
    Benchmark { name: "load_ptx", target: Some(1.5), run: loading::load_ptx },
    Benchmark { name: "eager", target: Some(1.05), run: graphs::eager },
    Benchmark { name: "eager_lent", target: None, run: graphs::eager_lent },
    Benchmark { name: "capture", target: None, run: replays::capture },
    Benchmark { name: "clone", target: None, run: graphs::clone },
    Benchmark { name: "await_short", target: None, run: waits::await_short },
    Benchmark { name: "await_long", target: None, run: waits::await_long },
    Benchmark { name: "solver_step", target: Some(0.75), run: flow::solver_step },
    Benchmark { name: "solver_step_host", target: Some(0.33), run: flow::solver_step_host },
    Benchmark { name: "while_pass", target: Some(0.65), run: flow::while_pass },
    Benchmark { name: "if_pass", target: Some(1.5), run: flow::if_pass },
    Benchmark { name: "checkpoint_pass", target: Some(1.5), run: flow::checkpoint_pass },
    Benchmark { name: "capped_pass", target: None, run: flow::capped_pass },
    Benchmark { name: "monitored_pass", target: None, run: flow::monitored_pass },
    Benchmark { name: "profiled", target: Some(3.0), run: flow::profiled },
    Benchmark { name: "profile_error", target: Some(1.1), run: profile::profile_error },
    Benchmark { name: "resume", target: None, run: flow::resume },
    Benchmark { name: "first_resume", target: None, run: flow::first_resume },
    Benchmark { name: "upload_pinned", target: Some(1.02), run: transfers::upload_pinned },
    Benchmark { name: "upload", target: Some(1.2), run: transfers::upload },
    Benchmark { name: "download", target: Some(1.15), run: transfers::download },
    Benchmark { name: "upload_convert", target: Some(0.7), run: transfers::upload_convert },
    Benchmark { name: "download_convert", target: Some(0.7), run: transfers::download_convert },
    Benchmark { name: "upload_columns", target: Some(1.3), run: transfers::upload_columns },
    Benchmark { name: "download_columns", target: Some(1.3), run: transfers::download_columns },
    Benchmark {
        name: "download_interleaved",
        target: Some(2.0),
        run: transfers::download_interleaved,
    },
    Benchmark { name: "upload_transposed", target: Some(1.35), run: transfers::upload_transposed },
    Benchmark { name: "upload_handed_over", target: Some(1.4), run: transfers::upload_handed_over },
    Benchmark {
        name: "download_handed_over",
        target: Some(1.4),
        run: transfers::download_handed_over,
    },
    Benchmark { name: "device_convert", target: Some(1.05), run: transfers::device_convert },
    Benchmark { name: "device_convert_f8", target: Some(1.15), run: transfers::device_convert_f8 },
    Benchmark { name: "device_transposed", target: Some(1.25), run: transfers::device_transposed },
    Benchmark { name: "load_safetensors", target: Some(1.35), run: transfers::load_safetensors },
    #[cfg(target_os = "linux")]
    Benchmark { name: "load_shards", target: Some(1.35), run: checkpoints::load_shards },
    #[cfg(target_os = "linux")]
    Benchmark { name: "load_cold", target: Some(1.15), run: checkpoints::load_cold },
    #[cfg(target_os = "linux")]
    Benchmark { name: "load_many", target: None, run: checkpoints::load_many },
    Benchmark { name: "from_slice", target: Some(1.05), run: whole::from_slice },
    Benchmark { name: "to_vec", target: Some(1.05), run: whole::to_vec },
    Benchmark { name: "swap_blocks", target: Some(0.4), run: whole::swap_blocks },
    Benchmark { name: "small_upload", target: Some(1.15), run: transfers::small_upload },
    Benchmark { name: "pitch_sweep", target: Some(1.2), run: pitches::pitch_sweep },
    Benchmark { name: "pipeline", target: Some(1.1), run: transfers::pipeline },
    Benchmark { name: "busy_executables", target: Some(3.0), run: busy::busy_executables },
    Benchmark { name: "busy_pinned", target: Some(3.0), run: busy::busy_pinned },
    Benchmark { name: "busy_zeroed", target: Some(3.0), run: busy::busy_zeroed },
    Benchmark { name: "zeroed_beside_upload", target: None, run: stalls::zeroed_beside_upload },
    Benchmark { name: "launch_after_drop", target: None, run: stalls::launch_after_drop },
    Benchmark { name: "wait_beside_queue", target: None, run: stalls::wait_beside_queue },
    Benchmark { name: "launch_beside_read", target: None, run: stalls::launch_beside_read },
];

fn run() -> Result<()> {
    let mut names: Vec<_> = env::args().skip(1).collect();
    let mut flag = |flag: &str| names.extract_if(.., |arg| arg == flag).count() > 0;
    let (json, no_context) = (flag("--json"), flag("--no-context"));
    if names == [staging::FIRST_COPY] {
        return staging::first_copy();
    }
    if names == [loading::LOADS] {
        return loading::loads();
    }
    let all: Vec<_> = BENCHMARKS
        .iter()
        .map(|benchmark| benchmark.name)
        .chain(["limits", "shapes", "scale"])
        .collect();
    if let Some(unknown) = names.iter().find(|name| !all.contains(&name.as_str())) {
        return Err(
            format!("there is no benchmark `{unknown}`; there are {}", all.join(", ")).into()
        );
    }
    let context = Context::new(0).map_err(|error| format!("benchmarks need a GPU: {error}"))?;
    let (rig, gpu) = (Rig::new(&context)?, context.device_name()?);

    if !json {
        println!("{gpu}, driver for CUDA {}", context.handle().driver().version());
        println!(
            "{:<22}{:>12}{:>14}{:>8}{:>8}",
            "name", "ours (µs)", "baseline (µs)", "ratio", "target"
        );
    }
    let is_wanted = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
    let mut most_staging = 0;
    for Benchmark { name, target, run } in BENCHMARKS {
        if !is_wanted(name) {
            continue;
        }
        let medians =
            if no_context { run(&rig) } else { context.handle().enter(|_| Ok(run(&rig)))? };
        let medians = medians.map_err(|error| format!("{name}: {error}"))?;
        let (Medians { ours_us, baseline_us }, ratio) = (medians, medians.ratio());
        if json {
            println!(
                "{{\"name\": {name:?}, \"ours_us\": {ours_us:.3}, \"baseline_us\": {baseline_us:.3}, \
                 \"ratio\": {ratio:.3}, \"gpu\": {gpu:?}}}"
            );
        } else {
            let verdict = target.map_or(String::new(), |target| {
                format!("{target:>8.2}{}", if ratio <= target { "" } else { "  missed" })
            });
            println!("{name:<22}{ours_us:>12.3}{baseline_us:>14.3}{ratio:>8.3}{verdict}");
        }
        most_staging = most_staging.max(context.staging_bytes());
        context.trim()?;
    }
    if is_wanted("limits") {
        staging::report(&context, most_staging, json)?;
    }
    if is_wanted("shapes") {
        shapes::report(&rig, json)?;
    }
    if is_wanted("scale") {
        scale::report(&rig, json)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let outcome = run().inspect_err(|error| eprintln!("error: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
