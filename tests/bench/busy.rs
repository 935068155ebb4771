//! Work in a context that is never idle: what it costs other threads, and what they cost it.

use std::{
    hint, thread,
    time::{Duration, Instant},
};

use cuda_graph::{DeviceBuffer, Fill, PinnedBuffer, flush};
use cuda_suite::{Lanes, Rig, TOPOLOGIES, Topology, Traffic, TrafficLog};

use crate::{
    Result,
    link::expect,
    timing::{Medians, Spread, timed},
};

/// It makes 240 launches a second, and leaves two of the device's eight queues free.
const TRAFFIC: Traffic = Traffic { streams: 6, milliseconds: 25, limit: LIMIT };
/// The least number of launch calls for each side, so that eight lie beyond the 99th percentile.
const SAMPLES: usize = 800;
/// A round repeats the whole work until it has lasted this long.
const ROUND: Duration = Duration::from_millis(1200);
/// A side is cut short when its rounds have taken this long in all.
const LIMIT: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Ours,
    Baseline,
}

const SIDES: [Side; 2] = [Side::Ours, Side::Baseline];

impl Side {
    fn name(self) -> &'static str {
        if self == Self::Ours { "ours" } else { "baseline" }
    }
}

/// One side's rounds so far.
#[derive(Default)]
struct Tally {
    log: TrafficLog,
    steps: usize,
    time: Duration,
}

impl Tally {
    fn wants_more(&self) -> bool {
        self.log.launches.len() < SAMPLES && self.time < LIMIT
    }
}

/// Compares the 99th percentile of the traffic's launch calls beside each side's work, which is `step` for
/// each index below `steps`. The work goes on for as long as calls are timed, so no quiet time dilutes them.
fn compare_launches(
    t: &Rig,
    name: &str,
    steps: usize,
    mut step: impl FnMut(Side, usize) -> Result<()>,
) -> Result<Medians> {
    let mut tallies = [Tally::default(), Tally::default()];
    while tallies.iter().any(Tally::wants_more) {
        for (side, tally) in SIDES.into_iter().zip(&mut tallies).filter(|it| it.1.wants_more()) {
            // The first step is the warm-up.
            step(side, 0)?;
            let limit = LIMIT - tally.time;
            let (time, log) = Traffic { limit, ..TRAFFIC }.beside(t, || {
                let start = Instant::now();
                while start.elapsed() < limit
                    && (tally.steps % steps > 0 || start.elapsed() < ROUND)
                {
                    step(side, tally.steps % steps)?;
                    tally.steps += 1;
                }
                flush()?;
                Ok(start.elapsed())
            })?;
            tally.time += time;
            tally.log.merge(log);
            // What one side has left to release must not stall the other's round.
            flush()?;
            t.context.trim()?;
        }
    }
    let [ours, baseline] = SIDES.map(|side| -> Result<f64> {
        let Tally { log, steps: done, time } = &tallies[side as usize];
        let (spread, repeats) = (Spread::of(&log.launches)?, *done as f64 / steps as f64);
        eprintln!(
            "  {name}, {}: {spread}\n    the work took {time:.2?} for {repeats:.2} times{}; \
             longest turn of a thread {:.1?}, gaps in the traffic {}",
            side.name(),
            if *time < LIMIT { "" } else { ", and was CUT SHORT" },
            log.longest_turn,
            log.gaps,
        );
        Ok(spread.p99_us)
    });
    Ok(Medians { ours_us: ours?, baseline_us: baseline? })
}

/// A step makes and launches one executable of each topology, waits, and drops them. A wait for each would
/// spend most of the time behind the traffic, whose queues the branches share.
pub fn busy_executables(t: &Rig) -> Result<Medians> {
    const EXECUTABLES: usize = 1100;
    let (mut lanes, each) = (Lanes::new(t, fastrand::u64(..))?, TOPOLOGIES.len());
    let ones = TOPOLOGIES.map(|topology| vec![1; topology.widths.iter().sum()]);
    let chains = ones.each_ref().map(|widths| Topology { widths, passes: 1 });
    let medians =
        compare_launches(t, "busy_executables", EXECUTABLES.div_ceil(each), |side, step| {
            let topologies = if side == Side::Ours { TOPOLOGIES } else { chains };
            let topologies = topologies.into_iter().take(EXECUTABLES - step * each);
            let execs = topologies.map(|it| lanes.launch(t, it)).collect::<Result<Vec<_>, _>>()?;
            t.stream.synchronize()?;
            drop(execs);
            Ok(())
        })?;
    lanes.check(t)?;
    Ok(medians)
}

/// The work is 32 buffers, one at a time. Ours grow: each has a random size within the next 8 MiB.
pub fn busy_pinned(t: &Rig) -> Result<Medians> {
    const STRIDE: usize = 8 << 20;
    compare_launches(t, "busy_pinned", (256 << 20) / STRIDE, |side, step| {
        let len = match side {
            Side::Ours => step * STRIDE + fastrand::usize(2..=STRIDE),
            Side::Baseline => 4096,
        };
        let buffer = PinnedBuffer::<u8>::zeroed(&t.context, len)?;
        let mut bytes = buffer.write()?;
        expect([bytes[0], bytes[len - 1]] == [0; 2])?;
        (bytes[0], bytes[len - 1]) = (1, 1);
        drop(bytes);
        drop(buffer);
        // Without a pause, small buffers outrun their release, and the baseline allocates all the time.
        thread::sleep(Duration::from_millis(1));
        Ok(())
    })
}

/// Times calls a millisecond apart, so that they meet the traffic at different points of its graphs.
fn time_zeroed(t: &Rig) -> Result<Vec<(Duration, DeviceBuffer<u8>)>> {
    let call = |_| {
        // A sleep would add the core's waking up to both sides.
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(1) {
            hint::spin_loop();
        }
        Ok(timed(|| DeviceBuffer::zeroed(&t.context, 1024))?)
    };
    (0..16).map(call).collect()
}

pub fn busy_zeroed(t: &Rig) -> Result<Medians> {
    let mut times = [Vec::new(), Vec::new()];
    // The first round is the warm-up.
    for round in 0..7 {
        for side in SIDES {
            let calls = match side {
                Side::Ours => Traffic { streams: 12, ..TRAFFIC }.beside(t, || time_zeroed(t))?.0,
                Side::Baseline => time_zeroed(t)?,
            };
            for (time, buffer) in calls {
                times[side as usize].extend((round > 0).then_some(time));
                expect(buffer.to_vec()? == [0; 1024])?;
                // Whoever gets this memory next must really clear it.
                t.stream.submit(Fill::new(&buffer, 0xff)?)?;
            }
            t.stream.synchronize()?;
            flush()?;
        }
    }
    let [ours, baseline] = SIDES.map(|side| -> Result<f64> {
        let spread = Spread::of(&times[side as usize])?;
        eprintln!("  busy_zeroed, {}: {spread}", side.name());
        Ok(spread.p50_us)
    });
    Ok(Medians { ours_us: ours?, baseline_us: baseline? })
}
