//! Random programs over buffers that overlap and alias, against an interpreter that runs their steps in order.

use std::{env, ops::Range, sync::Arc, thread};

use cuda_graph::{
    flow::{Label, Length, Scratch, Sequence, Word},
    *,
};
use cuda_sim::Options;
use cuda_suite::{Kernels, Outcome, Rig, edges_of, mixed, on_sim, run_without_races};
use fastrand::Rng;

/// All operands but scratch buffers lie in one allocation of this many words.
const WORDS: usize = 96;
const PARAMETERS: usize = 4;
/// The length of a parameter, and the least of a scratch buffer.
const LEN: usize = 4;

#[derive(Clone, Debug)]
enum Operand {
    Fixed(Range<usize>),
    /// The same through a second borrowing of the allocation.
    Borrowed(Range<usize>),
    Parameter(usize),
    Scratch(usize),
}

#[derive(Clone, Debug)]
enum Statement {
    /// It is skipped while the `skips` have any bit of `mask`.
    Mix {
        out: Operand,
        input: Operand,
        weight: u32,
        seed: u32,
        mask: u32,
        form: Form,
    },
    Fill(Operand, u32),
    /// It has `LEN` elements, and `extra` more if it `grows`.
    Scratch {
        number: usize,
        is_zeroed: bool,
        grows: bool,
    },
    If(Operand, Vec<Statement>, Vec<Statement>),
    Repeat(u32, Vec<Statement>),
    Label(u32),
    /// Its flag is never raised.
    Checkpoint(u32, Vec<Statement>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Launch,
    Barrier,
    Block,
    /// A copy where the operands allow that, and else a launch.
    Copy,
}

struct Generator {
    rng: Rng,
    /// The scratch buffers that can be used here.
    in_scope: Vec<usize>,
    /// By scratch buffer, whether it grows.
    scratch: Vec<bool>,
    labels: u32,
    is_flat: bool,
}

impl Generator {
    fn new(seed: u64, is_flat: bool) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            in_scope: Vec::new(),
            scratch: Vec::new(),
            labels: 0,
            is_flat,
        }
    }

    fn operand(&mut self) -> Operand {
        let (start, len) =
            (self.rng.usize(..WORDS - 12), *self.rng.choice(&[1, LEN, LEN, 12]).unwrap());
        let recent = &self.in_scope[self.in_scope.len().saturating_sub(3)..];
        match (self.rng.u8(..10), self.rng.choice(recent)) {
            (0..4, Some(&scratch)) => Operand::Scratch(scratch),
            (4..7, _) => Operand::Parameter(self.rng.usize(..PARAMETERS)),
            (7, _) => Operand::Borrowed(start..start + len),
            _ => Operand::Fixed(start..start + len),
        }
    }

    fn body(&mut self, len: usize, depth: usize) -> Vec<Statement> {
        let (mut body, outer) = (Vec::new(), self.in_scope.len());
        for _ in 0..len {
            let (out, input, seed) = (self.operand(), self.operand(), self.rng.u32(..));
            let (kind, inner) =
                (self.rng.u8(..if self.is_flat { 13 } else { 21 }), self.rng.usize(..6));
            let statement = match kind {
                0..2 => Statement::Fill(out, seed % 2),
                13..17 => {
                    let (number, is_zeroed) = (self.scratch.len(), seed % 3 == 0);
                    body.push(Statement::Scratch { number, is_zeroed, grows: seed % 2 == 0 });
                    self.scratch.push(seed % 2 == 0);
                    self.in_scope.push(number);
                    let (out, weight) = (Operand::Scratch(number), is_zeroed.into());
                    Statement::Mix { out, input, weight, seed, mask: 0, form: Form::Launch }
                }
                17 if depth < 3 => Statement::If(
                    input,
                    self.body(inner, depth + 1),
                    self.body(inner / 2, depth + 1),
                ),
                18 if depth < 3 => Statement::Repeat(1 + seed % 3, self.body(inner, depth + 1)),
                19 if depth < 3 => {
                    self.labels += 1;
                    match (self.labels - 1, seed % 3) {
                        (label, 0) => Statement::Checkpoint(label, self.body(inner, depth + 1)),
                        (label, _) => Statement::Label(label),
                    }
                }
                _ => {
                    let form = match self.rng.u8(..20) {
                        _ if self.is_flat => Form::Launch,
                        0 => Form::Barrier,
                        1 => Form::Block,
                        2..6 => Form::Copy,
                        _ => Form::Launch,
                    };
                    let mask =
                        if form == Form::Copy || self.is_flat { 0 } else { 1 << self.rng.u8(..16) };
                    Statement::Mix { out, input, weight: 3, seed, mask, form }
                }
            };
            body.push(statement);
        }
        self.in_scope.truncate(outer);
        body
    }
}

