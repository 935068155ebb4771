//! Times two contenders in alternating rounds.

use std::{
    env, fmt,
    process::Command,
    time::{Duration, Instant},
};

use crate::Result;

/// Each side's median, except in a benchmark that says which percentile it compares.
#[derive(Clone, Copy)]
pub struct Medians {
    pub ours_us: f64,
    pub baseline_us: f64,
}

impl Medians {
    pub fn ratio(self) -> f64 {
        self.ours_us / self.baseline_us
    }

    /// For rounds that each did the work this many times.
    pub fn per(self, repeats: usize) -> Self {
        Self {
            ours_us: self.ours_us / repeats as f64,
            baseline_us: self.baseline_us / repeats as f64,
        }
    }
}

/// How the times of many calls are distributed.
pub struct Spread {
    pub p50_us: f64,
    pub p99_us: f64,
    max_us: f64,
    samples: usize,
}

impl Spread {
    pub fn of(times: &[Duration]) -> Result<Self> {
        if times.is_empty() {
            return Err("no call was timed".into());
        }
        let mut times = times.to_vec();
        times.sort_unstable();
        let [p50_us, p99_us, max_us] = [50, 99, 100]
            .map(|percent| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e6);
        Ok(Self { p50_us, p99_us, max_us, samples: times.len() })
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50_us, p99_us, max_us, samples } = self;
        write!(f, "p50 {p50_us:.1} µs, p99 {p99_us:.1}, max {max_us:.1}, of {samples} calls")
    }
}

/// From the lowest ratio to the highest.
fn sorted(cases: impl Iterator<Item = Result<Medians>>) -> Result<Vec<Medians>> {
    let mut all = cases.collect::<Result<Vec<_>>>()?;
    if env::var_os("BENCH_CASES").is_some() {
        all.iter()
            .for_each(|case| eprintln!("{:.2} against {:.2} µs", case.ours_us, case.baseline_us));
    }
    all.sort_by(|a, b| a.ratio().total_cmp(&b.ratio()));
    Ok(all)
}

/// Of several runs of one comparison, each with its objects in other places, that with the middle ratio.
pub fn middle(placements: impl Iterator<Item = Result<Medians>>) -> Result<Medians> {
    sorted(placements).map(|all| all[all.len() / 2])
}

pub fn worst(cases: impl Iterator<Item = Result<Medians>>) -> Result<Medians> {
    sorted(cases).map(|all| all[all.len() - 1])
}

/// The case whose ratio is furthest from 1, either way.
pub fn furthest(cases: impl Iterator<Item = Result<Medians>>) -> Result<Medians> {
    let all = sorted(cases)?;
    let (lowest, highest) = (all[0], all[all.len() - 1]);
    Ok(if 1.0 - lowest.ratio() > highest.ratio() - 1.0 { lowest } else { highest })
}

/// Runs this program with one argument, and returns the numbers that it prints.
pub fn without_jit_cache<const N: usize>(argument: &str) -> Result<[f64; N]> {
    let child =
        Command::new(env::current_exe()?).arg(argument).env("CUDA_CACHE_DISABLE", "1").output()?;
    let text = String::from_utf8_lossy(&child.stdout);
    let numbers = Vec::from_iter(text.split_whitespace().flat_map(str::parse));
    let failed = |_| format!("`{argument}` failed: {}", String::from_utf8_lossy(&child.stderr));
    Ok(numbers.try_into().map_err(failed)?)
}

pub fn timed<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<(Duration, T), E> {
    let start = Instant::now();
    let value = work()?;
    Ok((start.elapsed(), value))
}

/// Destroys what a round made, off the clock and before the next.
pub fn discard<T>((time, made): (Duration, T)) -> Result<Duration> {
    drop(made);
    Ok(cuda_graph::flush().map(|()| time)?)
}

/// Keeps what a round made.
pub fn keep<T>(kept: &mut Vec<T>, (time, made): (Duration, T)) -> Duration {
    kept.push(made);
    time
}

/// Each contender times its own round, so that it can prepare and clean up off the clock. They take
/// turns at going first. The first tenth of the rounds is a warm-up.
pub fn compare(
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
    let [ours_us, baseline_us] = times.map(|mut times| {
        let times = &mut times[rounds / 10..];
        times.sort_unstable();
        times[times.len() / 2].as_secs_f64() * 1e6
    });
    Ok(Medians { ours_us, baseline_us })
}
