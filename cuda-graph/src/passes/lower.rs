//! Lowers loops, branches and checkpoints to the nodes of a graph, with as few helpers and IF nodes
//! as its test points allow.
//!
//! - A test waits until something depends on it, so adjacent tests and setters share a helper.
//! - A flag is not read again until a step has run, except at the end of a pass.
//! - Steps that a yield could skip lie in a *guard*, an IF that runs unless the launch has stopped.
//!   A run of steps shares one. Loops and branches have conditions of their own, and join a guard
//!   only within a checkpoint that began in the same body. So a graph nests at most one level
//!   deeper than its program.
//! - A do-while that nothing can skip starts from its condition's initial value. The loop around it
//!   restores that at the end of each pass.
//! - A parallel part that has a loop or a branch becomes its branches, one after another, because
//!   nothing may run beside a conditional node.
//! - The flag with which the host cancels a launch counts as that of a checkpoint around the whole
//!   program, which has no test point of its own and also holds the loops of parallel parts.

use std::mem;

use rustc_hash::FxHashMap;

use crate::{
    base::id::ConditionIndex,
    op::ConditionalKind,
    program::{
        Checkpoint, Dependency, Flag, Helper, Loop, MAX_SETTERS, MAX_TESTS, NodeId, Op, Program,
        Region, Rule, Setter, StepId, Test, TestPoint, WordId,
    },
};

#[derive(Clone, Copy, Default)]
pub(crate) struct Target {
    /// Whether the driver has SWITCH nodes.
    pub(crate) has_switch: bool,
    /// Whether the launch has a status.
    pub(crate) reports: bool,
    /// Whether it can have stopped before it starts, and then runs nothing.
    pub(crate) may_be_stopped: bool,
    pub(crate) can_be_cancelled: bool,
}

/// What the last helpers of a line end.
#[derive(Clone, Copy, PartialEq)]
enum End {
    Pass,
    /// A launch that has a status.
    Report,
}

/// The outermost graph, a body or a parallel branch, as far as it is lowered.
#[derive(Default)]
struct Line {
    items: Region,
    /// One that is open, and takes the next items.
    guard: Option<(ConditionIndex, Region)>,
    /// Tests that no helper has yet.
    pending: Vec<Test>,
    /// Whether the next item can be reached after a yield.
    may_be_stopped: bool,
    /// Whether any helper in it can stop the launch.
    can_yield: bool,
    /// How many of the held checkpoints, from the outermost, were tested since the last step.
    tested: usize,
    /// How many were held where it began.
    inherited: usize,
}

impl Line {
    fn push(&mut self, item: NodeId) {
        self.guard.as_mut().map_or(&mut self.items, |(_, items)| items).push(item);
    }

    fn can_be_skipped(&self) -> bool {
        self.may_be_stopped || !self.pending.is_empty()
    }

    fn close_guard(&mut self, out: &mut Program) {
        if let Some((condition, items)) = self.guard.take() {
            self.items.push(out.add(Op::Conditional(ConditionalKind::If, condition), vec![items]));
            self.may_be_stopped = true;
        }
    }

    /// Adds as few helpers as can make the pending tests and all this.
    fn steer(&mut self, out: &mut Program, setters: Vec<Setter>, end: Option<End>) {
        let mut reports = end == Some(End::Report);
        let (mut pending, mut setters) =
            (mem::take(&mut self.pending).into_iter(), setters.into_iter());
        while pending.len() > 0 || setters.len() > 0 || reports {
            let mut helper = Helper { may_be_stopped: self.may_be_stopped, ..Helper::default() };
            helper.tests.extend(pending.by_ref().take(MAX_TESTS));
            if pending.len() == 0 {
                helper.setters.extend(setters.by_ref().take(MAX_SETTERS));
                helper.reports = mem::take(&mut reports);
            }
            self.note_yields(!helper.tests.is_empty());
            helper.is_barrier = end.is_some() || !helper.tests.is_empty();
            self.push(out.add(Op::Helper(helper), Vec::new()));
        }
    }

    fn note_yields(&mut self, can_yield: bool) {
        self.may_be_stopped |= can_yield;
        self.can_yield |= can_yield;
    }

    fn finish(mut self, out: &mut Program, setters: Vec<Setter>, end: Option<End>) -> Self {
        self.close_guard(out);
        self.steer(out, setters, end);
        self
    }
}

struct Lowering<'a> {
    source: &'a Program,
    target: Target,
    out: Program,
    /// Those of the checkpoints that hold this place, outermost first.
    held: Vec<Flag>,
    /// The last checkpoint that was left, which names the guards behind it.
    left: Option<Checkpoint>,
    /// The do-while loops that the innermost loop must arm for its next pass.
    to_arm: Vec<Setter>,
}

/// Whether it leaves a node, where there are no checkpoints.
fn runs(op: &Op) -> bool {
    matches!(op, Op::Step(_) | Op::While(_) | Op::DoWhile(_))
}

fn has_condition(op: &Op) -> bool {
    matches!(op, Op::IfElse(_) | Op::Switch(_) | Op::While(_) | Op::DoWhile(_))
}