struct Interpreter {
    words: Vec<u32>,
    scratch: Vec<Vec<u32>>,
    /// Until this label is reached, nothing runs.
    sought: Option<u32>,
    /// Where each parameter starts.
    starts: [usize; PARAMETERS],
    extra: usize,
    skips: u32,
}

impl Interpreter {
    fn new(rng: &mut Rng, scratch: usize) -> Self {
        let (words, starts) = ((0..WORDS).map(|_| rng.u32(..3)).collect(), [0, 20, 40, 60]);
        Self {
            words,
            scratch: vec![vec![0; LEN]; scratch],
            sought: None,
            starts,
            extra: 0,
            skips: 0,
        }
    }

    fn at(&mut self, operand: &Operand) -> &mut [u32] {
        match operand {
            Operand::Fixed(range) | Operand::Borrowed(range) => &mut self.words[range.clone()],
            Operand::Parameter(index) => &mut self.words[self.starts[*index]..][..LEN],
            Operand::Scratch(number) => &mut self.scratch[*number],
        }
    }

    fn run(&mut self, body: &[Statement]) {
        for statement in body {
            match statement {
                Statement::Label(label) => _ = self.sought.take_if(|sought| sought == label),
                Statement::Checkpoint(label, body) => {
                    self.sought.take_if(|sought| sought == label);
                    self.run(body);
                }
                // A pass that is resumed is the last, since the launch before has counted its loop down.
                Statement::Repeat(_, body) if self.sought.is_some() => self.run(body),
                Statement::If(_, then, otherwise) if self.sought.is_some() => {
                    self.run(then);
                    self.run(if self.sought.is_some() { otherwise } else { &[] });
                }
                _ if self.sought.is_some() => {}
                Statement::Mix { mask, .. } if self.skips & mask != 0 => {}
                Statement::Mix { out, input, weight, seed, form, .. } => {
                    let [to, from] = [out, input].map(|it| self.at(it).as_ptr_range());
                    let (input, out) = (self.at(input).to_vec(), self.at(out));
                    let are_apart = to.end <= from.start || from.end <= to.start;
                    let is_copy = *form == Form::Copy && are_apart && input.len() == out.len();
                    out.copy_from_slice(&if is_copy {
                        input
                    } else {
                        mixed(out, &input, *weight, *seed)
                    });
                }
                Statement::Fill(out, value) => self.at(out).fill(*value),
                Statement::Scratch { number, grows, .. } => {
                    self.scratch[*number] = vec![0; LEN + usize::from(*grows) * self.extra];
                }
                Statement::If(word, then, otherwise) => {
                    let body = if self.at(word)[0] != 0 { then } else { otherwise };
                    self.run(body);
                }
                Statement::Repeat(passes, body) => (0..*passes).for_each(|_| self.run(body)),
            }
        }
    }
}

/// What the steps' closures know.
#[derive(Clone)]
struct Scene {
    kernels: Kernels,
    words: DeviceBuffer<u32>,
    borrowed: DeviceBuffer<u32>,
    parameters: [Parameter<DeviceBuffer<u32>>; PARAMETERS],
    extra: Parameter<usize>,
    skips: Parameter<u32>,
    scratch: Vec<Scratch<u32>>,
}

impl Scene {
    fn new(t: &Rig, plan: &mut ReplayBuilder, model: &Interpreter) -> Result<Self> {
        let words = DeviceBuffer::from_slice(&t.context, &model.words)?;
        let custody = Custody::Borrowed(words.clone());
        // SAFETY: it holds the buffer that has these elements.
        let borrowed =
            unsafe { DeviceBuffer::from_raw(&t.context, words.address(), WORDS, custody) }?;
        let parameters = model.starts.map(|start| {
            plan.parameter(format!("at {start}"), words.slice(start..start + LEN).unwrap())
        });
        let (extra, skips) = (plan.parameter("extra", 0), plan.parameter("skips", 0));
        Ok(Self {
            kernels: t.kernels.clone(),
            words,
            borrowed,
            parameters,
            extra,
            skips,
            scratch: Vec::new(),
        })
    }

