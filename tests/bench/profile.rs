//! How well the profiler's times agree with those of events.

use std::time::Duration;

use cuda_graph::{DeviceBuffer, DevicePtr, Event, EventRecord, Grid, Launch, Replay};
use cuda_suite::Rig;

use crate::{
    Result,
    timing::{self, Medians, compare},
};

const RUNS: u32 = 50;

/// The time of one of many launches in a row, between two events. A gate holds the stream until all are queued.
fn between_events(t: &Rig, launch: &Launch) -> Result<Duration> {
    let (start, end, gate) = (Event::timed(&t.context)?, Event::timed(&t.context)?, t.gate()?);
    t.stream.submit(EventRecord::new(&start))?;
    (0..RUNS).try_for_each(|_| t.stream.submit(launch))?;
    t.stream.submit(EventRecord::new(&end))?;
    gate.open();
    t.stream.synchronize()?;
    Ok(end.elapsed_since(&start)? / RUNS)
}

/// The mean of the loop's one step.
fn profiled(t: &Rig, replay: &mut Replay) -> Result<Duration> {
    let (profile, ()) = replay.profile(|replay| replay.launch(&t.stream))?;
    let step = profile.steps().iter().find(|step| step.runs == u64::from(RUNS));
    Ok(step.ok_or("the profile has missed a step")?.mean())
}

/// Of kernels from under 20 µs to nearly a millisecond, with large grids and with one thread, that on which the two differ most.
pub fn profile_error(t: &Rig) -> Result<Medians> {
    let scale = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
    let (x, words) = (
        DeviceBuffer::<f32>::zeroed(&t.context, 1 << 28)?,
        DeviceBuffer::<u32>::zeroed(&t.context, 1 << 12)?,
    );
    // SAFETY: it touches that many elements.
    let wide = [7 << 20, 1 << 23, 1 << 24, 1 << 26, 1 << 28]
        .map(|len| unsafe { scale.launch(Grid::covering(len, 256), (&x, 2.0, len as u32)) });
    let (out, input) = (t.word(0)?, |len| words.slice(..len));
    let narrow = [input(1 << 10)?, input(1 << 11)?, input(1 << 12)?]
        .map(|input| t.kernels.mix(&out, &input, 1, 0));
    timing::furthest(wide.iter().chain(&narrow).map(|launch| {
        let mut replay =
            Replay::builder(&t.context).program(|p| p.repeat(RUNS, |p| p.run(launch)))?;
        compare(10, || profiled(t, &mut replay), || between_events(t, launch))
    }))
}
