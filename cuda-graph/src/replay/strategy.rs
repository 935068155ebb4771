//! Brings an executable to what the steps do now, by the cheapest way that works.
//!
//! The steps' work is the truth. The executable may be behind it only after a failed rollback, and
//! is then brought up before the next launch. The graph is there for its node handles and for whole
//! updates, and is brought up only for those.
#![allow(unsafe_code)]

use std::mem;

use cuda_handles::{ErrorKind, HostEffects, Owner, OwnerId, Reach, Result, recoverably};
use scopeguard::{ScopeGuard, guard};

use super::{
    assembly::Assembly,
    budget::Ledger,
    plan::{Plan, Source, StepIndex, Work},
    ring::Ring,
};
use crate::{
    exec::{Applied, Executable, Reason, SpanCache, SpanVec},
    graph::Node,
    op::Hold,
    stream::Stream,
};

pub(super) type Changes = Vec<(StepIndex, Work)>;

/// How many changes took each way.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    /// Of parameters that the program has set.
    pub(super) patches: u64,
    pub(super) updates: u64,
    pub(super) rebuilds: u64,
}

/// All that a change needs of a step is in one place, because it tends to find none of it in a cache.
struct StepState {
    source: Source,
    work: Work,
    /// Whether the graph differs from `work`.
    is_unsaved: bool,
    node: Node,
}

pub(super) struct Running {
    /// Before the rest, so that the cleanup thread has the last reference to every owner.
    steps: Vec<StepState>,
    /// The steps at which the executable differs from their work.
    behind: Vec<StepIndex>,
    /// By step.
    spans: SpanCache,
    pub(super) ledger: Ledger,
    pub(super) may_rebuild: bool,
    /// Set whenever the executable releases earlier work.
    pub(super) has_let_go: bool,
    pub(super) counts: Counts,
    assembly: Assembly,
    pub(super) exec: Executable,
}

/// A block's owners are not counted, since recording it again releases them.
#[inline]
fn holds(work: &Work) -> &[Hold] {
    work.parts().map_or(&[], |parts| &parts.uses.holds)
}

/// Some uses of one owner that become uses of another.
struct Move<'a> {
    from: &'a Owner,
    to: &'a Owner,
    uses: usize,
}

impl Move<'_> {
    #[inline(always)]
    fn make(self, ledger: &mut Ledger, exec: &mut Executable) {
        ledger.transfer(self.from, self.to, self.uses);
        exec.hold(self.to);
    }
}

impl Running {
    pub(super) fn new(plan: &Plan, work: Vec<Work>, rings: &[Ring]) -> Result<Self> {
        let (assembly, nodes) = Assembly::new(plan, work.iter())?;
        let exec = assembly.graph.instantiate_with(plan.options.clone())?;
        let mut ledger = Ledger::default();
        work.iter().flat_map(holds).for_each(|hold| ledger.hold(&hold.owner));
        // A slot is not superseded when its turn has passed.
        rings.iter().flat_map(|ring| &ring.slots).for_each(|slot| ledger.hold(&slot.owner));
        let steps = plan.wiring.steps.iter().zip(work).zip(nodes).map(|((step, work), node)| {
            StepState { source: step.source.clone(), work, is_unsaved: false, node }
        });
        Ok(Self {
            steps: steps.collect(),
            spans: SpanCache::new(plan.wiring.steps.len()),
            behind: Vec::new(),
            ledger,
            may_rebuild: true,
            has_let_go: false,
            counts: Counts::default(),
            assembly,
            exec,
        })
    }

    #[inline]
    pub(super) fn source(&self, step: StepIndex) -> &Source {
        &self.steps[step.0].source
    }

    pub(super) fn work(&self, step: StepIndex) -> &Work {
        &self.steps[step.0].work
    }

    /// The executable must not be behind.
    #[inline]
    pub(super) fn launch(&self, stream: &Stream, check: Option<HostEffects>) -> Result<()> {
        let loose = &mut SpanVec::new();
        let lists = self.spans.get(loose, |step, spans| match &self.steps[step] {
            StepState { work: Work::Operation(operation), .. } => {
                operation.0.uses.spans().for_each(|span| spans.push(span))
            }
            StepState { work: Work::Conditional(..), .. } => {}
            StepState { node, .. } => self.exec.append_spans_within(node, spans),
        });
        self.exec.launch_using(stream, Reach { lists, loose }, check, true).map(drop)
    }

    /// Whether the step does this already.
    #[inline(always)]
    pub(super) fn has(&self, step: StepIndex, work: &Work) -> bool {
        self.steps[step.0].work.is_same(work)
    }

