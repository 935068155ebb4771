//! The benchmarks of programs. Each launch is timed until the host has its status.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    ptr,
    time::Duration,
};

use cuda_graph::{
    DeviceBuffer, DevicePtr, Grid, Launch, PinnedBuffer, Replay, ReplayBuilder,
    flow::{Label, Predicate, Sequence, Status},
    sys::CUgraphConditionalNodeType as Kind,
};
use cuda_suite::{Rig, folded};

use crate::{
    Result,
    raw_flow::{self, RawChain, RawLaunch},
    timing::{self, Medians, compare, timed},
};

type Built<T = ()> = cuda_graph::Result<T>;

const IF: Kind = Kind::CU_GRAPH_COND_TYPE_IF;
const WHILE: Kind = Kind::CU_GRAPH_COND_TYPE_WHILE;
const LEN: usize = 4096;
const CHECK: Label = Label(0);
const OUTER_PASSES: u32 = 3;
const INNER_PASSES: u32 = 20;
const PASSES: u32 = 2000;

/// The outer loop's kernel, and the inner one's three.
const FACTORS: [f32; 4] = [1.0005, 1.25, 0.5, 1.6];

fn store(t: &Rig, word: &DeviceBuffer<u32>, value: u32) -> Built<Launch> {
    let store = t.kernels.module.kernel::<(DevicePtr<u32>, u32)>("store")?;
    // SAFETY: one thread writes the one element.
    Ok(unsafe { store.launch(Grid::new(1, 1), (word, value)) })
}

fn run(t: &Rig, replay: &mut Replay, from: Option<Label>) -> Result<Duration> {
    let (time, status) = timed(|| {
        let completion = match from {
            Some(label) => replay.resume(label, &t.stream),
            None => replay.launch_with_outputs(&t.stream),
        };
        completion?.wait()?.status()
    })?;
    if status == Status::Done { Ok(time) } else { Err("the program yielded".into()) }
}

/// The reference step, and its memory.
struct Solver<'a> {
    t: &'a Rig,
    x: DeviceBuffer<f32>,
    /// The outer count, the inner count, the flag, and the baseline's status.
    words: DeviceBuffer<u32>,
    steps: Cell<u32>,
    /// Both sides' executables. The next comparison's would take the place of one that was dropped.
    kept: RefCell<Vec<Box<dyn Any>>>,
}

impl<'a> Solver<'a> {
    fn new(t: &'a Rig) -> Built<Self> {
        let (x, words) = (
            DeviceBuffer::from_slice(&t.context, &[1.0; LEN])?,
            DeviceBuffer::zeroed(&t.context, 4)?,
        );
        Ok(Self { t, x, words, steps: Cell::new(0), kept: RefCell::default() })
    }

    fn keep(&self, executable: impl Any) {
        self.kept.borrow_mut().push(Box::new(executable));
    }

    /// It starts with a resume point.
    fn program(&self) -> Built<Replay> {
        let (t, word) = (self.t, |index| self.words.slice(index..=index));
        let (outer, inner, flag) = (word(0)?, word(1)?, word(2)?);
        let kernel = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
        // SAFETY: the kernel touches `LEN` elements.
        let scale = |factor| unsafe {
            kernel.launch(Grid::covering(LEN, 256), (&self.x, factor, LEN as u32))
        };
        Replay::builder(&t.context).program(|p| {
            p.resume_point(Label(1))?;
            p.run(store(t, &outer, OUTER_PASSES)?)?;
            p.do_while(&outer, |p| {
                p.run(scale(FACTORS[0]))?;
                p.checkpoint(CHECK, &flag, |p| {
                    p.run(store(t, &inner, INNER_PASSES)?)?;
                    p.do_while(&inner, |p| {
                        FACTORS[1..].iter().try_for_each(|&factor| p.run(scale(factor)))?;
                        p.run(t.kernels.count_down(&inner))
                    })
                })?;
                p.run(t.kernels.count_down(&outer))
            })
        })
    }

    fn address(&self, word: u64) -> u64 {
        self.words.address() + 4 * word
    }

