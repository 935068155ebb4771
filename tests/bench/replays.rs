//! The benchmarks of replays and captures.

use std::time::Duration;

use cuda_graph::{Applied, Graph, Replay, Values};
use cuda_suite::{Rig, folded};

use crate::{
    Result,
    chain::Chain,
    raw::Raw,
    timing::{Medians, compare, discard, timed},
};

/// The parameter is a buffer, and two take turns.
pub fn rebind(t: &Rig) -> Result<Medians> {
    const ROUNDS: usize = 1000;
    const USERS: [usize; 3] = [10, 1000, 1990];
    let (chain, raw) = (Chain::new(t, 2000)?, Raw::new(t));
    let pairs = [[t.word(0)?, t.word(0)?], [t.word(0)?, t.word(0)?]];

    let (mut plan, mut last) = (Replay::builder(&t.context), None);
    let bound = plan.parameter("bound", pairs[0][1].clone());
    for (index, &value) in chain.values.iter().enumerate() {
        let (kernels, state, is_user) =
            (t.kernels.clone(), chain.state.clone(), USERS.contains(&index));
        let describe =
            move |v: &Values| Ok(kernels.fold(if is_user { v.get(bound)? } else { &state }, value));
        last = Some(plan.add(describe, last.as_slice()));
    }
    let (mut replay, graph) = (plan.build()?, raw.enter(|| raw.build(&chain)?.with_user_object())?);
    let (baseline, nodes) = raw.enter(|| Ok((graph.instantiate()?, graph.nodes()?)))?;

    let (mut our_turns, mut their_turns) = (pairs[0].iter().cycle(), pairs[1].iter().cycle());
    let then_wait = |(time, ()): (Duration, ())| Ok(t.stream.synchronize().map(|()| time)?);
    let ours = || {
        let buffer = our_turns.next().unwrap_or(&pairs[0][0]);
        then_wait(timed(|| -> Result<()> {
            let Applied::Patched(3) = replay.rebind().swap(bound, buffer).apply()? else {
                return Err("the change took another way".into());
            };
            Ok(replay.launch(&t.stream)?)
        })?)
    };
    let theirs = || {
        let address = their_turns.next().unwrap_or(&pairs[1][0]).address();
        let update =
            |&index: &usize| baseline.update_node(nodes[index], address, chain.values[index]);
        then_wait(raw.enter(|| {
            timed(|| USERS.iter().try_for_each(update).and_then(|()| baseline.launch()))
        })?)
    };
    let medians = compare(ROUNDS, ours, theirs)?;

    let expected = folded(0, (0..ROUNDS / 2).flat_map(|_| USERS.map(|index| chain.values[index])));
    for buffer in pairs.as_flattened() {
        if buffer.to_vec()? != [expected] {
            return Err("the updates did not take effect".into());
        }
    }
    Ok(medians)
}

pub fn capture(t: &Rig) -> Result<Medians> {
    let (chain, raw) = (Chain::new(t, 1000)?, Raw::new(t));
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