    /// Gives the steps their new work, and leaves the old in `changes`. If that fails, they have
    /// their old.
    #[inline(always)]
    pub(super) fn apply(&mut self, plan: &Plan, changes: &mut Changes) -> Result<Applied> {
        let are_simple = self.exchange(changes);
        let done = if are_simple && !self.is_due(plan) { self.patch_kernels(changes) } else { 0 };
        if done > 0 && done == changes.len() {
            return Ok(Applied::Patched(done));
        }
        self.apply_rest(plan, changes, done)
    }

    /// The short way, after an [`exchange`](Self::exchange) of simple changes. Returns how many it did.
    #[inline(always)]
    fn patch_kernels(&mut self, changes: &Changes) -> usize {
        let kernels = changes.iter().map_while(|(step, _)| {
            let StepState { work, node, .. } = &self.steps[step.0];
            Some((node, work.parts()?.action.as_kernel()?))
        });
        // SAFETY: the executable is of this graph, from which no step is removed. It is not behind, and
        // holds the new owners.
        unsafe { self.exec.update_kernels(&self.assembly.graph, kernels) }
    }

    #[inline(never)]
    fn apply_rest(&mut self, plan: &Plan, changes: &mut Changes, done: usize) -> Result<Applied> {
        let was_behind = self.behind.clone();
        self.behind.extend(changes[done..].iter().rev().map(|&(step, _)| step));
        let outcome = recoverably(|| {
            // A rebuild can record blocks again, so this can unwind too.
            let mut trial = guard((&mut *self, &mut *changes), |(this, changes)| {
                this.roll_back(plan, changes, was_behind);
            });
            let applied = trial.0.catch_up(plan)?;
            ScopeGuard::into_inner(trial);
            Ok(if let Applied::Patched(rest) = applied {
                Applied::Patched(done + rest)
            } else {
                applied
            })
        });
        if !matches!(outcome, Ok(Applied::Patched(_) | Applied::Unchanged)) {
            // The executable may have let go already.
            plan.context.handle().drop_later(mem::take(changes));
        }
        outcome
    }

    #[cold]
    fn roll_back(&mut self, plan: &Plan, changes: &mut Changes, was_behind: Vec<StepIndex>) {
        self.exchange(changes);
        // The steps that were patched are those that are no longer listed.
        let mut unpatched = mem::replace(&mut self.behind, was_behind);
        unpatched.sort_unstable();
        for &(step, _) in changes.iter() {
            self.behind.extend(unpatched.binary_search(&step).is_err().then_some(step));
        }
        let may_rebuild = mem::replace(&mut self.may_rebuild, false);
        let _ = self.catch_up(plan);
        self.may_rebuild = may_rebuild;
        // The graph may have the rejected work, from a whole update that was refused.
        changes.iter().for_each(|&(step, _)| _ = self.save(plan, step));
    }

