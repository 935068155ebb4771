//! Lowers a tree to nodes, with as few helpers and IF nodes as its test points allow.
//!
//! - A test waits until something depends on it, so adjacent tests and setters share a helper.
//! - A flag is not read again until a step has run, except at the end of a pass.
//! - Steps that a yield could skip lie in a *guard*, an IF that runs unless the launch has stopped. A run
//!   of steps shares one. Loops and branches have conditions of their own, and join a guard only within a
//!   checkpoint that began in the same body. So a graph nests at most one level deeper than its program.
//! - A do-while that nothing can skip starts from its condition's initial value. The loop around it
//!   restores that at the end of each pass.

use std::mem;

use super::{
    lowered::{Helper, Item, Lowered, MAX_SETTERS, MAX_TESTS, Rule, Setter},
    tree::{Checkpoint, Statement, Tree, WordId},
};
use crate::{base::id::ConditionIndex, op::ConditionalKind};

#[derive(Clone, Copy)]
pub(super) struct Target {
    /// Whether the driver has SWITCH nodes.
    pub(super) has_switch: bool,
    /// Whether the launch has a status.
    pub(super) reports: bool,
    /// Whether it can have stopped before it starts, and then runs nothing.
    pub(super) may_be_stopped: bool,
}

/// The outermost graph, a body or a parallel branch, as far as it is lowered.
#[derive(Default)]
struct Line {
    items: Vec<Item>,
    /// One that is open, and takes the next items.
    guard: Option<(ConditionIndex, Vec<Item>)>,
    /// Tests that no helper has yet.
    pending: Vec<Checkpoint>,
    /// Whether the next item can be reached after a yield.
    may_be_stopped: bool,
    /// Whether any helper in it has a test.
    can_yield: bool,
    /// How many of the held checkpoints, from the outermost, were tested since the last step.
    tested: usize,
    /// How many were held where it began.
    inherited: usize,
}

impl Line {
    fn push(&mut self, item: Item) {
        self.guard.as_mut().map_or(&mut self.items, |(_, items)| items).push(item);
    }

    fn can_be_skipped(&self) -> bool {
        self.may_be_stopped || !self.pending.is_empty()
    }

    fn close_guard(&mut self) {
        if let Some((condition, items)) = self.guard.take() {
            self.items.push(Item::Conditional(ConditionalKind::If, condition, vec![items]));
            self.may_be_stopped = true;
        }
    }

    /// Adds as few helpers as can make the pending tests and all this.
    fn steer(&mut self, setters: Vec<Setter>, mut reports: bool) {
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
            self.push(Item::Helper(helper));
        }
    }

    fn note_yields(&mut self, can_yield: bool) {
        self.may_be_stopped |= can_yield;
        self.can_yield |= can_yield;
    }

    fn finish(mut self, setters: Vec<Setter>, reports: bool) -> Self {
        self.close_guard();
        self.steer(setters, reports);
        self
    }
}

struct Lowering {
    target: Target,
    conditions: Vec<(String, u32)>,
    /// The checkpoints that hold this place, outermost first.
    held: Vec<Checkpoint>,
    /// The last one that was left, which names the guards behind it.
    left: Option<Checkpoint>,
    /// The do-while loops that the innermost loop must arm for its next pass.
    to_arm: Vec<Setter>,
}

pub(super) fn lower(tree: &[Statement], target: Target) -> Lowered {
    let (conditions, held, left, to_arm) = Default::default();
    let mut lowering = Lowering { target, conditions, held, left, to_arm };
    let mut line = Line { may_be_stopped: target.may_be_stopped, ..Line::default() };
    lowering.extend(&mut line, tree);
    let items = line.finish(Vec::new(), target.reports).items;
    Lowered { items, conditions: lowering.conditions }
}

impl Lowering {
    fn condition(&mut self, label: impl Into<String>, initial: u32) -> ConditionIndex {
        self.conditions.push((label.into(), initial));
        ConditionIndex(self.conditions.len() - 1)
    }

    /// It starts where the launch is known to run.
    fn line(&mut self, tree: &[Statement], tested: usize) -> Line {
        let mut line = Line { tested, inherited: self.held.len(), ..Line::default() };
        self.extend(&mut line, tree);
        line
    }

    fn extend(&mut self, line: &mut Line, tree: &[Statement]) {
        for statement in tree {
            match statement {
                Statement::Step(step) => self.work(line, Item::Step(*step)),
                Statement::Parallel(branches) => self.parallel(line, branches),
                Statement::IfElse(word, [then, otherwise]) => {
                    let then = ("if".into(), Rule::NonZero(*word), then);
                    self.ifs(line, [then, ("else".into(), Rule::Equal(*word, 0), otherwise)]);
                }
                Statement::Switch(word, cases) => self.switch(line, *word, cases),
                Statement::While(word, body) => {
                    self.repeat(line, Rule::NonZero(*word), *word, body)
                }
                Statement::DoWhile(word, body) => self.repeat(line, Rule::Always, *word, body),
                Statement::Checkpoint(checkpoint, body) | Statement::Inside(checkpoint, body) => {
                    self.held.push(*checkpoint);
                    if matches!(statement, Statement::Checkpoint(..)) {
                        self.test(line);
                    }
                    self.extend(line, body);
                    self.test(line);
                    self.left = self.held.pop();
                    line.tested = self.held.len();
                }
                Statement::ResumePoint(_) => {}
            }
        }
    }

