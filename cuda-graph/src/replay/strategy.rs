//! Brings an executable to what the steps do now, by the cheapest way that works.
//!
//! The steps' work is the truth. The executable may be behind it only after a failed rollback, and
//! is then brought up before the next launch. The graph is there for its node handles and for whole
//! updates, and is brought up only for those.

use std::mem;

use cuda_handles::{ErrorKind, Result};
use smallvec::SmallVec;

use super::{
    budget::Ledger,
    plan::{Plan, StepIndex, Work},
};
use crate::{
    exec::{Applied, Executable, Reason},
    graph::{Graph, Node},
    op::Hold,
};

pub(super) type Changes = SmallVec<[(StepIndex, Work); 4]>;

pub(super) struct Running {
    /// By step. Before the rest, so that the cleanup thread has the last reference to every owner.
    work: Vec<Work>,
    /// The steps at which the executable differs from `work`.
    behind: Vec<StepIndex>,
    /// By step, whether the graph does.
    is_unsaved: Vec<bool>,
    pub(super) ledger: Ledger,
    pub(super) may_rebuild: bool,
    nodes: Vec<Node>,
    graph: Graph,
    pub(super) exec: Executable,
}

fn build(plan: &Plan, work: &[Work]) -> Result<(Graph, Vec<Node>)> {
    let (mut graph, mut nodes) =
        (Graph::new(&plan.context)?, Vec::<Node>::with_capacity(work.len()));
    for (step, work) in plan.steps.iter().zip(work) {
        let after: SmallVec<[_; 4]> = step.after.iter().map(|step| &nodes[step.0]).collect();
        let node = match work {
            Work::Operation(operation) => graph.add(operation, &after),
            Work::Block(block) => graph.embed(block, &after).map_err(|error| match error.kind() {
                ErrorKind::Unsupported => error.advising("give the library a workspace of its own"),
                _ => error,
            }),
        };
        drop(after);
        nodes.push(
            node.map_err(|error| error.attempting(format_args!("add step {}", nodes.len())))?,
        );
    }
    Ok((graph, nodes))
}

/// A block's owners are not counted, since recording it again releases them.
#[inline]
fn holds(work: &Work) -> &[Hold] {
    if let Work::Operation(operation) = work { &operation.0.uses.holds } else { &[] }
}

impl Running {
    pub(super) fn new(plan: &Plan, work: Vec<Work>) -> Result<Self> {
        let (graph, nodes) = build(plan, &work)?;
        let (exec, mut ledger) = (graph.instantiate_with(plan.options.clone())?, Ledger::default());
        work.iter().flat_map(holds).for_each(|hold| ledger.hold(&hold.owner));
        let (behind, is_unsaved) = (Vec::new(), vec![false; work.len()]);
        Ok(Self { work, behind, is_unsaved, ledger, may_rebuild: true, nodes, graph, exec })
    }

    /// Whether the step does this already.
    #[inline]
    pub(super) fn has(&self, step: StepIndex, work: &Work) -> bool {
        match (&self.work[step.0], work) {
            (Work::Operation(old), Work::Operation(new)) => old.0.is_same(&new.0),
            _ => false,
        }
    }

    /// Gives the steps their new work, and leaves the old in `changes`. If that fails, they have
    /// their old.
    #[inline]
    pub(super) fn apply(&mut self, plan: &Plan, changes: &mut Changes) -> Result<Applied> {
        self.exchange(changes);
        let was_behind = self.behind.clone();
        changes.iter().rev().for_each(|&(step, _)| self.behind.push(step));
        let outcome = self.catch_up(plan);
        if outcome.is_err() {
            self.roll_back(plan, changes, was_behind);
        }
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
        changes.iter().for_each(|&(step, _)| _ = self.save(step));
    }

    #[inline]
    fn exchange(&mut self, changes: &mut Changes) {
        // Most owners stay in their places, and the steps tend to make the same exchange.
        let (mut run, mut count) = ([None; 2], 0);
        for (step, work) in changes.iter() {
            let (old, new) = (holds(&self.work[step.0]), holds(work));
            if old.len() != new.len() {
                new.iter().for_each(|hold| self.ledger.hold(&hold.owner));
                old.iter().for_each(|hold| self.ledger.supersede(&hold.owner));
                continue;
            }
            for (old, new) in old.iter().zip(new).filter(|(old, new)| old.owner != new.owner) {
                let pair = [Some(&old.owner), Some(&new.owner)];
                if pair != run {
                    self.ledger.transfer(mem::replace(&mut run, pair), mem::take(&mut count));
                }
                count += 1;
            }
        }
        self.ledger.transfer(run, count);
        for (step, work) in changes {
            mem::swap(work, &mut self.work[step.0]);
            self.is_unsaved[step.0] = true;
        }
    }

    #[inline]
    pub(super) fn is_due(&self, plan: &Plan) -> bool {
        !self.behind.is_empty() || self.ledger.exceeds(plan.budget)
    }

    #[inline]
    pub(super) fn catch_up(&mut self, plan: &Plan) -> Result<Applied> {
        match self.behind.len() {
            _ if self.ledger.exceeds(plan.budget) => self.replace_all(plan, Reason::OverBudget),
            0 => Ok(Applied::Unchanged),
            count => match self.patch() {
                Ok(()) => Ok(Applied::Patched(count)),
                Err(error) => self.replace_all(plan, Reason::of(error)?),
            },
        }
    }

    #[cold]
    fn replace_all(&mut self, plan: &Plan, why_whole: Reason) -> Result<Applied> {
        let applied = match self.update() {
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
        Ok(applied)
    }

    #[inline]
    fn patch(&mut self) -> Result<()> {
        while let Some(&step) = self.behind.last() {
            match &self.work[step.0] {
                Work::Operation(operation) => {
                    self.exec.update_node_from(&self.nodes[step.0], operation)?
                }
                Work::Block(block) => {
                    self.exec.update_child(&self.nodes[step.0], block)?;
                    // So that the graph lets go of the old block too. The next whole update retries.
                    let _ = self.save(step);
                }
            }
            self.behind.pop();
        }
        Ok(())
    }

    #[inline(never)]
    fn save(&mut self, step: StepIndex) -> Result<()> {
        let node = &self.nodes[step.0];
        match &self.work[step.0] {
            Work::Operation(operation) => self.graph.update_node(node, operation),
            Work::Block(block) => self.graph.update_child(node, block),
        }?;
        self.is_unsaved[step.0] = false;
        Ok(())
    }

    fn update(&mut self) -> Result<()> {
        for step in (0..self.work.len()).map(StepIndex) {
            if self.is_unsaved[step.0] {
                self.save(step)?;
            }
        }
        // Only a new graph helps one that a failed change has damaged.
        self.graph.definition.expect_sound().map_err(|e| e.classified(ErrorKind::UpdateRefused))?;
        self.exec.update(&self.graph)
    }

    fn rebuild(&mut self, plan: &Plan) -> Result<()> {
        let (graph, nodes) = build(plan, &self.work)?;
        self.exec.rebuild(&graph)?;
        (self.graph, self.nodes) = (graph, nodes);
        self.is_unsaved.fill(false);
        Ok(())
    }

    /// Of what the steps do now.
    pub(super) fn to_dot(&self, plan: &Plan) -> Result<String> {
        build(plan, &self.work)?.0.to_dot()
    }
}