/// Whether `test` holds for `node` or for one within it.
fn has(program: &Program, node: NodeId, test: fn(&Op) -> bool) -> bool {
    program.any_within(node, &mut |it| test(&program[it].op))
}

/// The steps of `prelude` come first, and run even in a launch that starts stopped.
pub(crate) fn lower(source: &Program, prelude: &[StepId], target: Target) -> Program {
    let (mut out, left, to_arm) = <(Program, _, _)>::default();
    let held = Vec::from_iter(target.can_be_cancelled.then_some(Flag::Cancel));
    let (inherited, may_be_stopped) = (held.len(), target.may_be_stopped);
    let items = prelude.iter().map(|&step| out.add(Op::Step(step), Vec::new())).collect();
    let mut lowering = Lowering { source, target, out, held, left, to_arm };
    let mut line = Line { items, may_be_stopped, inherited, ..Line::default() };
    lowering.extend(&mut line, &source.root);
    let root =
        line.finish(&mut lowering.out, Vec::new(), target.reports.then_some(End::Report)).items;
    Program { root, ..lowering.out }
}

impl Lowering<'_> {
    fn condition(&mut self, label: impl Into<String>, initial: u32) -> ConditionIndex {
        self.out.conditions.push((label.into(), initial));
        ConditionIndex(self.out.conditions.len() - 1)
    }

    /// It starts where the launch is known to run.
    fn line(&mut self, region: &[NodeId], tested: usize) -> Line {
        let mut line = Line { tested, inherited: self.held.len(), ..Line::default() };
        self.extend(&mut line, region);
        line
    }

    fn extend(&mut self, line: &mut Line, region: &[NodeId]) {
        let source = self.source;
        for &node in region {
            let (op, bodies) = (&source[node].op, &source[node].bodies);
            match *op {
                Op::Step(_) => self.work(line, |this| [this.out.add(op.clone(), Vec::new())]),
                Op::Wired => self.work(line, |this| [this.wired(&bodies[0])]),
                Op::Parallel if has(source, node, runs) => {
                    let mut can_yield = false;
                    self.work(line, |this| {
                        let inner = this.parallel(node);
                        can_yield = inner.can_yield;
                        inner.items
                    });
                    line.note_yields(can_yield);
                }
                Op::IfElse(word) => {
                    let then = ("if".into(), Rule::NonZero(word), &bodies[0]);
                    self.ifs(line, [then, ("else".into(), Rule::Equal(word, 0), &bodies[1])]);
                }
                Op::Switch(word) => self.switch(line, word, bodies),
                Op::While(it) => self.repeat(line, Rule::NonZero(it.word), it, &bodies[0]),
                Op::Continue(it) => self.repeat(line, Rule::Again(it.word), it, &bodies[0]),
                Op::DoWhile(it) => {
                    let first = if it.is_counted { Rule::Enter(it.word) } else { Rule::Always };
                    self.repeat(line, first, it, &bodies[0]);
                }
                Op::Checkpoint(checkpoint) | Op::Inside(checkpoint) => {
                    self.held.push(Flag::Of(checkpoint));
                    if matches!(op, Op::Checkpoint(..)) {
                        self.test(line, TestPoint::Entry);
                    }
                    self.extend(line, &bodies[0]);
                    self.test(line, TestPoint::End);
                    self.held.pop();
                    self.left = Some(checkpoint);
                    line.tested = self.held.len();
                }
                _ => {}
            }
        }
    }

    /// A test point, which is the innermost checkpoint's `point`, and is within the others.
    fn test(&self, line: &mut Line, point: TestPoint) {
        let untested = &self.held[mem::replace(&mut line.tested, self.held.len())..];
        if let Some((&innermost, outer)) = untested.split_last() {
            line.pending.extend(outer.iter().map(|&flag| Test(flag, TestPoint::Within)));
            line.pending.push(Test(innermost, point));
        }
    }

    fn open_guard(&mut self, line: &mut Line, other: Option<Setter>) {
        let label = match (self.held.last(), self.left) {
            (Some(Flag::Of(holder)), _) => format!("checkpoint {}", holder.label),
            (_, Some(left)) => format!("after checkpoint {}", left.label),
            (_, None) => "guard".into(),
        };
        let guard = self.condition(label, 0);
        line.close_guard(&mut self.out);
        line.steer(
            &mut self.out,
            [Setter(guard, Rule::Always)].into_iter().chain(other).collect(),
            None,
        );
        (line.guard, line.may_be_stopped) = (Some((guard, Vec::new())), false);
    }

    /// Adds what has no test point and no condition of its own.
    fn work<I>(&mut self, line: &mut Line, make: impl FnOnce(&mut Self) -> I)
    where
        I: IntoIterator<Item = NodeId>,
    {
        if line.can_be_skipped() {
            self.open_guard(line, None);
        }
        make(self).into_iter().for_each(|item| line.push(item));
        line.tested = 0;
    }

    fn wired(&mut self, steps: &[NodeId]) -> NodeId {
        let (mut copies, mut body) = (FxHashMap::default(), Region::new());
        for &step in steps {
            let (node, copy) =
                (&self.source[step], self.out.add(self.source[step].op.clone(), Vec::new()));
            let moved = |&it: &Dependency| Dependency { from: copies[&it.from], ..it };
            self.out[copy].after = node.after.iter().map(moved).collect();
            copies.insert(step, copy);
            body.push(copy);
        }
        self.out.add(Op::Wired, vec![body])
    }

    fn parallel(&mut self, node: NodeId) -> Line {
        let (source, held) =
            (self.source, self.held.split_off(self.target.can_be_cancelled.into()));
        let line = if has(source, node, has_condition) {
            self.body(&Line::default(), &source[node].bodies.concat())
        } else {
            let branches = source[node].bodies.iter().map(|branch| self.line(branch, 0).items);
            let branches = Vec::from_iter(branches.filter(|items| !items.is_empty()));
            Line { items: vec![self.out.add(Op::Parallel, branches)], ..Line::default() }
        };
        self.held.extend(held);
        line
    }

    /// Prepares for a loop or a branch, and returns whether it belongs in a guard.
    fn approach(&mut self, line: &mut Line) -> bool {
        let is_in_checkpoint = self.held.len() > line.inherited;
        if !is_in_checkpoint {
            line.close_guard(&mut self.out);
        }
        is_in_checkpoint
    }

    fn body(&mut self, around: &Line, region: &[NodeId]) -> Line {
        self.line(region, around.tested).finish(&mut self.out, Vec::new(), None)
    }

    /// Adds conditional nodes, of which at most one runs a body.
    fn choose(&mut self, line: &mut Line, nodes: Vec<(ConditionalKind, Setter, Vec<Line>)>) {
        if nodes.is_empty() {
            return;
        }
        self.approach(line);
        line.steer(&mut self.out, nodes.iter().map(|&(_, setter, _)| setter).collect(), None);
        for (kind, Setter(condition, _), bodies) in nodes {
            for body in &bodies {
                line.note_yields(body.can_yield);
                line.tested = line.tested.min(body.tested);
            }
            let bodies = bodies.into_iter().map(|body| body.items).collect();
            line.push(self.out.add(Op::Conditional(kind, condition), bodies));
        }
    }

    fn ifs<'a>(
        &mut self,
        line: &mut Line,
        all: impl IntoIterator<Item = (String, Rule, &'a Region)>,
    ) {
        let mut nodes = Vec::new();
        for (label, rule, region) in all {
            let body = self.body(line, region);
            if !body.items.is_empty() {
                nodes.push((
                    ConditionalKind::If,
                    Setter(self.condition(label, 0), rule),
                    vec![body],
                ));
            }
        }
        self.choose(line, nodes);
    }

    fn switch(&mut self, line: &mut Line, word: WordId, cases: &[Region]) {
        if !self.target.has_switch {
            let case =
                |(number, region)| (format!("case {number}"), Rule::Equal(word, number), region);
            return self.ifs(line, (0..).zip(cases).map(case));
        }
        let bodies: Vec<_> = cases.iter().map(|region| self.body(line, region)).collect();
        if bodies.iter().any(|body| !body.items.is_empty()) {
            let setter = Setter(self.condition("switch", 0), Rule::Select(word));
            self.choose(line, vec![(ConditionalKind::Switch(cases.len()), setter, bodies)]);
        }
    }

    /// `first` decides on the first pass, and the loop's word on each later one.
    fn repeat(&mut self, line: &mut Line, first: Rule, it: Loop, region: &[NodeId]) {
        self.test(line, TestPoint::Within);
        let needs_guard = self.approach(line) && line.guard.is_none() && line.can_be_skipped();
        let starts_itself = first == Rule::Always && !line.can_be_skipped();
        let is_do_while = matches!(first, Rule::Always | Rule::Enter(_));
        let label = if is_do_while { "do_while" } else { "while_loop" };
        let condition = self.condition(label, starts_itself.into());
        match Setter(condition, first) {
            setter if starts_itself => self.to_arm.push(setter),
            setter if needs_guard => self.open_guard(line, Some(setter)),
            setter => line.steer(&mut self.out, vec![setter], None),
        }

        let outer = mem::take(&mut self.to_arm);
        let mut body = self.line(region, self.held.len());
        let mut setters = mem::replace(&mut self.to_arm, outer);
        setters.insert(0, Setter(condition, Rule::Again(it.word)));
        // Another stream can raise a flag, so even a pass with no step reads them all.
        body.pending.retain(|Test(flag, _)| !self.held.contains(flag));
        body.pending.splice(..0, self.held.iter().map(|&flag| Test(flag, TestPoint::Within)));
        let body = body.finish(&mut self.out, setters, Some(End::Pass));

        line.push(
            self.out.add(Op::Conditional(ConditionalKind::While, condition), vec![body.items]),
        );
        line.note_yields(body.can_yield || it.can_stop);
    }
}
