//! The graph benchmarks.

use std::time::Duration;

use cuda_graph::{DeviceBuffer, Executable, Node, Stream};
use cuda_suite::{Rig, folded};

use crate::{
    Result,
    chain::Chain,
    raw::Raw,
    timing::{Medians, compare, discard, keep, timed},
};

/// Node updates in one round.
const UPDATES: usize = 1000;

/// On the baseline's stream, whose raw handle is given out, so that anyone might capture it.
pub fn launch(t: &Rig) -> Result<Medians> {
    launch_on(t, &t.stream)
}

pub fn launch_unlent(t: &Rig) -> Result<Medians> {
    launch_on(t, &Stream::new(&t.context)?)
}

fn launch_on(t: &Rig, stream: &Stream) -> Result<Medians> {
    const ROUNDS: usize = 5000;
    let (chain, raw) = (Chain::new(t, 100)?, Raw::new(t)?);
    let exec = chain.build(t)?.0.instantiate()?;
    let baseline = raw.enter(|| raw.build(&chain)?.with_user_object()?.instantiate())?;
    let then_wait =
        |(time, ()): (Duration, ()), on: &Stream| Ok(on.synchronize().map(|()| time)?);
    let medians = compare(
        ROUNDS,
        || then_wait(timed(|| exec.launch(stream))?, stream),
        || then_wait(raw.enter(|| timed(|| baseline.launch()))?, &t.stream),
    )?;
    chain.check(2 * ROUNDS).map(|()| medians)
}

pub fn replay(t: &Rig) -> Result<Medians> {
    const ROUNDS: usize = 500;
    let (chain, raw) = (Chain::new(t, 1000)?, Raw::new(t)?);
    let exec = chain.build(t)?.0.instantiate()?;
    let baseline = raw.enter(|| raw.build(&chain)?.instantiate())?;
    let medians = compare(
        ROUNDS,
        || Ok(timed(|| exec.launch(&t.stream).and_then(|()| t.stream.synchronize()))?.0),
        || Ok(baseline.run()?),
    )?;
    chain.check(2 * ROUNDS).map(|()| medians)
}

/// Each graph is built in memory that no earlier one has used, as when a program starts.
pub fn build(t: &Rig) -> Result<Medians> {
    let (chain, raw) = (Chain::new(t, 1000)?, Raw::new(t)?);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    let medians = compare(
        200,
        || Ok(keep(&mut ours, timed(|| chain.build(t))?)),
        || Ok(keep(&mut theirs, raw.enter(|| timed(|| raw.build(&chain)))?)),
    )?;
    ours[0].0.instantiate()?.launch(&t.stream)?;
    raw.enter(|| theirs[0].instantiate()?.launch())?;
    chain.check(2).map(|()| medians)
}

/// Each graph is built right after the one before was destroyed, in the memory that it left.
pub fn build_again(t: &Rig) -> Result<Medians> {
    let (chain, raw) = (Chain::new(t, 1000)?, Raw::new(t)?);
    let medians = compare(
        300,
        || discard(timed(|| chain.build(t))?),
        || discard(raw.enter(|| timed(|| raw.build(&chain)))?),
    )?;
    chain.build(t)?.0.instantiate()?.launch(&t.stream)?;
    raw.enter(|| raw.build(&chain)?.instantiate()?.launch())?;
    chain.check(2).map(|()| medians)
}

pub fn instantiate(t: &Rig) -> Result<Medians> {
    let (chain, raw) = (Chain::new(t, 1000)?, Raw::new(t)?);
    let (graph, baseline) = (chain.build(t)?.0, raw.enter(|| raw.build(&chain))?);
    let medians = compare(
        200,
        || discard(timed(|| graph.instantiate())?),
        || discard(raw.enter(|| timed(|| baseline.instantiate()))?),
    )?;
    graph.instantiate()?.launch(&t.stream)?;
    raw.enter(|| baseline.instantiate()?.launch())?;
    chain.check(2).map(|()| medians)
}

pub fn clone(t: &Rig) -> Result<Medians> {
    let (chain, raw) = (Chain::new(t, 10_000)?, Raw::new(t)?);
    let (graph, baseline) = (chain.build(t)?.0, raw.enter(|| raw.build(&chain))?);
    let medians = compare(
        20,
        || discard(timed(|| graph.try_clone())?),
        || discard(raw.enter(|| timed(|| baseline.try_clone()))?),
    )?;
    graph.try_clone()?.instantiate()?.launch(&t.stream)?;
    raw.enter(|| baseline.try_clone()?.instantiate()?.launch())?;
    chain.check(2).map(|()| medians)
}

/// An executable whose last node is bound to one buffer after another.
struct Rebound<'a> {
    t: &'a Rig,
    exec: Executable,
    node: Node,
    value: u32,
}

impl<'a> Rebound<'a> {
    fn new(t: &'a Rig, chain: &Chain) -> Result<Self> {
        let (graph, node) = chain.build(t)?;
        Ok(Self { t, exec: graph.instantiate()?, node, value: fastrand::u32(..) })
    }

    /// Makes `count` updates, going round `buffers`.
    fn update(&mut self, buffers: &[DeviceBuffer<u32>], count: usize) -> Result<Duration> {
        let update =
            |state| self.exec.update_node(&self.node, self.t.kernels.fold(state, self.value));
        Ok(timed(|| buffers.iter().cycle().take(count).try_for_each(update))?.0)
    }

    fn check(&self, bound: &DeviceBuffer<u32>) -> Result<()> {
        check_folds(bound, self.value, || Ok(self.exec.launch(&self.t.stream)?))
    }
}