    /// The kernels that scale, and for each loop those that set its count and count it down.
    fn raw_launches(&self) -> Built<(Vec<RawLaunch>, [[RawLaunch; 2]; 2])> {
        // SAFETY: these are the program's launches, and this holds their memory.
        let raw = |name, grid, args: &[u64]| unsafe { RawLaunch::new(self.t, name, grid, args) };
        let scale = |factor: f32| {
            raw(
                "scale",
                [LEN as u32 / 256, 256],
                &[self.x.address(), factor.to_bits().into(), LEN as u64],
            )
        };
        let counter = |word, passes: u32| -> Built<_> {
            let count = self.address(word);
            Ok([
                raw("store", [1, 1], &[count, passes.into()])?,
                raw("count_down", [1, 1], &[count])?,
            ])
        };
        Ok((
            FACTORS.into_iter().map(scale).collect::<Built<_>>()?,
            [counter(0, OUTER_PASSES)?, counter(1, INNER_PASSES)?],
        ))
    }

    fn counted(&self, time: Result<Duration>) -> Result<Duration> {
        self.steps.set(self.steps.get() + 1);
        time
    }

    fn check(&self) -> Result<()> {
        let inner = FACTORS[1..].repeat(INNER_PASSES as usize);
        let pass = |x: f32, _| inner.iter().fold(x * FACTORS[0], |x, factor| x * factor);
        let expected = (0..self.steps.get() * OUTER_PASSES).fold(1.0, pass);
        if self.x.to_vec()? == [expected; LEN] {
            Ok(())
        } else {
            Err("the device computed a wrong result".into())
        }
    }

    /// Compares the program with a baseline that works on the same memory.
    fn against(&self, mut baseline: impl FnMut() -> Result<Duration>) -> Result<Medians> {
        let mut replay = self.program()?;
        let ours = || self.counted(run(self.t, &mut replay, None));
        let medians = compare(100, ours, || self.counted(baseline()))?;
        self.keep(replay);
        self.check().map(|()| medians)
    }
}

/// The time of a step depends on where its words and its executable lie. So each of several
/// comparisons has its own, and the one with the middle ratio counts.
fn middle(t: &Rig, comparison: fn(&Solver) -> Result<Medians>) -> Result<Medians> {
    let solvers = (0..9).map(|_| Solver::new(t)).collect::<Built<Vec<_>>>()?;
    timing::middle(solvers.iter().map(comparison))
}

pub fn solver_step(t: &Rig) -> Result<Medians> {
    middle(t, against_raw_graph)
}

pub fn solver_step_host(t: &Rig) -> Result<Medians> {
    middle(t, against_host)
}

/// A word of pinned memory that no work is writing.
fn peek(pinned: &PinnedBuffer<u32>, index: usize) -> u32 {
    assert!(index < pinned.len());
    // SAFETY: the host has the same address for it, and the word is within it.
    unsafe {
        ptr::with_exposed_provenance::<u32>(pinned.address() as usize).add(index).read_volatile()
    }
}

/// The baseline's last helper writes its status straight to pinned memory.
fn against_raw_graph(solver: &Solver) -> Result<Medians> {
    let (t, report) = (solver.t, PinnedBuffer::from_slice(&solver.t.context, &[9u32])?);
    let (scales, [[set_outer, outer_down], [set_inner, inner_down]]) = solver.raw_launches()?;
    let [outer, inner, flag, status] = [0, 1, 2, 3].map(|word| solver.address(word));
    let steer = |handle, flag, count, report| {
        // SAFETY: one thread touches words that are held here, and sets a handle of its graph.
        unsafe { RawLaunch::new(t, "steer", [1, 1], &[handle, flag, count, status, report]) }
    };
    let exec = RawChain::instantiate(t, |graph| {
        let (newton, enter, pcg, go_on) =
            (graph.handle(1)?, graph.handle(0)?, graph.handle(0)?, graph.handle(0)?);
        graph.kernel(&set_outer)?;
        graph.conditional(WHILE, newton, |pass| {
            pass.kernel(&scales[0])?;
            pass.kernel(&steer(enter, flag, 0, 0)?)?;
            pass.conditional(IF, enter, |checkpoint| {
                checkpoint.kernel(&set_inner)?;
                checkpoint.kernel(&steer(pcg, flag, 0, 0)?)?;
                checkpoint.conditional(WHILE, pcg, |pass| {
                    scales[1..]
                        .iter()
                        .chain([&inner_down])
                        .try_for_each(|launch| pass.kernel(launch))?;
                    pass.kernel(&steer(pcg, flag, inner, 0)?)
                })
            })?;
            pass.kernel(&steer(go_on, flag, 0, 0)?)?;
            pass.conditional(IF, go_on, |rest| rest.kernel(&outer_down))?;
            pass.kernel(&steer(newton, 0, outer, report.address())?)
        })
    })?;
    let medians = solver.against(|| {
        let step = || raw_flow::launch(t, &exec).map(|()| peek(&report, 0));
        let (time, status) = t.context.handle().enter(|_| timed(step))?;
        if status == 0 { Ok(time) } else { Err("the baseline has no status".into()) }
    });
    solver.keep(exec);
    medians
}

