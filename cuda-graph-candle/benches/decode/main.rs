//! Greedy decoding with a Llama of SmolLM2-135M's shape and seeded weights in bf16, against baselines in alternating
//! rounds on a real GPU. The host reads each token, and times are for one.
//!
//! `decode [--json] [--explain] [NAME]..`

#[allow(dead_code, reason = "the example uses the rest")]
#[path = "../../examples/llama/model/mod.rs"]
mod model;
mod torch;

use std::{
    cell::RefCell,
    env,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor, cuda::cudarc::driver::sys};
use cuda_graph_candle::{Graphed, KvCache};

use crate::{
    model::{Config, Llama, seeded_weights},
    torch::Torch,
};

const TOKENS: usize = 128;
const ROWS: usize = 256;
const ROUNDS: usize = 10;

/// Our median time in microseconds, and the baseline's.
type Medians = [f64; 2];

struct Benchmark {
    name: &'static str,
    /// The highest ratio of our time to the baseline's that is acceptable.
    target: f64,
    run: fn(&Rig) -> Result<Medians>,
}

const BENCHMARKS: [Benchmark; 3] = [
    Benchmark { name: "candle_decode", target: 0.86, run: against_cudarc },
    Benchmark { name: "candle_torch", target: 1.0, run: against_torch },
    Benchmark { name: "candle_switch", target: 1.1, run: switch },
];

struct Rig {
    device: Device,
    model: Llama,
    first: Tensor,
    /// The eager run's tokens, and its time.
    expected: Vec<u32>,
    eager: Duration,
    cache: KvCache,
    step: RefCell<Graphed<Tensor, Tensor>>,
}

/// One round from an empty cache.
fn decode(
    first: &Tensor,
    cache: &KvCache,
    mut step: impl FnMut(&Tensor) -> Result<Tensor>,
) -> Result<(Vec<u32>, Duration)> {
    cache.reset()?;
    first.device().synchronize()?;
    let (mut token, mut tokens, start) = (first.clone(), Vec::new(), Instant::now());
    for _ in 0..TOKENS {
        token = step(&token)?;
        tokens.extend(token.to_vec1::<u32>()?);
    }
    Ok((tokens, start.elapsed() / TOKENS as u32))
}

impl Rig {
    fn new(device: Device) -> Result<Self> {
        let model = Llama::load(&Config::smol(), &seeded_weights(DType::BF16, &device), ROWS)?;
        let (first, cache) = (Tensor::new(&[1u32], &device)?, model.cache()?);
        let eagerly = || decode(&first, &cache, |token| Ok(model.next_token(token, &cache)?));
        let (expected, eager) = eagerly().and_then(|_| eagerly())?;
        let kept = (model.clone(), cache.clone());
        let step =
            Graphed::builder(&device).build(move |token| kept.0.next_token(token, &kept.1))?;
        Ok(Self { device, model, first, expected, eager, cache, step: step.into() })
    }

    fn checked(&self, side: &str, (tokens, time): (Vec<u32>, Duration)) -> Result<Duration> {
        let equal = tokens.iter().zip(&self.expected).take_while(|(a, b)| a == b).count();
        ensure!(equal == TOKENS, "only the first {equal} of {side} tokens are the eager run's");
        Ok(time)
    }

    fn ours(&self) -> Result<Duration> {
        let mut step = self.step.borrow_mut();
        self.checked("our", decode(&self.first, &self.cache, |token| Ok(step.run(token)?))?)
    }

    /// The median time of the call that follows an eager one.
    fn behind_a_prompt(&self) -> Result<Duration> {
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            self.cache.reset()?;
            let token = self.model.next_token(&self.first, &self.cache)?;
            self.device.synchronize()?;
            let start = Instant::now();
            let next = self.step.borrow_mut().run(&token)?.to_vec1::<u32>()?;
            times.push(start.elapsed());
            ensure!(next == self.expected[1..2], "the token is not the eager run's");
        }
        times.sort_unstable();
        Ok(times[ROUNDS / 2])
    }
}

/// The sides take turns at going first. The first tenth of the rounds is a warm-up.
fn compare(
    rounds: usize,
    mut ours: impl FnMut() -> Result<Duration>,
    mut baseline: impl FnMut() -> Result<Duration>,
) -> Result<Medians> {
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..rounds {
        for side in [round % 2, 1 - round % 2] {
            times[side].push(if side == 0 { ours()? } else { baseline()? });
        }
    }
    Ok(times.map(|mut times| {
        let times = &mut times[rounds / 10..];
        times.sort_unstable();
        times[times.len() / 2].as_secs_f64() * 1e6
    }))
}

