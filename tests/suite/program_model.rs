//! Random programs against a plain interpreter.
//!
//! All of a program's conditions, flags, counters and logs are words of one buffer, which is compared
//! whole after each launch. A parallel branch has a log of its own, and writes no word that another
//! reads. Each pass of a loop counts its condition down, so every loop ends. Some programs have a monitor,
//! and some are profiled or checked, none of which may change what they do.

use std::collections::BTreeMap;

use cuda_graph::{
    flow::{Branches, Label, Predicate, Sequence, Status},
    *,
};
use cuda_suite::{Outcome, Rig, run, run_as_12_4};
use fastrand::Rng;

const DEPTH: usize = 5;
const LOG_ENTRIES: usize = 255;

/// The index of a word.
type At = usize;

#[derive(Clone, Copy, Debug)]
enum Action {
    /// Its id is the place of `runs`.
    Mark {
        log: At,
        runs: At,
        trigger: u32,
        flag: At,
    },
    Store(At, u32),
    Copy {
        from: At,
        to: At,
    },
    CountDown(At),
}

type Block = Vec<Statement>;

#[derive(Debug)]
enum Statement {
    Step {
        action: Action,
        is_captured: bool,
    },
    Parallel(Vec<Block>),
    IfElse(At, Vec<Block>),
    Switch(At, Vec<Block>),
    /// `shown` gets the number of each pass, at its start.
    Loop {
        count: At,
        is_do: bool,
        cap: Option<(u32, Label)>,
        shown: Option<At>,
        body: Block,
    },
    Checkpoint(Label, At, Block),
    ResumePoint(Label),
}

/// What a place in the program can use.
#[derive(Clone)]
struct Scope {
    depth: usize,
    is_parallel: bool,
    log: At,
    /// Of the loops around it.
    counts: Vec<At>,
    /// Of the checkpoints around it.
    flags: Vec<At>,
}

struct Generator {
    rng: Rng,
    /// As each launch from the top finds it.
    memory: Vec<u32>,
    flags: Vec<At>,
    logs: Vec<At>,
    labels: Vec<Label>,
}

impl Generator {
    fn word(&mut self, value: u32) -> At {
        self.memory.push(value);
        self.memory.len() - 1
    }

    fn log(&mut self) -> At {
        self.logs.push(self.memory.len());
        self.memory.extend([0; 1 + LOG_ENTRIES]);
        self.logs[self.logs.len() - 1]
    }

    fn label(&mut self) -> Label {
        self.labels.push(Label(self.labels.len() as u32 * 1000));
        self.labels[self.labels.len() - 1]
    }

    fn step(&mut self, action: Action) -> Statement {
        Statement::Step { action, is_captured: self.rng.u8(..8) == 0 }
    }

    fn mark(&mut self, scope: &Scope) -> Statement {
        let is_near = !scope.flags.is_empty() && self.rng.bool();
        let flag = *self.rng.choice(if is_near { &scope.flags } else { &self.flags }).unwrap();
        let trigger = if self.rng.u8(..4) == 0 { self.rng.u32(1..4) } else { 0 };
        let runs = self.word(0);
        self.step(Action::Mark { log: scope.log, runs, trigger, flag })
    }

    /// A loop's counter, or a word that a body may change.
    fn branches(&mut self, scope: &Scope, count: usize) -> (At, Vec<Block>) {
        let mut bodies: Vec<_> = (0..count).map(|_| self.block(scope)).collect();
        if let Some(&count) = self.rng.choice(&scope.counts).filter(|_| self.rng.bool()) {
            return (count, bodies);
        }
        let mut value = || *self.rng.choice(&[0, 0, 1, 1, 2, 5, 256, u32::MAX]).unwrap();
        let (first, next) = (value(), value());
        let (word, changer) = (self.word(first), self.rng.usize(..2 * count));
        let store = self.step(Action::Store(word, next));
        bodies.get_mut(changer).into_iter().zip([store]).for_each(|(body, store)| body.push(store));
        (word, bodies)
    }

    fn repeat(&mut self, mut scope: Scope, block: &mut Block) -> Statement {
        let passes = self.rng.u32(..4);
        let count = self.word(passes);
        if self.rng.bool() {
            let store = self.step(Action::Store(count, passes));
            block.insert(self.rng.usize(..=block.len()), store);
        }
        scope.counts.push(count);
        let (mut body, down) = (self.block(&scope), self.step(Action::CountDown(count)));
        body.insert(self.rng.usize(..=body.len()), down);
        let cap = (!scope.is_parallel && self.rng.u8(..4) == 0)
            .then(|| (self.rng.u32(..4), self.label()));
        let shown = (self.rng.u8(..3) == 0).then(|| self.word(9));
        Statement::Loop { count, is_do: self.rng.bool(), cap, shown, body }
    }