    /// A test point.
    fn test(&self, line: &mut Line) {
        line.pending.extend(&self.held[mem::replace(&mut line.tested, self.held.len())..]);
    }

    fn open_guard(&mut self, line: &mut Line, other: Option<Setter>) {
        let label = match (self.held.last(), self.left) {
            (Some(holder), _) => format!("checkpoint {}", holder.label),
            (None, Some(left)) => format!("after checkpoint {}", left.label),
            (None, None) => "guard".into(),
        };
        let guard = self.condition(label, 0);
        line.close_guard();
        line.steer([Setter(guard, Rule::Always)].into_iter().chain(other).collect(), false);
        (line.guard, line.may_be_stopped) = (Some((guard, Vec::new())), false);
    }

    /// Adds what has no test point and no condition of its own.
    fn work(&mut self, line: &mut Line, item: Item) {
        if line.can_be_skipped() {
            self.open_guard(line, None);
        }
        line.push(item);
        line.tested = 0;
    }

    fn parallel(&mut self, line: &mut Line, branches: &[Tree]) {
        let held = mem::take(&mut self.held);
        let mut branches: Vec<_> = branches.iter().map(|tree| self.line(tree, 0).items).collect();
        self.held = held;
        branches.retain(|items| !items.is_empty());
        if !branches.is_empty() {
            self.work(line, Item::Parallel(branches));
        }
    }

    /// Prepares for a loop or a branch, and returns whether it belongs in a guard.
    fn approach(&self, line: &mut Line) -> bool {
        let is_in_checkpoint = self.held.len() > line.inherited;
        if !is_in_checkpoint {
            line.close_guard();
        }
        is_in_checkpoint
    }

    fn body(&mut self, around: &Line, tree: &[Statement]) -> Line {
        self.line(tree, around.tested).finish(Vec::new(), false)
    }

    /// Adds conditional nodes, of which at most one runs a body.
    fn choose(&mut self, line: &mut Line, nodes: Vec<(ConditionalKind, Setter, Vec<Line>)>) {
        if nodes.is_empty() {
            return;
        }
        self.approach(line);
        line.steer(nodes.iter().map(|&(_, setter, _)| setter).collect(), false);
        for (kind, Setter(condition, _), bodies) in nodes {
            for body in &bodies {
                line.note_yields(body.can_yield);
                line.tested = line.tested.min(body.tested);
            }
            let bodies = bodies.into_iter().map(|body| body.items).collect();
            line.push(Item::Conditional(kind, condition, bodies));
        }
    }

    fn ifs<'a>(
        &mut self,
        line: &mut Line,
        all: impl IntoIterator<Item = (String, Rule, &'a Tree)>,
    ) {
        let mut nodes = Vec::new();
        for (label, rule, tree) in all {
            let body = self.body(line, tree);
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

    fn switch(&mut self, line: &mut Line, word: WordId, cases: &[Tree]) {
        if !self.target.has_switch {
            let case = |(number, tree)| (format!("case {number}"), Rule::Equal(word, number), tree);
            return self.ifs(line, (0..).zip(cases).map(case));
        }
        let bodies: Vec<_> = cases.iter().map(|tree| self.body(line, tree)).collect();
        if bodies.iter().any(|body| !body.items.is_empty()) {
            let setter = Setter(self.condition("switch", 0), Rule::Select(word));
            self.choose(line, vec![(ConditionalKind::Switch(cases.len()), setter, bodies)]);
        }
    }

    /// `first` decides on the first pass, and `word` on each later one.
    fn repeat(&mut self, line: &mut Line, first: Rule, word: WordId, tree: &[Statement]) {
        self.test(line);
        let needs_guard = self.approach(line) && line.guard.is_none() && line.can_be_skipped();
        let starts_itself = first == Rule::Always && !line.can_be_skipped();
        let label = if first == Rule::Always { "do_while" } else { "while_loop" };
        let condition = self.condition(label, starts_itself.into());
        match Setter(condition, first) {
            setter if starts_itself => self.to_arm.push(setter),
            setter if needs_guard => self.open_guard(line, Some(setter)),
            setter => line.steer(vec![setter], false),
        }

        let outer = mem::take(&mut self.to_arm);
        let mut body = self.line(tree, self.held.len());
        let mut setters = mem::replace(&mut self.to_arm, outer);
        setters.insert(0, Setter(condition, Rule::NonZero(word)));
        // Another stream can raise a flag, so even a pass with no step reads them all.
        body.pending.retain(|checkpoint| !self.held.contains(checkpoint));
        body.pending.splice(..0, self.held.iter().copied());
        let body = body.finish(setters, false);

        line.push(Item::Conditional(ConditionalKind::While, condition, vec![body.items]));
        line.note_yields(body.can_yield);
    }
}

#[cfg(test)]
mod tests;