/// The baseline's graph feeds its own token back, so it has no copies around its launch.
fn against_cudarc(rig: &Rig) -> Result<Medians> {
    let (cuda, cache) = (rig.device.as_cuda_device()?, rig.model.cache()?);
    let (stream, token) = (cuda.cuda_stream(), rig.first.copy()?);
    let step = || token.slice_set(&rig.model.next_token(&token, &cache)?, 0, 0);
    let graph = {
        let _uploads = cuda.enable_cuda_graph_htod_cache();
        step()?;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let recorded = step();
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags_enum(0));
        recorded?;
        graph?.context("nothing was captured")?
    };
    let baseline = || {
        token.slice_set(&rig.first, 0, 0)?;
        rig.checked(
            "cudarc's",
            decode(&token, &cache, |token| Ok(graph.launch().map(|()| token.clone())?))?,
        )
    };
    compare(ROUNDS, || rig.ours(), baseline)
}

fn against_torch(rig: &Rig) -> Result<Medians> {
    let mut torch = Torch::start(TOKENS, ROWS)?;
    compare(ROUNDS, || rig.ours(), || Ok(torch.round()? / TOKENS as u32))
}

/// A step of one token, behind a step of two tokens and behind another of one.
fn switch(rig: &Rig) -> Result<Medians> {
    let two = Tensor::new(&[1u32, 2], &rig.device)?;
    let behind = |before: &Tensor| -> Result<Duration> {
        let mut step = rig.step.borrow_mut();
        rig.cache.reset()?;
        step.run(before)?;
        rig.cache.reset()?;
        rig.device.synchronize()?;
        let start = Instant::now();
        let token = step.run(&rig.first)?.to_vec1::<u32>()?;
        let time = start.elapsed();
        ensure!(token == rig.expected[..1], "the token is not the eager run's");
        Ok(time)
    };
    compare(100, || behind(&two), || behind(&rig.first))
}

fn run() -> Result<()> {
    let mut names = Vec::from_iter(env::args().skip(1));
    let mut flag = |flag: &str| names.extract_if(.., |arg| arg == flag).count() > 0;
    // `cargo bench` passes the last.
    let (json, explains, _) = (flag("--json"), flag("--explain"), flag("--bench"));
    let all = BENCHMARKS.map(|benchmark| benchmark.name);
    if let Some(unknown) = names.iter().find(|name| !all.contains(&name.as_str())) {
        bail!("there is no benchmark `{unknown}`; there are {}", all.join(", "));
    }
    let rig = Rig::new(Device::new_cuda(0).context("benchmarks need a GPU")?)?;
    let gpu = rig.device.as_cuda_device()?.cuda_stream().context().name()?;
    let first_round = rig.ours();
    if explains {
        eprintln!("{}", rig.step.borrow_mut().explain()?);
    }
    let (eager, first_round) = (rig.eager.as_secs_f64() * 1e6, first_round? * TOKENS as u32);
    eprintln!("eager: {eager:.0} µs a token; our first round, with its build: {first_round:.2?}");

    eprintln!("a checked call, as behind a prompt: {:.1?}", rig.behind_a_prompt()?);

    if !json {
        println!("{gpu}");
        println!(
            "{:<22}{:>12}{:>14}{:>8}{:>8}",
            "name", "ours (µs)", "baseline (µs)", "ratio", "target"
        );
    }
    for Benchmark { name, target, run } in BENCHMARKS {
        if !names.is_empty() && !names.iter().any(|wanted| wanted == name) {
            continue;
        }
        let [ours_us, baseline_us] = run(&rig).context(name)?;
        let ratio = ours_us / baseline_us;
        if json {
            println!(
                "{{\"name\": {name:?}, \"ours_us\": {ours_us:.3}, \"baseline_us\": {baseline_us:.3}, \
                 \"ratio\": {ratio:.3}, \"gpu\": {gpu:?}}}"
            );
        } else {
            let verdict = if ratio <= target { "" } else { "  missed" };
            println!(
                "{name:<22}{ours_us:>12.3}{baseline_us:>14.3}{ratio:>8.3}{target:>8.2}{verdict}"
            );
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let outcome = run().inspect_err(|error| eprintln!("error: {error:#}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