    fn at(&self, operand: &Operand, v: &Values) -> Result<DeviceBuffer<u32>> {
        match operand {
            Operand::Fixed(range) => self.words.slice(range.clone()),
            Operand::Borrowed(range) => self.borrowed.slice(range.clone()),
            Operand::Parameter(index) => v.get(self.parameters[*index]).cloned(),
            Operand::Scratch(number) => v.scratch(self.scratch[*number]),
        }
    }

    /// Of a mix or a fill.
    fn operation(&self, statement: &Statement, v: &Values) -> Result<Operation> {
        let Statement::Mix { out, input, weight, seed, mask, form } = statement else {
            let Statement::Fill(out, value) = statement else { unreachable!() };
            return Ok(Fill::new(&self.at(out, v)?, *value)?.into());
        };
        v.skip_if(v.get(self.skips)? & mask != 0);
        let (out, input) = (self.at(out, v)?, self.at(input, v)?);
        let launch = self.kernels.mix(&out, &input, *weight, *seed);
        let are_apart = out.address().abs_diff(input.address()) >= 4 * out.len() as u64;
        Ok(match form {
            Form::Barrier => launch.keep(Arc::new(())).into(),
            Form::Copy if are_apart && out.len() == input.len() => {
                Transfer::new(&input, &out)?.into()
            }
            _ => launch.into(),
        })
    }

    fn write(&mut self, p: &mut Sequence, body: &[Statement]) -> Result<()> {
        for statement in body {
            let (scene, own, extra) = (self.clone(), statement.clone(), self.extra);
            match statement {
                Statement::Mix { form: Form::Block, .. } => p.capture("block", move |c, v| {
                    Ok(c.submit(scene.operation(&own, v)?).map(drop)?)
                })?,
                Statement::Mix { .. } | Statement::Fill(..) => {
                    p.add(move |v| scene.operation(&own, v))?
                }
                &Statement::Scratch { number, is_zeroed, grows } => {
                    let len =
                        Length::derived(move |v| Ok(LEN + if grows { *v.get(extra)? } else { 0 }));
                    let name = format!("t{number}");
                    self.scratch.push(if is_zeroed {
                        p.scratch(name, len)
                    } else {
                        p.scratch_uninit(name, len)
                    });
                }
                Statement::If(word, then, otherwise) => {
                    let (word, this) = (word.clone(), std::cell::RefCell::new(&mut *self));
                    p.if_else(
                        Word::derived(move |v| scene.at(&word, v)?.slice(..1)),
                        |p| this.borrow_mut().write(p, then),
                        |p| this.borrow_mut().write(p, otherwise),
                    )?
                }
                Statement::Repeat(passes, body) => {
                    let (count, passes) = (p.scratch_uninit::<u32>("count", 1), *passes);
                    p.add(move |v| Fill::new(&v.scratch(count)?, passes))?;
                    p.do_while(count, |p| {
                        p.add(move |v| Ok(scene.kernels.count_down(&v.scratch(count)?)))?;
                        self.write(p, body)
                    })?
                }
                Statement::Label(label) => p.resume_point(Label(*label))?,
                Statement::Checkpoint(label, body) => {
                    let flag = DeviceBuffer::<u32>::zeroed(self.words.context(), 1)?;
                    p.checkpoint(Label(*label), flag, |p| self.write(p, body))?
                }
            }
        }
        Ok(())
    }
}

/// Returns how often a rebind needed new edges.
fn check(t: &Rig, seed: u64, optimizes: bool) -> Result<usize> {
    let mut generator = Generator::new(seed, false);
    let (program, rng) = (generator.body(30, 0), &mut Rng::with_seed(!seed));
    let (mut model, mut plan) = (
        Interpreter::new(rng, generator.scratch.len()),
        Replay::builder(&t.context).optimize(optimizes),
    );
    // Without it the buffers are too small to share their memory.
    plan.scratch_uninit::<u8>("ballast", if seed % 8 == 7 { 0 } else { 1 << 20 });
    let mut scene = Scene::new(t, &mut plan, &model)?;
    let (mut replay, mut reordered) = (plan.program(|p| scene.write(p, &program))?, 0);
    let repeats = env::var("CUDA_SUITE_REPEATS").map_or(1, |it| it.parse().unwrap());
    for round in 0..8 {
        let resumed = rng.choice(0..generator.labels).filter(|_| round % 2 == 1);
        let (index, start) = (rng.usize(..PARAMETERS), rng.usize(..WORDS - LEN));
        (model.starts[index], model.skips) = (start, rng.u32(..) & rng.u32(..));
        let extra = if rng.bool() { rng.usize(..40 * round + 1) } else { model.extra };
        model.extra = extra;
        let growing = model.scratch.iter_mut().zip(&generator.scratch).filter(|(_, grows)| **grows);
        growing.for_each(|(scratch, _)| scratch.resize(LEN + extra, 0));
        let rebind =
            replay.rebind().swap(scene.parameters[index], &scene.words.slice(start..start + LEN)?);
        // SAFETY: each kernel is told the lengths of its buffers.
        let applied = unsafe { rebind.set(scene.extra, model.extra).set(scene.skips, model.skips) }
            .apply()?;
        reordered += usize::from(matches!(applied, Applied::Rebuilt(Reason::NewEdges)));
        for _ in 0..repeats {
            match resumed {
                Some(label) => replay.resume(Label(label), &t.stream).map(drop)?,
                None => replay.launch(&t.stream)?,
            }
            model.sought = resumed;
            model.run(&program);
            let context =
                || format!("seed {seed}, round {round}, from {resumed:?}:\n{}", replay.to_text());
            assert_eq!(scene.words.to_vec()?, model.words, "{}", context());
        }
    }
    Ok(reordered)
}

