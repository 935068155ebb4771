//! The long stress run, on the driver that `CUDA_SUITE_BACKEND` names.

use std::{alloc::System, env, error::Error, process::ExitCode, time::Duration};

use cap::Cap;
use cuda_suite::{Length, Mix, Progress, Rig, Summary, resident_kib, stress, wants_gpu};

const USAGE: &str = "usage: stress [LENGTH] [SEED]
LENGTH is a number of operations, by default 1000000, or of seconds, as in 180s";

const PRINT_EVERY: Duration = Duration::from_secs(5);
const GAUGES: [&str; 5] =
    ["host resident", "Rust heap", "device used", "in use: device", "in use: pinned"];

/// Tells the program's and the library's host memory from the driver's.
#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

struct Sample {
    progress: Progress,
    /// Each of [`GAUGES`] in MiB. The simulator has no device whose memory could be measured.
    mib: [Option<f64>; 5],
}

impl Sample {
    fn take(t: &Rig, progress: Progress) -> Result<Self, Box<dyn Error>> {
        let (in_use, used) = (t.context.memory_in_use(), wants_gpu().then(|| t.device_used()));
        let bytes = [
            Some(resident_kib()? << 10),
            Some(HEAP.allocated()),
            used.transpose()?,
            Some(in_use.device),
            Some(in_use.pinned),
        ];
        Ok(Self { progress, mib: bytes.map(|bytes| Some(bytes? as f64 / f64::from(1 << 20))) })
    }

    fn print(&self) {
        let Progress { elapsed, operations } = self.progress;
        let cells = self.mib.map(|mib| mib.map_or("-".into(), |mib| format!("{mib:.1}")));
        println!("{:>8.1}{operations:>12}{}", elapsed.as_secs_f64(), columns(cells));
    }
}

fn columns(cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    cells.into_iter().map(|cell| format!("{:>16}", cell.as_ref())).collect()
}

/// The mean and the peak of one gauge, if it was measured.
fn level(samples: &[Sample], gauge: usize) -> Option<(f64, f64)> {
    let all: Vec<f64> = samples.iter().map(|sample| sample.mib[gauge]).collect::<Option<_>>()?;
    Some((all.iter().sum::<f64>() / all.len() as f64, all.into_iter().reduce(f64::max)?))
}

/// Compares the run's second quarter with its last. The first is a warm-up, in which caches fill.
fn print_comparison(samples: &[Sample], elapsed: Duration) {
    let start_of =
        |quarter| samples.partition_point(|it| it.progress.elapsed < elapsed * quarter / 4);
    let (early, late) = (&samples[start_of(1)..start_of(2)], &samples[start_of(3)..]);
    if early.is_empty() || late.is_empty() {
        return println!("the run was too short to compare its memory early and late");
    }
    let apart =
        late[late.len() / 2].progress.operations - early[early.len() / 2].progress.operations;
    println!("MiB in the second quarter of the run and in the last, {apart} operations later:");
    let titles = ["early mean", "late mean", "change", "early peak", "late peak"];
    println!("{:<16}{}", "", columns(titles));
    for (gauge, name) in GAUGES.iter().enumerate() {
        if let Some((early, late)) = level(early, gauge).zip(level(late, gauge)) {
            let cells = [early.0, late.0, late.0 - early.0, early.1, late.1];
            println!("{name:<16}{}", columns(cells.map(|mib| format!("{mib:.1}"))));
        }
    }
}

fn parse(mut args: impl Iterator<Item = String>) -> Option<(Length, u64)> {
    let text = args.next().unwrap_or("1000000".into());
    let length = match text.strip_suffix('s') {
        Some(seconds) => Length::Time(Duration::from_secs(seconds.parse().ok()?)),
        None => Length::Operations(text.parse().ok()?),
    };
    let seed = args.next().map_or(Some(0), |text| text.parse().ok())?;
    args.next().is_none().then_some((length, seed))
}

fn main() -> ExitCode {
    let Some((length, seed)) = parse(env::args().skip(1)) else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    println!("{:>8}{:>12}{}  (MiB)", "seconds", "operations", columns(GAUGES));
    let (mut samples, mut due) = (Vec::new(), Duration::ZERO);
    let Summary {
        progress: Progress { elapsed, operations },
        traffic,
        operations: kinds,
        programs,
    } = stress(Mix::Everything, length, seed, |t, progress| {
        let sample = Sample::take(t, progress)?;
        if progress.elapsed >= due {
            sample.print();
            due += PRINT_EVERY;
        }
        samples.push(sample);
        Ok(())
    });
    print!("operations of each kind:\n{kinds}of the optimized programs:\n{programs}");
    println!("{operations} operations with no wrong value, in {elapsed:.1?}");
    println!(
        "the traffic made {} launches, of which {} came after a gap; the slowest call took {:.1?}",
        traffic.launches.len(),
        traffic.gaps,
        traffic.launches.iter().max().unwrap_or(&Duration::ZERO),
    );
    print_comparison(&samples, elapsed);
    ExitCode::SUCCESS
}
