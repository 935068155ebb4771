//! The benchmarks of a replay's calls, and of captures.

use std::time::Duration;

use cuda_graph::{
    Completion, Graph, Outputs, Replay, Transfer,
    flow::{Label, Status},
};
use cuda_suite::{Rig, folded};

use crate::{
    Result,
    chain::Chain,
    raw::Raw,
    timing::{Medians, compare, discard, middle, timed},
};

const CHECK: Label = Label(0);

pub fn replay_launch(t: &Rig) -> Result<Medians> {
    const ROUNDS: usize = 5000;
    let (chain, raw) = (Chain::new(t, 100)?, Raw::new(t)?);
    let mut replay = Replay::builder(&t.context).program(|p| {
        chain.values.iter().try_for_each(|&value| p.run(t.kernels.fold(&chain.state, value)))
    })?;
    let baseline = raw.enter(|| raw.build(&chain)?.instantiate())?;
    let then_wait = |(time, ()): (Duration, ())| Ok(t.stream.synchronize().map(|()| time)?);
    let medians = compare(
        ROUNDS,
        || then_wait(timed(|| replay.launch(&t.stream))?),
        || then_wait(raw.enter(|| timed(|| baseline.launch()))?),
    )?;
    chain.check(2 * ROUNDS).map(|()| medians)
}

/// Each side has a replay of the program to itself, so that no launch pays for following a resume.
pub fn resume_call(t: &Rig) -> Result<Medians> {
    let values: Vec<_> = (0..10_000).map(|_| fastrand::u32(..)).collect();
    let resume = |replay: &mut Replay| replay.resume(CHECK, &t.stream);
    let launch = |replay: &mut Replay| replay.launch_with_outputs(&t.stream);
    middle(
        (0..5).map(|_| compare(40, calls(t, &values, 1, resume)?, calls(t, &values, 0, launch)?)),
    )
}

/// Rounds that each time one `call`, which runs a program from step `first` on. The program folds
/// `values`, has its second step in a checkpoint, and gives the result as an output.
fn calls(
    t: &Rig,
    values: &[u32],
    first: usize,
    call: impl Fn(&mut Replay) -> cuda_graph::Result<Completion<Outputs>>,
) -> Result<impl FnMut() -> Result<Duration>> {
    let (state, flag, mut plan) = (t.word(0)?, t.word(0)?, Replay::builder(&t.context));
    let result = plan.output::<u32>("result", 1);
    let mut replay = plan.program(|p| {
        let fold = |value| t.kernels.fold(&state, value);
        p.run(fold(values[0]))?;
        p.checkpoint(CHECK, &flag, |p| p.run(fold(values[1])))?;
        values[2..].iter().try_for_each(|&value| p.run(fold(value)))?;
        p.add(move |v| Transfer::new(&state, v.output(result)?))
    })?;

    // As in a real loop, the outputs of the call before are still held during each.
    let mut held = call(&mut replay)?.wait()?;
    let run = move |state| folded(state, values[first..].iter().copied());
    let mut expected = run(0);
    Ok(move || {
        let (time, completion) = timed(|| call(&mut replay))?;
        let earlier = std::mem::replace(&mut held, completion.wait()?);
        let before = expected;
        expected = run(before);
        if held.status()? != Status::Done {
            return Err("the program yielded".into());
        }
        if *earlier.read(result)? != [before] || *held.read(result)? != [expected] {
            return Err("the device computed a wrong result".into());
        }
        Ok(time)
    })
}

pub fn capture(t: &Rig) -> Result<Medians> {
    let (chain, raw) = (Chain::new(t, 1000)?, Raw::new(t)?);
    let ours = || {
        Graph::capture(&t.context, |capture| {
            let submit = |&value| capture.stream().submit(t.kernels.fold(&chain.state, value));
            Ok(chain.values.iter().try_for_each(submit)?)
        })
    };
    let medians = compare(
        200,
        || discard(timed(ours)?),
        || discard(raw.enter(|| timed(|| raw.capture(&chain)))?),
    )?;
    ours()?.0.instantiate()?.launch(&t.stream)?;
    raw.enter(|| raw.capture(&chain)?.instantiate()?.launch())?;
    chain.check(2).map(|()| medians)
}

/// Times a launch and a wait.
pub fn run(t: &Rig, replay: &mut Replay) -> cuda_graph::Result<Duration> {
    Ok(timed(|| replay.launch(&t.stream).and_then(|()| t.stream.synchronize()))?.0)
}