    /// Swaps the steps' work with `changes`, and accounts for the owners. Returns whether each new work
    /// [can simply follow](crate::op::OperationData::can_simply_follow) the old. The executable then holds its owners.
    #[inline(always)]
    fn exchange(&mut self, changes: &mut Changes) -> bool {
        let Self { steps, spans, ledger, exec, .. } = self;
        // Most owners stay in their places, and the steps tend to make the same move.
        let (mut latest, mut are_simple) = (None::<Move<'_>>, true);
        for (step, work) in changes.iter() {
            let old = &steps[step.0].work;
            let simple =
                old.parts().zip(work.parts()).filter(|(old, new)| new.can_simply_follow(old));
            let Some((old, new)) = simple else {
                ledger.exchange(holds(old), holds(work));
                are_simple = false;
                continue;
            };
            for (from, to) in old.uses.owners().zip(new.uses.owners()) {
                match &mut latest {
                    _ if from == to => {}
                    Some(same) if (same.from, same.to) == (from, to) => same.uses += 1,
                    Some(other) => {
                        mem::replace(other, Move { from, to, uses: 1 }).make(ledger, exec)
                    }
                    None => latest = Some(Move { from, to, uses: 1 }),
                }
            }
        }
        latest.into_iter().for_each(|last| last.make(ledger, exec));
        for (step, work) in changes {
            let state = &mut steps[step.0];
            mem::swap(work, &mut state.work);
            state.is_unsaved = true;
            spans.touch(step.0);
        }
        are_simple
    }

    #[inline]
    pub(super) fn is_due(&self, plan: &Plan) -> bool {
        !self.behind.is_empty() || self.ledger.exceeds(plan.budget)
    }

    pub(super) fn catch_up(&mut self, plan: &Plan) -> Result<Applied> {
        match self.behind.len() {
            _ if self.ledger.exceeds(plan.budget) => self.replace_all(plan, Reason::OverBudget),
            0 => Ok(Applied::Unchanged),
            count => match self.patch(plan) {
                Ok(()) => Ok(Applied::Patched(count)),
                Err(error) => self.replace_all(plan, Reason::of(error)?),
            },
        }
    }

    #[cold]
    fn replace_all(&mut self, plan: &Plan, why_whole: Reason) -> Result<Applied> {
        let applied = match self.update(plan) {
            Ok(()) => Applied::Updated(why_whole),
            Err(error) if !self.may_rebuild && error.kind() == ErrorKind::UpdateRefused => {
                return Err(
                    error.advising("that needs a rebuild, which `allow_rebuilds` has forbidden")
                );
            }
            Err(error) => {
                let why_rebuild = Reason::of(error)?;
                self.rebuild(plan)?;
                Applied::Rebuilt(why_rebuild)
            }
        };
        self.behind.clear();
        self.ledger.reclaim();
        self.spans.clear();
        self.has_let_go = true;
        let is_rebuild = matches!(applied, Applied::Rebuilt(_));
        *if is_rebuild { &mut self.counts.rebuilds } else { &mut self.counts.updates } += 1;
        applied.trace();
        Ok(applied)
    }

    fn patch(&mut self, plan: &Plan) -> Result<()> {
        while let Some(&step) = self.behind.last() {
            match &self.steps[step.0].work {
                Work::Operation(operation) => {
                    let operation = self.assembly.resolved(plan, operation);
                    self.exec.update_node_from(&self.steps[step.0].node, &operation)?
                }
                Work::Conditional(..) => {}
                work @ (Work::Block(_) | Work::Allocating(_)) => {
                    if let Some(block) = self.assembly.child_for(step, work)? {
                        self.exec.update_child(&self.steps[step.0].node, block)?;
                    }
                    self.has_let_go = true;
                    // So that the graph lets go of the old block too. The next whole update retries.
                    let _ = self.save(plan, step);
                }
            }
            self.behind.pop();
        }
        Ok(())
    }

    fn save(&mut self, plan: &Plan, step: StepIndex) -> Result<()> {
        let node = &self.steps[step.0].node;
        match &self.steps[step.0].work {
            Work::Operation(operation) => {
                let operation = self.assembly.resolved(plan, operation).into_owned();
                self.assembly.graph.update_node(node, operation)
            }
            work @ (Work::Block(_) | Work::Allocating(_)) => {
                let child = self.assembly.child_for(step, work)?;
                child.map_or(Ok(()), |block| self.assembly.graph.update_child(node, block))
            }
            Work::Conditional(..) => Ok(()),
        }?;
        self.steps[step.0].is_unsaved = false;
        Ok(())
    }

    fn update(&mut self, plan: &Plan) -> Result<()> {
        for step in (0..self.steps.len()).map(StepIndex) {
            if self.steps[step.0].is_unsaved {
                self.save(plan, step)?;
            }
        }
        // Only a new graph helps one that a failed change has damaged.
        let graph = &self.assembly.graph;
        graph.definition.expect_sound().map_err(|e| e.classified(ErrorKind::UpdateRefused))?;
        self.exec.update(graph)
    }

    fn rebuild(&mut self, plan: &Plan) -> Result<()> {
        let (assembly, nodes) = Assembly::new(plan, self.steps.iter().map(|step| &step.work))?;
        self.exec.rebuild(&assembly.graph)?;
        self.assembly = assembly;
        for (step, node) in self.steps.iter_mut().zip(nodes) {
            (step.node, step.is_unsaved) = (node, false);
        }
        Ok(())
    }

    /// Each owner that it holds with its size, some of them several times.
    pub(super) fn sizes(&self) -> impl Iterator<Item = (OwnerId, usize)> {
        let blocks = self.steps.iter().filter_map(|step| match &step.work {
            Work::Block(block) => Some(&**block),
            _ => None,
        });
        // The graph has the blocks that allocate, and what it has not caught up with.
        let graphs = blocks.chain([&self.assembly.graph]);
        self.ledger.sizes().chain(graphs.flat_map(|graph| graph.definition.sizes()))
    }

    /// Of what the steps do now.
    pub(super) fn to_dot(&self, plan: &Plan) -> Result<String> {
        Assembly::new(plan, self.steps.iter().map(|step| &step.work))?.0.graph.to_dot()
    }
}