#[test]
fn optimized_programs_give_the_interpreters_bits_through_rebinds_and_resumes() {
    run_without_races(|t| {
        // The programs have kernels of one thread, so many can run at once.
        let share = |first| {
            let own = Rig {
                stream: Stream::non_blocking(&t.context)?,
                context: t.context.clone(),
                kernels: t.kernels.clone(),
            };
            (first..120).step_by(8).map(|seed| check(&own, seed, true)).sum::<Result<usize>>()
        };
        let reordered = thread::scope(|scope| {
            let threads = Vec::from_iter((0..8).map(|first| scope.spawn(move || share(first))));
            threads.into_iter().map(|it| it.join().unwrap()).sum::<Result<usize>>()
        })?;
        assert!((100..600).contains(&reordered), "{reordered} of 960 rebinds needed new edges");
        Ok(())
    });
}

#[test]
fn programs_that_are_not_optimized_give_them_too_and_never_need_an_edge() {
    run_without_races(|t| {
        assert_eq!((0..40).map(|seed| check(t, seed, false)).sum::<Result<usize>>()?, 0);
        Ok(())
    });
}

/// Wires a flat program with the edges that were inferred for it, but for the one with this number among those that
/// accesses need. Returns whether it gives the interpreter's bits.
fn without_edge(t: &Rig, seed: u64, dropped: Option<usize>) -> Result<bool> {
    let program = Generator::new(seed, true).body(20, 0);
    let (mut model, mut plan) =
        (Interpreter::new(&mut Rng::with_seed(seed), 0), Replay::builder(&t.context));
    let mut scene = Scene::new(t, &mut plan, &model)?;
    let mut edges = edges_of(&plan.program(|p| scene.write(p, &program))?.to_dot()?);
    let needed = Vec::from_iter((0..edges.len()).filter(|&it| edges[it].2.contains(" after ")));
    dropped.map(|number| edges.remove(needed[number % needed.len()]));

    let (mut plan, mut steps) = (Replay::builder(&t.context), Vec::new());
    let scene = Scene::new(t, &mut plan, &model)?;
    for (index, statement) in program.iter().cloned().enumerate() {
        let (scene, after) = (scene.clone(), edges.iter().filter(|edge| edge.1 == index));
        let after = Vec::from_iter(after.map(|edge| steps[edge.0]));
        steps.push(plan.add(move |v| scene.operation(&statement, v), &after));
    }
    let mut replay = plan.build()?;
    for _ in 0..8 {
        replay.launch(&t.stream)?;
        model.run(&program);
    }
    Ok(scene.words.to_vec()? == model.words)
}

#[test]
fn the_check_fails_when_any_needed_edge_is_dropped() {
    let mut wrong_results = 0;
    for (seed, dropped) in (0..3)
        .flat_map(|seed| [None].into_iter().chain((0..12).map(Some)).map(move |it| (seed, it)))
    {
        on_sim(Options::default(), |t, sim| -> Outcome {
            let is_right = without_edge(t, seed, dropped)?;
            assert_eq!(
                sim.races().is_empty(),
                dropped.is_none(),
                "seed {seed}, without {dropped:?}"
            );
            assert!(is_right || dropped.is_some());
            wrong_results += usize::from(!is_right);
            Ok(())
        });
    }
    assert!(wrong_results >= 12, "only {wrong_results} of 36 gave other bits");
}