    /// The lengths of the logs show whether a branch follows the fork, and the join the branch.
    fn parallel(&mut self, scope: &Scope, block: &mut Block) {
        let (mut branches, mut joins) = (Vec::new(), Vec::new());
        for _ in 0..self.rng.usize(..if scope.is_parallel { 4 } else { 6 }) {
            let log = self.log();
            let mut branch = self.block(&Scope { is_parallel: true, log, ..scope.clone() });
            if self.rng.bool() {
                let [fork, join] =
                    [scope.log, log].map(|from| Action::Copy { from, to: self.word(0) });
                branch.insert(0, self.step(fork));
                joins.push(self.step(join));
            }
            branches.push(branch);
        }
        block.push(Statement::Parallel(branches));
        block.extend(joins);
    }

    fn block(&mut self, around: &Scope) -> Block {
        let mut block = Vec::new();
        for _ in 0..if around.depth == 0 { 4 } else { self.rng.usize(..4) } {
            let mut scope = Scope { depth: around.depth + 1, ..around.clone() };
            let statement = match self.rng.u8(..16) {
                0 if !scope.is_parallel => Statement::ResumePoint(self.label()),
                _ if around.depth == DEPTH => self.mark(around),
                1..=3 if !scope.is_parallel => {
                    let (label, flag) = (self.label(), *self.rng.choice(&self.flags).unwrap());
                    scope.flags.push(flag);
                    Statement::Checkpoint(label, flag, self.block(&scope))
                }
                4..=6 => self.repeat(scope, &mut block),
                7 | 8 => {
                    let count = self.rng.usize(1..=2);
                    let (word, bodies) = self.branches(&scope, count);
                    Statement::IfElse(word, bodies)
                }
                9 => {
                    let count = self.rng.usize(1..=6);
                    let (word, bodies) = self.branches(&scope, count);
                    Statement::Switch(word, bodies)
                }
                10 => {
                    self.parallel(&scope, &mut block);
                    continue;
                }
                _ => self.mark(around),
            };
            block.push(statement);
        }
        block
    }
}

/// The rules of yields and resumes, one by one.
struct Interpreter<'a> {
    memory: &'a mut [u32],
    /// Until this label is reached, nothing runs and nothing is read.
    sought: Option<Label>,
    held: Vec<(Label, At)>,
    /// By the word of each loop. They last from one launch to the next.
    passes: &'a mut BTreeMap<At, u32>,
    /// How often each construct ran.
    counts: &'a mut BTreeMap<&'static str, usize>,
}