/// The baseline copies the counts and the flag to pinned memory, and waits, at the end of each pass.
fn against_host(solver: &Solver) -> Result<Medians> {
    let (t, seen) = (solver.t, PinnedBuffer::<u32>::zeroed(&solver.t.context, 3)?);
    let (scales, [[set_outer, outer_down], [set_inner, inner_down]]) = solver.raw_launches()?;
    let (driver, stream) = (t.context.handle().driver(), t.stream.handle().as_raw());
    let goes_on = |count| -> Built<bool> {
        // SAFETY: both buffers have three words, and the copy is waited for.
        unsafe {
            driver.cuMemcpyAsync(seen.address(), solver.address(0), 12, stream)?;
            driver.cuStreamSynchronize(stream)?;
        }
        Ok(peek(&seen, count) != 0 && peek(&seen, 2) == 0)
    };
    let step = || -> Built {
        set_outer.submit(t)?;
        loop {
            scales[0].submit(t).and(set_inner.submit(t))?;
            loop {
                scales[1..].iter().chain([&inner_down]).try_for_each(|launch| launch.submit(t))?;
                if !goes_on(1)? {
                    break;
                }
            }
            outer_down.submit(t)?;
            if !goes_on(0)? {
                return Ok(());
            }
        }
    };
    solver.against(|| Ok(t.context.handle().enter(|_| timed(step))?.0))
}

/// A loop whose one kernel counts it down, and then `more`.
fn passes(
    t: &Rig,
    count: &DeviceBuffer<u32>,
    more: impl FnOnce(&mut Sequence) -> Built,
) -> Built<Replay> {
    Replay::builder(&t.context).program(|p| {
        p.run(store(t, count, PASSES)?)?;
        p.do_while(count, |p| p.run(t.kernels.count_down(count)).and_then(|()| more(p)))
    })
}

pub fn while_pass(t: &Rig) -> Result<Medians> {
    middle(t, against_raw_loop)
}

fn against_raw_loop(solver: &Solver) -> Result<Medians> {
    let (t, word) = (solver.t, solver.words.slice(..1)?);
    let (mut replay, count) = (passes(t, &word, |_| Ok(()))?, word.address());
    // SAFETY: one thread touches a word that is held here, or sets a handle of its graph.
    let raw = |name, args: &[u64]| unsafe { RawLaunch::new(t, name, [1, 1], args) };
    let exec = RawChain::instantiate(t, |graph| {
        let again = graph.handle(1)?;
        graph.kernel(&raw("store", &[count, PASSES.into()])?)?;
        graph.conditional(WHILE, again, |pass| {
            pass.kernel(&raw("count_down", &[count])?)?;
            pass.kernel(&raw("set_condition", &[again, count])?)
        })
    })?;
    let baseline = || Ok(t.context.handle().enter(|_| timed(|| raw_flow::launch(t, &exec)))?.0);
    let checked = |time: Result<Duration>| match word.to_vec()?[..] {
        [0] => time,
        _ => Err("a loop ended early".into()),
    };
    let medians = compare(10, || checked(run(t, &mut replay, None)), || checked(baseline()))?;
    solver.keep((replay, exec));
    Ok(medians.per(PASSES as usize))
}

