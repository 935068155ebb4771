//! The benchmarks of a decoder that is written as a plain sequence of steps.

mod model;
mod step;

use std::{sync::Arc, time::Duration};

use cuda_graph::{DeviceBuffer, Module, Replay, handles, transfer::copy};
use cuda_suite::{Rig, edges_of};
use fastrand::Rng;

pub use self::step::PTX;
use self::{
    model::{Model, SIZES_1B, SIZES_8B, SIZES_135M, Sizes, random},
    step::Bf16,
};
use crate::{
    Result,
    raw::{PackedLaunch, Raw, RawExec, chain_edges},
    replays,
    timing::{Medians, compare, discard, keep, timed},
};

/// By step, those that it follows.
type Edges = Vec<Vec<usize>>;

/// A model, with all that either side needs before it describes a graph.
struct Decoder<'a> {
    t: &'a Rig,
    model: Model,
    /// The baseline's, by number.
    _temporaries: Arc<[DeviceBuffer<Bf16>]>,
    /// The baseline's, by step.
    launches: Vec<PackedLaunch>,
    /// The baseline's, which has the PTX as it was compiled.
    _module: handles::Module,
}

impl<'a> Decoder<'a> {
    fn new(t: &'a Rig, sizes: Sizes) -> cuda_graph::Result<Self> {
        Self::of(t, &Module::from_ptx(&t.context, PTX)?, sizes)
    }

    /// `ours` is the module of our side.
    fn of(t: &'a Rig, ours: &Module, sizes: Sizes) -> cuda_graph::Result<Self> {
        let model = Model::new(&t.context, ours, sizes)?;
        let temporaries =
            model.temporaries.iter().map(|&len| DeviceBuffer::zeroed(&t.context, len));
        let temporaries = temporaries.collect::<cuda_graph::Result<Arc<[_]>>>()?;
        let module = handles::Module::from_ptx(t.context.handle(), PTX)?;
        // SAFETY: each temporary is an allocation of its length. This holds them, the steps and the
        // module, and `decode` waits for each launch.
        let launches =
            model.steps.iter().map(|step| unsafe { step.raw_launch(&module, &temporaries) });
        let launches = launches.collect::<cuda_graph::Result<_>>()?;
        Ok(Self { t, model, _temporaries: temporaries, launches, _module: module })
    }

    /// Our side.
    fn replay(&self) -> cuda_graph::Result<Replay> {
        Replay::builder(&self.t.context).program(|p| {
            let lens = self.model.temporaries.iter();
            let keys = Arc::<[_]>::from_iter(lens.map(|&len| p.scratch_uninit("temporary", len)));
            self.model.steps.iter().try_for_each(|step| {
                let (step, keys) = (step.clone(), keys.clone());
                // SAFETY: each temporary has its length, and is aligned as an allocation is.
                p.add(move |v| unsafe { step.launch(|number| v.scratch(keys[number])) })
            })
        })
    }

    /// What stream capture gives.
    fn chain(&self) -> Edges {
        chain_edges(self.launches.len())
    }

    /// The edges that our side has, which are those that one would wire by hand.
    fn branches(&self) -> Result<Edges> {
        let mut edges = vec![Vec::new(); self.launches.len()];
        for (from, to, _) in edges_of(&self.replay()?.to_dot()?) {
            edges.get_mut(to).ok_or("the replay's graph has more nodes than steps")?.push(from);
        }
        Ok(edges)
    }

    fn wired<'r>(&self, raw: &'r Raw, edges: &Edges) -> cuda_graph::Result<RawExec<'r>> {
        raw.enter(|| raw.wire(&self.launches, edges)?.0.instantiate())
    }

    /// Gives the residual the embedding of `token`, and returns the time and the result of `run`, which
    /// launches and waits. A step that starts too early shows only if the token before was another.
    fn decode(
        &self,
        token: usize,
        run: impl FnOnce() -> cuda_graph::Result<Duration>,
    ) -> Result<(Duration, Vec<Bf16>)> {
        const EXPONENT: Bf16 = 0x7f80;
        const MAGNITUDE: Bf16 = 0x7fff;
        let residual = &self.model.residual;
        let embedding = random(&mut Rng::with_seed(token as u64), residual.len(), 1.0);
        copy(&embedding[..], residual, Some(&self.t.stream))?;
        self.t.stream.synchronize()?;

        let (time, result) = (run()?, residual.to_vec()?);
        if result.iter().any(|bits| bits & EXPONENT == EXPONENT) {
            return Err("the result is not finite".into());
        }
        if result == embedding || result.iter().all(|bits| bits & MAGNITUDE == 0) {
            return Err("the decoder computed nothing".into());
        }
        Ok((time, result))
    }

    fn ours(&self, token: usize, replay: &mut Replay) -> Result<(Duration, Vec<Bf16>)> {
        self.decode(token, || replays::run(self.t, replay))
    }

    fn theirs(&self, token: usize, exec: &RawExec) -> Result<(Duration, Vec<Bf16>)> {
        self.decode(token, || exec.run())
    }

    /// Each round has a token of its own.
    fn against(&self, edges: &Edges, rounds: usize) -> Result<Medians> {
        let raw = Raw::new(self.t)?;
        let (mut replay, baseline) = (self.replay()?, self.wired(&raw, edges)?);
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        let medians = compare(
            rounds,
            || self.ours(ours.len(), &mut replay).map(|run| keep(&mut ours, run)),
            || self.theirs(theirs.len(), &baseline).map(|run| keep(&mut theirs, run)),
        )?;
        if ours == theirs { Ok(medians) } else { Err("the bits differ from the baseline's".into()) }
    }

    fn against_chain(&self, rounds: usize) -> Result<Medians> {
        self.against(&self.chain(), rounds)
    }
}

/// Its kernels have no waits, so none starts early.
pub fn decoder_ordered(t: &Rig) -> Result<Medians> {
    Decoder::of(t, &Module::from_ptx_unchanged(&t.context, PTX)?, SIZES_135M)?.against_chain(500)
}

pub fn decoder_135m(t: &Rig) -> Result<Medians> {
    Decoder::new(t, SIZES_135M)?.against_chain(500)
}

pub fn decoder_1b(t: &Rig) -> Result<Medians> {
    Decoder::new(t, SIZES_1B)?.against_chain(300)
}

pub fn decoder_8b(t: &Rig) -> Result<Medians> {
    Decoder::new(t, SIZES_8B)?.against_chain(100)
}

pub fn decoder_wired(t: &Rig) -> Result<Medians> {
    let decoder = Decoder::new(t, SIZES_135M)?;
    decoder.against(&decoder.branches()?, 500)
}

pub fn replay_build(t: &Rig) -> Result<Medians> {
    let (decoder, raw) = (Decoder::new(t, SIZES_135M)?, Raw::new(t)?);
    let edges = decoder.branches()?;
    let baseline = || {
        let (graph, _) = raw.wire(&decoder.launches, &edges)?;
        Ok((graph.instantiate()?, graph))
    };
    let medians = compare(
        100,
        || discard(timed(|| decoder.replay())?),
        || discard(raw.enter(|| timed(baseline))?),
    )?;

    let (mut replay, wired) = (decoder.replay()?, raw.enter(baseline)?.0);
    let results = [decoder.ours(0, &mut replay)?.1, decoder.theirs(1, &wired)?.1];
    let chain = decoder.wired(&raw, &decoder.chain())?;
    for (token, result) in results.iter().enumerate() {
        if *result != decoder.theirs(token, &chain)?.1 {
            return Err("the bits differ from a chain's".into());
        }
    }
    Ok(medians)
}