impl Interpreter<'_> {
    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn act(&mut self, action: Action) {
        let memory = &mut *self.memory;
        match action {
            Action::Mark { log, runs, trigger, flag } => {
                if (memory[log] as usize) < LOG_ENTRIES {
                    memory[log] += 1;
                    memory[log + memory[log] as usize] = runs as u32;
                }
                memory[runs] += 1;
                if memory[runs] == trigger {
                    memory[flag] = 1;
                }
            }
            Action::Store(at, value) => memory[at] = value,
            Action::Copy { from, to } => memory[to] = memory[from],
            Action::CountDown(at) => memory[at] = memory[at].saturating_sub(1),
        }
    }

    fn test(&mut self, place: &'static str) -> Result<(), Status> {
        let raised = self.held.iter().find(|&&(_, flag)| self.memory[flag] != 0);
        let Some(&(label, _)) = raised.filter(|_| self.sought.is_none()) else { return Ok(()) };
        self.count(place);
        Err(Status::Yielded(label))
    }

    fn branch(
        &mut self,
        bodies: &[Block],
        chosen: usize,
        what: &'static str,
    ) -> Result<(), Status> {
        for (index, body) in bodies.iter().enumerate() {
            if self.sought.is_some() || index == chosen {
                self.block(body)?;
                if self.sought.is_none() {
                    self.count(what);
                    break;
                }
            }
        }
        Ok(())
    }

    fn block(&mut self, block: &Block) -> Result<(), Status> {
        block.iter().try_for_each(|statement| self.statement(statement))
    }

    fn statement(&mut self, statement: &Statement) -> Result<(), Status> {
        match *statement {
            Statement::Step { .. } | Statement::Parallel(_) if self.sought.is_some() => {}
            Statement::Step { action, .. } => self.act(action),
            Statement::Parallel(ref branches) => {
                self.count("parallel");
                let held = std::mem::take(&mut self.held);
                branches.iter().try_for_each(|branch| self.block(branch))?;
                self.held = held;
            }
            Statement::IfElse(at, ref bodies) => {
                self.branch(bodies, usize::from(self.memory[at] == 0), "if")?
            }
            Statement::Switch(at, ref bodies) => {
                self.branch(bodies, self.memory[at] as usize, "switch")?
            }
            Statement::Loop { count, is_do, cap, shown, ref body } => {
                self.passes.extend(self.sought.is_none().then_some((count, 0)));
                self.test("a yield at a loop's entry")?;
                let mut again = self.sought.is_some() || is_do || self.memory[count] != 0;
                while again {
                    let pass = *self.passes.entry(count).or_default();
                    if let Some((_, label)) = cap.filter(|it| self.sought.is_none() && pass >= it.0)
                    {
                        self.count("a cap");
                        return Err(Status::Capped(label));
                    }
                    if let (Some(at), None) = (shown, self.sought) {
                        self.memory[at] = pass;
                    }
                    self.block(body)?;
                    self.test("a yield at the end of a pass")?;
                    self.passes.insert(count, pass + u32::from(self.sought.is_none()));
                    again = self.sought.is_none() && self.memory[count] != 0;
                    again.then(|| self.count("a later pass"));
                }
                self.sought.take_if(|&mut sought| cap.is_some_and(|it| it.1 == sought));
            }
            Statement::Checkpoint(label, flag, ref body) => {
                self.sought.take_if(|sought| *sought == label);
                self.held.push((label, flag));
                self.test("a yield at a checkpoint's entry")?;
                self.block(body)?;
                self.test("a yield at a checkpoint's end")?;
                self.held.pop();
            }
            Statement::ResumePoint(label) => {
                if self.sought.take_if(|sought| *sought == label).is_some() {
                    self.count("a resume point");
                }
            }
        }
        Ok(())
    }
}

struct Writer<'a> {
    t: &'a Rig,
    memory: &'a DeviceBuffer<u32>,
}

impl Writer<'_> {
    fn word(&self, at: At) -> DeviceBuffer<u32> {
        self.memory.slice(at..=at).unwrap()
    }

    fn operation(&self, action: Action) -> Result<Operation> {
        Ok(match action {
            Action::Mark { log, runs, trigger, flag } => {
                let log = self.memory.slice(log..=log + LOG_ENTRIES)?;
                self.t
                    .kernels
                    .mark((&log, runs as u32), (&self.word(runs), trigger), &self.word(flag))
                    .into()
            }
            Action::Store(at, value) => Fill::new(&self.word(at), value)?.into(),
            Action::Copy { from, to } => Transfer::new(&self.word(from), &self.word(to))?.into(),
            Action::CountDown(at) => self.t.kernels.count_down(&self.word(at)).into(),
        })
    }

    fn branches(&self, all: &mut Branches, blocks: &[Block]) -> Result<()> {
        blocks.iter().try_for_each(|block| all.branch(|p| self.block(p, block)))
    }

    fn block(&self, p: &mut Sequence, block: &Block) -> Result<()> {
        block.iter().try_for_each(|statement| match *statement {
            Statement::Step { action, is_captured: false } => p.run(self.operation(action)?),
            Statement::Step { action, is_captured: true } => {
                let operation = self.operation(action)?;
                p.capture("block", move |capture, _| Ok(capture.stream().submit(&operation)?))
            }
            Statement::Parallel(ref blocks) => p.parallel(|all| self.branches(all, blocks)),
            Statement::IfElse(at, ref bodies) => match bodies.get(1) {
                Some(other) => p.if_else(
                    self.word(at),
                    |p| self.block(p, &bodies[0]),
                    |p| self.block(p, other),
                ),
                None => p.if_then(self.word(at), |p| self.block(p, &bodies[0])),
            },
            Statement::Switch(at, ref blocks) => {
                p.switch(self.word(at), |all| self.branches(all, blocks))
            }
            Statement::Loop { count, is_do, cap, shown, ref body } => {
                let word = self.word(count);
                let condition = match cap {
                    Some((most, label)) => Predicate::greater(word, 0).at_most(most, label),
                    None => word.into(),
                };
                let body = |p: &mut Sequence| {
                    if let Some(at) = shown {
                        let (pass, to) = (p.pass()?, self.word(at));
                        p.add(move |v| Transfer::new(&v.scratch(pass)?, &to))?;
                    }
                    self.block(p, body)
                };
                if is_do { p.do_while(condition, body) } else { p.while_loop(condition, body) }
            }
            Statement::Checkpoint(label, flag, ref body) => {
                p.checkpoint(label, self.word(flag), |p| self.block(p, body))
            }
            Statement::ResumePoint(label) => p.resume_point(label),
        })
    }
}