fn check_folds(
    state: &DeviceBuffer<u32>,
    value: u32,
    run: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let expected = folded(state.to_vec()?[0], [value]);
    run()?;
    if state.to_vec()? == [expected] {
        Ok(())
    } else {
        Err("the update did not take effect".into())
    }
}

fn random_words(t: &Rig, count: usize) -> Result<Vec<DeviceBuffer<u32>>> {
    (0..count).map(|_| Ok(t.word(fastrand::u32(..))?)).collect()
}

pub fn node_update(t: &Rig) -> Result<Medians> {
    let (chain, raw, pair) = (Chain::new(t, 100)?, Raw::new(t)?, random_words(t, 2)?);
    let (mut ours, graph) = (Rebound::new(t, &chain)?, raw.enter(|| raw.build(&chain))?);
    let (baseline, value) = (raw.enter(|| graph.instantiate())?, ours.value);
    let addresses = [pair[0].address(), pair[1].address()];
    let raw_round = || {
        (0..UPDATES).try_for_each(|index| {
            baseline.update_node(graph.last_node(), addresses[index % 2], value)
        })
    };
    let medians =
        compare(500, || ours.update(&pair, UPDATES), || Ok(raw.enter(|| timed(raw_round))?.0))?;
    ours.check(&pair[1])?;
    check_folds(&pair[1], value, || Ok(raw.enter(|| baseline.launch())?))?;
    Ok(medians.per(UPDATES))
}

/// The worst of three, each against the first thousand updates of a new executable: two buffers in
/// turn after a million updates, the same after 100,000 distinct buffers, and yet more distinct ones.
pub fn node_update_late(t: &Rig) -> Result<Medians> {
    const ROUNDS: usize = 40;
    let (chain, pair) = (Chain::new(t, 100)?, random_words(t, 2)?);
    let (early, late) = (random_words(t, 100_000)?, random_words(t, 2 * ROUNDS * UPDATES)?);
    let (ours, theirs) = late.split_at(ROUNDS * UPDATES);
    let against_new = |aged: &mut Rebound,
                       ours: &[DeviceBuffer<u32>],
                       theirs: &[DeviceBuffer<u32>]| {
        let (mut ours, mut theirs) = (ours.chunks(UPDATES).cycle(), theirs.chunks(UPDATES).cycle());
        let mut bound = &pair[..];
        let aged_round = || {
            bound = ours.next().unwrap_or_default();
            aged.update(bound, UPDATES)
        };
        let new_round = || {
            let mut new = Rebound::new(t, &chain)?;
            discard((new.update(theirs.next().unwrap_or_default(), UPDATES)?, new))
        };
        let medians = compare(ROUNDS, aged_round, new_round)?;
        aged.check(&bound[bound.len() - 1]).map(|()| medians.per(UPDATES))
    };

    let (mut repeated, mut distinct) = (Rebound::new(t, &chain)?, Rebound::new(t, &chain)?);
    repeated.update(&pair, 1_000_000)?;
    distinct.update(&early, early.len())?;
    let all = [
        against_new(&mut repeated, &pair, &pair)?,
        against_new(&mut distinct, &pair, &pair)?,
        against_new(&mut distinct, ours, theirs)?,
    ];
    Ok(all.into_iter().fold(all[0], |a, b| if a.ratio() < b.ratio() { b } else { a }))
}

pub fn whole_update(t: &Rig) -> Result<Medians> {
    const ROUNDS: usize = 300;
    let (chains, raw) = ([Chain::new(t, 1000)?, Chain::new(t, 1000)?], Raw::new(t)?);
    let graphs = [chains[0].build(t)?.0, chains[1].build(t)?.0];
    let raw_graphs = raw.enter(|| Ok([raw.build(&chains[0])?, raw.build(&chains[1])?]))?;
    let (mut exec, baseline) =
        (graphs[1].instantiate()?, raw.enter(|| raw_graphs[1].instantiate())?);
    // Two graphs in turn, so that every node changes. An odd number of rounds ends on the first.
    let (mut our_turn, mut their_turn) = (0, 0);
    let next = |turn: &mut usize| std::mem::replace(turn, 1 - *turn);
    let medians = compare(
        ROUNDS + 1,
        || discard(timed(|| exec.update(&graphs[next(&mut our_turn)]))?),
        || discard(raw.enter(|| timed(|| baseline.update(&raw_graphs[next(&mut their_turn)])))?),
    )?;
    exec.launch(&t.stream)?;
    raw.enter(|| baseline.launch())?;
    chains[0].check(2).map(|()| medians)
}

pub fn eager(t: &Rig) -> Result<Medians> {
    eager_on(t, &Stream::new(&t.context)?)
}

/// On the baseline's stream, whose raw handle is given out, so that anyone might capture it.
pub fn eager_lent(t: &Rig) -> Result<Medians> {
    eager_on(t, &t.stream)
}

fn eager_on(t: &Rig, stream: &Stream) -> Result<Medians> {
    const ROUNDS: usize = 200;
    let (chain, raw) = (Chain::new(t, 1000)?, Raw::new(t)?);
    let ours = || {
        let submit = |&value| stream.submit(t.kernels.fold(&chain.state, value));
        chain.values.iter().try_for_each(submit).and_then(|()| stream.synchronize())
    };
    let baseline = || {
        let launch = |&value| raw.launch_kernel(chain.state.address(), value);
        chain.values.iter().try_for_each(launch).and_then(|()| raw.synchronize())
    };
    let medians = compare(ROUNDS, || Ok(timed(ours)?.0), || Ok(raw.enter(|| timed(baseline))?.0))?;
    chain.check(2 * ROUNDS).map(|()| medians)
}