/// A pass with a second kernel that `wrap` puts in something, against one that has it bare.
fn wrapped_pass(
    solver: &Solver,
    wrap: impl FnOnce(&mut Sequence, Launch) -> Built,
) -> Result<Medians> {
    const ROUNDS: usize = 10;
    let t = solver.t;
    let (count, state) = (t.word(0)?, t.word(0)?);
    let mut wrapped = passes(t, &count, |p| wrap(p, t.kernels.fold(&state, 1)))?;
    let mut bare = passes(t, &count, |p| p.run(t.kernels.fold(&state, 1)))?;
    let medians = compare(ROUNDS, || run(t, &mut wrapped, None), || run(t, &mut bare, None))?;
    if state.to_vec()? != [folded(0, vec![1; 2 * ROUNDS * PASSES as usize])] {
        return Err("the device computed a wrong result".into());
    }
    solver.keep((wrapped, bare));
    Ok(medians.per(PASSES as usize))
}

pub fn if_pass(t: &Rig) -> Result<Medians> {
    middle(t, |it| wrapped_pass(it, |p, work| p.if_then(&it.t.word(1)?, |p| p.run(work))))
}

pub fn checkpoint_pass(t: &Rig) -> Result<Medians> {
    middle(t, |it| wrapped_pass(it, |p, work| p.checkpoint(CHECK, &it.t.word(0)?, |p| p.run(work))))
}

/// A pass of a loop on a comparison with a cap, against one on a word.
fn capped_pass_in(solver: &Solver, plan: ReplayBuilder) -> Result<Medians> {
    let (t, count) = (solver.t, solver.t.word(0)?);
    let mut capped = plan.program(|p| {
        p.run(store(t, &count, PASSES)?)?;
        p.do_while(Predicate::greater(&count, 0).at_most(PASSES, CHECK), |p| {
            p.run(t.kernels.count_down(&count))
        })
    })?;
    let mut plain = passes(t, &count, |_| Ok(()))?;
    let checked = |replay: &mut Replay| {
        let time = run(t, replay, None)?;
        if count.to_vec()? == [0] { Ok(time) } else { Err("a loop ended early".into()) }
    };
    let medians = compare(10, || checked(&mut capped), || checked(&mut plain))?;
    solver.keep((capped, plain));
    Ok(medians.per(PASSES as usize))
}

pub fn capped_pass(t: &Rig) -> Result<Medians> {
    middle(t, |it| capped_pass_in(it, Replay::builder(&it.t.context)))
}

pub fn monitored_pass(t: &Rig) -> Result<Medians> {
    middle(t, |it| capped_pass_in(it, Replay::builder(&it.t.context).monitored()))
}

/// The launches of the reference step within a profile, against those of another replay.
pub fn profiled(t: &Rig) -> Result<Medians> {
    middle(t, |solver| {
        let (mut timed, mut plain) = (solver.program()?, solver.program()?);
        let step = |replay: &mut Replay| solver.counted(run(solver.t, replay, None));
        let (profile, medians) =
            timed.profile(|timed| Ok(compare(100, || step(timed), || step(&mut plain))))?;
        let runs_per_launch = 1 + OUTER_PASSES * (3 + 4 * INNER_PASSES);
        if profile.steps().iter().map(|it| it.runs).sum::<u64>() != 100 * u64::from(runs_per_launch)
        {
            return Err("the profile has missed a step".into());
        }
        solver.keep((timed, plain));
        solver.check().and(medians)
    })
}

/// A resume of the reference step at its top, against a launch. `is_first` gives each a new replay.
fn resume_at_top(t: &Rig, rounds: usize, is_first: bool) -> Result<Medians> {
    let solver = Solver::new(t)?;
    let (mut resumed, mut launched) = (solver.program()?, solver.program()?);
    let resume = || {
        if is_first {
            resumed = resumed.instance()?;
            t.context.trim()?;
        }
        solver.counted(run(t, &mut resumed, Some(Label(1))))
    };
    let medians = compare(rounds, resume, || solver.counted(run(t, &mut launched, None)))?;
    solver.check().map(|()| medians)
}

pub fn resume(t: &Rig) -> Result<Medians> {
    resume_at_top(t, 300, false)
}

pub fn first_resume(t: &Rig) -> Result<Medians> {
    resume_at_top(t, 50, true)
}