fn check_program(t: &Rig, seed: u64, counts: &mut BTreeMap<&'static str, usize>) -> Outcome {
    let (rng, flags) = (Rng::with_seed(seed), vec![0, 1, 2]);
    let mut generator = Generator { rng, memory: vec![0; 3], flags, logs: vec![], labels: vec![] };
    let log = generator.log();
    let program = generator.block(&Scope {
        depth: 0,
        is_parallel: false,
        log,
        counts: vec![],
        flags: vec![],
    });
    let device = DeviceBuffer::from_slice(&t.context, &generator.memory)?;
    let plan = Replay::builder(&t.context);
    let mut replay = if seed % 3 == 1 { plan.monitored() } else { plan }
        .program(|p| Writer { t, memory: &device }.block(p, &program))?;
    let launch = |replay: &mut Replay| {
        check_launches(t, (seed, generator), (replay, &device), &program, counts)
    };
    match seed % 8 {
        0 => replay.profile(launch).map(drop),
        1 => replay.set_checking(debug::Checking::Floats).and_then(|()| launch(&mut replay)),
        _ => launch(&mut replay),
    }?;
    Ok(())
}

fn check_launches(
    t: &Rig,
    (seed, Generator { mut rng, memory: start, flags, logs, labels }): (u64, Generator),
    (replay, device): (&mut Replay, &DeviceBuffer<u32>),
    program: &Block,
    counts: &mut BTreeMap<&'static str, usize>,
) -> Result<()> {
    let (mut memory, passes) = (start.clone(), &mut BTreeMap::new());
    let mut interpret = |memory: &mut [u32], sought| {
        Interpreter { memory, sought, held: vec![], passes, counts }
            .block(program)
            .err()
            .unwrap_or(Status::Done)
    };
    // From the top, from every label, and from the top again. A yield is resumed a few times.
    for first in [None].into_iter().chain(labels.into_iter().map(Some)).chain([None]) {
        if rng.bool() {
            memory.clone_from(&start);
        }
        let mut from = first;
        for _ in 0..4 {
            flags.iter().for_each(|&flag| memory[flag] = if rng.u8(..12) == 0 { 256 } else { 0 });
            logs.iter().for_each(|&log| memory[log] = 0);
            transfer::copy(&memory[..], device, None)?;
            let launch = match from {
                Some(label) => replay.resume(label, &t.stream),
                None => replay.launch_with_outputs(&t.stream),
            };
            let expected = interpret(&mut memory, from);
            assert_eq!(launch?.wait()?.status()?, expected, "seed {seed}, from {from:?}");
            assert!(device.to_vec()? == memory, "seed {seed}, from {from:?}: {program:#?}");
            let (Status::Yielded(label) | Status::Capped(label)) = expected else { break };
            from = Some(label);
        }
    }

    // Launches that are queued without a wait run up to the first that stops.
    transfer::copy(&start[..], device, None)?;
    memory = start;
    let mut launches = vec![replay.restart(&t.stream)];
    launches.extend([(); 2].map(|()| replay.launch_with_outputs(&t.stream)));
    let mut expected = Ok(Status::Done);
    for launch in launches {
        let status = launch.and_then(|launch| launch.wait()?.status()).map_err(|e| e.kind());
        expected = (expected == Ok(Status::Done))
            .then(|| interpret(&mut memory, None))
            .ok_or(ErrorKind::Yielded);
        assert_eq!(status, expected, "seed {seed}");
    }
    assert!(device.to_vec()? == memory, "seed {seed}, queued: {program:#?}");
    Ok(())
}

fn check_programs(t: &Rig, seeds: std::ops::Range<u64>) -> Outcome {
    let mut counts = BTreeMap::new();
    for seed in seeds {
        // With `--nocapture`, this names a program that does not end.
        println!("seed {seed}");
        check_program(t, seed, &mut counts)?;
        // No program runs while the one before it is being released, so that a fault has one seed.
        flush()?;
    }
    assert!(
        counts.len() == 10 && counts.values().all(|&count| count >= 10),
        "some case hardly ran: {counts:?}"
    );
    Ok(())
}

#[test]
fn random_programs_do_what_an_interpreter_does_from_the_top_and_from_every_label() {
    run(|t| check_programs(t, 0..100));
}

#[test]
fn so_do_they_on_a_driver_without_else_or_switch() {
    run_as_12_4(|t| check_programs(t, 100..160));
}
