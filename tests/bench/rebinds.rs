//! The benchmarks that change a replay's parameter and launch it. The parameter is a buffer, and two
//! take turns.

use std::time::Duration;

use cuda_graph::{Applied, DeviceBuffer, Parameter, Replay, Values, sys};
use cuda_suite::{Rig, folded};

use crate::{
    Result,
    chain::Chain,
    raw::{self, PackedLaunch, Raw, chain_edges},
    timing::{Medians, compare, middle, timed},
};

const STEPS: usize = 2000;
/// The steps that use the parameter.
const USERS: [usize; 3] = [10, 1000, 1990];
const PLACEMENTS: usize = 7;
const ROUNDS: usize = 150;

/// Each change follows a wait for the launch before, and so finds the host's caches cold.
pub fn rebind(t: &Rig) -> Result<Medians> {
    middle((0..PLACEMENTS).map(|_| with_explicit_edges(t, ROUNDS, 1)))
}

/// The host runs ahead of the device.
pub fn rebind_ahead(t: &Rig) -> Result<Medians> {
    with_explicit_edges(t, 60, 16)
}

/// As `rebind`, for a program, whose edges come from what its steps read and write.
pub fn rebind_inferred(t: &Rig) -> Result<Medians> {
    middle((0..PLACEMENTS).map(|_| with_inferred_edges(t)))
}

/// Each round makes `changes` changes, each with its launch. The baseline is told which buffer's turn it is.
fn compare_changes(
    t: &Rig,
    (rounds, changes): (usize, usize),
    (mut replay, bound): (Replay, Parameter<DeviceBuffer<u32>>),
    pair: &[DeviceBuffer<u32>; 2],
    baseline: impl Fn(usize) -> Result<(), sys::Error>,
) -> Result<Medians> {
    let raw = Raw::new(t)?;
    let (mut our_turns, mut their_turns) = (pair.iter().cycle(), (0..2).cycle());
    let mut ours = |buffer| -> Result<()> {
        let Applied::Patched(3) = replay.rebind().swap(bound, buffer).apply()? else {
            return Err("the change took another way".into());
        };
        Ok(replay.launch(&t.stream)?)
    };
    let mut theirs = || their_turns.by_ref().take(changes).try_for_each(&baseline);
    let then_wait = |(time, ()): (Duration, ())| Ok(t.stream.synchronize().map(|()| time)?);
    let medians = compare(
        rounds,
        || then_wait(timed(|| our_turns.by_ref().take(changes).try_for_each(&mut ours))?),
        || then_wait(raw.enter(|| timed(&mut theirs))?),
    )?;
    Ok(medians.per(changes))
}

fn with_explicit_edges(t: &Rig, rounds: usize, changes: usize) -> Result<Medians> {
    let (chain, raw) = (Chain::new(t, STEPS)?, Raw::new(t)?);
    let [ours, theirs] = [[t.word(0)?, t.word(0)?], [t.word(0)?, t.word(0)?]];

    let (mut plan, mut last) = (Replay::builder(&t.context), None);
    let bound = plan.parameter("bound", ours[1].clone());
    for (index, &value) in chain.values.iter().enumerate() {
        let (kernels, state, is_user) =
            (t.kernels.clone(), chain.state.clone(), USERS.contains(&index));
        let describe =
            move |v: &Values| Ok(kernels.fold(if is_user { v.get(bound)? } else { &state }, value));
        last = Some(plan.add(describe, last.as_slice()));
    }
    let (replay, graph) = (plan.build()?, raw.enter(|| raw.build(&chain))?);
    let (baseline, nodes) = raw.enter(|| Ok((graph.instantiate()?, graph.nodes()?)))?;

    let medians = compare_changes(t, (rounds, changes), (replay, bound), &ours, |turn| {
        let update = |&index: &usize| {
            baseline.update_node(nodes[index], theirs[turn].address(), chain.values[index])
        };
        USERS.iter().try_for_each(update).and_then(|()| baseline.launch())
    })?;

    let expected =
        folded(0, (0..rounds * changes / 2).flat_map(|_| USERS.map(|index| chain.values[index])));
    for buffer in ours.iter().chain(&theirs) {
        if buffer.to_vec()? != [expected] {
            return Err("the updates did not take effect".into());
        }
    }
    Ok(medians)
}

/// The parameter is a log, to which its users append the state that the steps around them write. So each
/// step needs the one before, and both sides run a chain.
fn with_inferred_edges(t: &Rig) -> Result<Medians> {
    let values: Vec<_> = (0..STEPS).map(|_| fastrand::u32(..)).collect();
    let (our_state, their_state, raw) = (t.word(0)?, t.word(0)?, Raw::new(t)?);
    let [ours, theirs] = [[t.log()?, t.log()?], [t.log()?, t.log()?]];

    let mut plan = Replay::builder(&t.context);
    let bound = plan.parameter("bound", ours[1].clone());
    let replay = plan.program(|p| {
        values.iter().enumerate().try_for_each(|(index, &value)| {
            let (kernels, state) = (t.kernels.clone(), our_state.clone());
            if USERS.contains(&index) {
                p.add(move |v| Ok(kernels.append(v.get(bound)?, &state)))
            } else {
                p.add(move |_| Ok(kernels.fold(&state, value)))
            }
        })
    })?;

    let (fold, append) = (raw::function(t, "fold")?, raw::function(t, "append")?);
    let state = their_state.address();
    // SAFETY: one thread touches the state, and a log that has room for all rounds. They
    // are held here, and each round waits for its launch.
    let launch = |index: usize, turn: usize| unsafe {
        if USERS.contains(&index) {
            PackedLaunch::new(append, [1, 1], &[theirs[turn].address(), state], &[])
        } else {
            PackedLaunch::new(fold, [1, 1], &[state], &[values[index]])
        }
    };
    let launches: Vec<_> = (0..STEPS).map(|index| launch(index, 1)).collect();
    let appends = [0, 1].map(|turn| launch(USERS[0], turn));
    let (graph, nodes) = raw.enter(|| raw.wire(&launches, &chain_edges(STEPS)))?;
    let baseline = raw.enter(|| graph.instantiate())?;

    let medians = compare_changes(t, (ROUNDS, 1), (replay, bound), &ours, |turn| {
        let update = |&index: &usize| baseline.set_launch(nodes[index], &appends[turn]);
        USERS.iter().try_for_each(update).and_then(|()| baseline.launch())
    })?;

    for (log, expected) in ours.iter().chain(&theirs).zip(expected_logs(&values).iter().cycle()) {
        if t.entries(log)? != *expected {
            return Err("the device computed a wrong result".into());
        }
    }
    Ok(medians)
}

fn expected_logs(values: &[u32]) -> [Vec<u32>; 2] {
    let (mut logs, mut state) = ([Vec::new(), Vec::new()], 0);
    for round in 0..ROUNDS {
        for (index, &value) in values.iter().enumerate() {
            if USERS.contains(&index) {
                logs[round % 2].push(state);
            } else {
                state = folded(state, [value]);
            }
        }
    }
    logs
}
