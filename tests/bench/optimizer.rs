//! The benchmarks of plain chains, and of programs against themselves with no optimization.

use cuda_graph::{
    DeviceBuffer, DevicePtr, Fill, Grid, Kernel, Launch, Module, Replay, Transfer, flow::Sequence,
};
use cuda_suite::{PTX, Rig};
use fastrand::Rng;

use crate::{
    Result,
    raw::{self, PackedLaunch, Raw, chain_edges},
    replays::run,
    timing::{Medians, compare, worst},
};

type Built<T = ()> = cuda_graph::Result<T>;

const BLOCK: usize = 256;

/// What one side works on. Both start from the same numbers.
struct Side {
    module: Module,
    scale: Kernel<(DevicePtr<f32>, f32, u32)>,
    x: DeviceBuffer<f32>,
}

impl Side {
    fn new(t: &Rig, module: Module, len: usize) -> Built<Self> {
        let mut rng = Rng::with_seed(1);
        let x = DeviceBuffer::from_slice(
            &t.context,
            &Vec::from_iter((0..len).map(|_| 1.0 + rng.f32())),
        )?;
        Ok(Self { scale: module.kernel("scale")?, module, x })
    }

    /// Ours, and one with the PTX as it was compiled.
    fn both(t: &Rig, len: usize) -> Built<[Self; 2]> {
        let unchanged = Module::from_ptx_unchanged(&t.context, PTX)?;
        Ok([Self::new(t, t.kernels.module.clone(), len)?, Self::new(t, unchanged, len)?])
    }

    fn scale(&self, x: &DeviceBuffer<f32>, factor: f32) -> Launch {
        // SAFETY: it touches each element once.
        unsafe {
            self.scale.launch(Grid::covering(x.len(), BLOCK as u32), (x, factor, x.len() as u32))
        }
    }
}

/// Near enough to 1 for the numbers to stay finite. The rounding shows a product that is lost or out of order.
fn factor(rng: &mut Rng) -> f32 {
    1.0 + (rng.f32() - 0.5) / 1000.0
}

fn expect_same([ours, theirs]: &[Side; 2]) -> Result<()> {
    let (ours, theirs) = (ours.x.to_vec()?, theirs.x.to_vec()?);
    if ours == theirs && ours.iter().all(|it| it.is_normal()) {
        return Ok(());
    }
    Err("the bits differ from the baseline's, or have left their range".into())
}

fn chain(t: &Rig, len: usize) -> Result<Medians> {
    let (sides, raw, mut rng) = (Side::both(t, len)?, Raw::new(t)?, Rng::with_seed(2));
    let ([ours, theirs], factors) = (&sides, Vec::from_iter((0..1000).map(|_| factor(&mut rng))));
    let mut replay = Replay::builder(&t.context)
        .program(|p| factors.iter().try_for_each(|&factor| p.run(ours.scale(&ours.x, factor))))?;
    let (function, grid) = (raw::function(t, "scale")?, [(len / BLOCK) as u32, BLOCK as u32]);
    // SAFETY: it touches each element once, and each round waits for its launch.
    let launches = Vec::from_iter(factors.iter().map(|factor| unsafe {
        PackedLaunch::new(function, grid, &[theirs.x.address()], &[factor.to_bits(), len as u32])
    }));
    let exec = raw.enter(|| raw.wire(&launches, &chain_edges(launches.len()))?.0.instantiate())?;
    let medians = compare(200, || Ok(run(t, &mut replay)?), || Ok(exec.run()?))?;
    expect_same(&sides).map(|()| medians)
}

pub fn chain_small(t: &Rig) -> Result<Medians> {
    chain(t, 4096)
}

pub fn chain_large(t: &Rig) -> Result<Medians> {
    chain(t, 1 << 20)
}

fn against_itself(
    t: &Rig,
    sides: &[Side; 2],
    write: impl Fn(&Side, &mut Sequence) -> Built,
) -> Result<Medians> {
    let build = |side, optimizes| {
        Replay::builder(&t.context).optimize(optimizes).program(|p| write(side, p))
    };
    let (mut ours, mut theirs) = (build(&sides[0], true)?, build(&sides[1], false)?);
    let medians = compare(100, || Ok(run(t, &mut ours)?), || Ok(run(t, &mut theirs)?))?;
    expect_same(sides).map(|()| medians)
}

pub fn never_slower(t: &Rig) -> Result<Medians> {
    const MOST_BLOCKS_LOG2: f32 = 13.0;
    const ROOM: usize = BLOCK << MOST_BLOCKS_LOG2 as u32;
    const BUFFERS: usize = 6;
    let sides = Side::both(t, BUFFERS * ROOM)?;
    worst((0..30).map(|seed| {
        against_itself(t, &sides, |side, p| {
            let mut rng = Rng::with_seed(seed);
            let (buffers, largest) =
                (rng.usize(2..=BUFFERS), MOST_BLOCKS_LOG2 * (0.3 + rng.f32()).min(1.0));
            (0..100).try_for_each(|_| {
                let len = BLOCK * (rng.f32() * largest).exp2().round() as usize;
                let (first, offset) = (rng.usize(..buffers), rng.usize(1..buffers));
                let [x, other] = [first, (first + offset) % buffers]
                    .map(|it| side.x.slice(it * ROOM..it * ROOM + len));
                let (x, other) = (x?, other?);
                match rng.u8(..10) {
                    0 => p.run(Fill::new(&x, 1.0 + rng.f32())?),
                    1 => p.run(Transfer::new(&other, &x)?),
                    2..6 => p.run(side.scale(&x, factor(&mut rng)).reads(&other)),
                    _ => p.run(side.scale(&x, factor(&mut rng))),
                }
            })
        })
    }))
}

pub fn short_loops(t: &Rig) -> Result<Medians> {
    let (sides, count) = (Side::both(t, 4096)?, t.word(0)?);
    let cases = [1, 4, 30].into_iter().flat_map(|kernels| (1..=12u32).map(move |it| (kernels, it)));
    worst(cases.map(|(kernels, passes)| {
        against_itself(t, &sides, |side, p| {
            let (count_down, mut rng) =
                (side.module.kernel::<(DevicePtr<u32>,)>("count_down")?, Rng::with_seed(3));
            p.run(Fill::new(&count, passes)?)?;
            p.do_while(&count, |p| {
                (1..kernels).try_for_each(|_| p.run(side.scale(&side.x, factor(&mut rng))))?;
                // SAFETY: one thread touches the one element.
                p.run(unsafe { count_down.launch(Grid::new(1, 1), (&count,)) })
            })
        })
    }))
}
