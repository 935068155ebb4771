//! Brings an executable to what the steps do now, by the cheapest way that works.
//!
//! The steps' work is the truth. The executable may be behind it only after a failed rollback, and
//! is then brought up before the next launch. The graph is there for its node handles and for whole
//! updates, and is brought up only for those.

use std::mem;

use cuda_handles::{Error, ErrorKind, Result};
use smallvec::SmallVec;

use super::{
    budget::Ledger,
    plan::{Plan, StepIndex, Work},
};
use crate::{
    exec::{Applied, Executable, Reason},
    graph::{Graph, Node},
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
            Work::Block(block) => graph.embed(block, &after),
        };
        drop(after);
        nodes.push(node?);
    }
    Ok((graph, nodes))
}

/// A block's owners are not counted, since recording it again releases them.
fn owners(work: &Work) -> impl Iterator<Item = &cuda_handles::Owner> {
    let operation = if let Work::Operation(operation) = work { Some(operation) } else { None };
    operation.into_iter().flat_map(|operation| operation.0.uses.owners())
}

/// Passes on any error but a refusal, which is the reason to try the next way.
fn reason(error: Error) -> Result<Reason> {
    if error.kind() == ErrorKind::UpdateRefused { Ok(Reason::Refused(error)) } else { Err(error) }
}

impl Running {
    pub(super) fn new(plan: &Plan, work: Vec<Work>) -> Result<Self> {
        let (graph, nodes) = build(plan, &work)?;
        let (exec, mut ledger) = (graph.instantiate_with(plan.options.clone())?, Ledger::default());
        work.iter().flat_map(owners).for_each(|owner| ledger.hold(owner));
        let (behind, is_unsaved) = (Vec::new(), vec![false; work.len()]);
        Ok(Self { work, behind, is_unsaved, ledger, may_rebuild: true, nodes, graph, exec })
    }

    /// Whether the step does this already.
    pub(super) fn has(&self, step: StepIndex, work: &Work) -> bool {
        match (&self.work[step.0], work) {
            (Work::Operation(old), Work::Operation(new)) => old.0.is_same(&new.0),
            _ => false,
        }
    }

    /// Gives the steps their new work. If that fails, they have their old.
    pub(super) fn apply(&mut self, plan: &Plan, mut changes: Changes) -> Result<Applied> {
        let was_behind = self.behind.clone();
        self.exchange(&mut changes);
        self.behind.extend(changes.iter().rev().map(|&(step, _)| step));
        let outcome = self.catch_up(plan);
        if outcome.is_err() {
            self.exchange(&mut changes);
            // The steps that were patched are those that are no longer listed.
            let unpatched = mem::replace(&mut self.behind, was_behind);
            self.behind.extend(
                changes.iter().map(|&(step, _)| step).filter(|step| !unpatched.contains(step)),
            );
            let may_rebuild = mem::replace(&mut self.may_rebuild, false);
            let _ = self.catch_up(plan);
            self.may_rebuild = may_rebuild;
        }
        if !matches!(outcome, Ok(Applied::Patched(_) | Applied::Unchanged)) {
            // The executable may have let go already.
            plan.context.handle().drop_later(changes);
        }
        outcome
    }

    fn exchange(&mut self, changes: &mut Changes) {
        for (step, work) in changes {
            owners(work).for_each(|owner| self.ledger.hold(owner));
            mem::swap(work, &mut self.work[step.0]);
            owners(work).for_each(|owner| self.ledger.supersede(owner));
            self.is_unsaved[step.0] = true;
        }
    }

    pub(super) fn is_behind(&self) -> bool {
        !self.behind.is_empty()
    }

    pub(super) fn catch_up(&mut self, plan: &Plan) -> Result<Applied> {
        let why_whole = match self.behind.len() {
            _ if self.ledger.exceeds(plan.budget) => Reason::OverBudget,
            0 => return Ok(Applied::Unchanged),
            count => match self.patch() {
                Ok(()) => return Ok(Applied::Patched(count)),
                Err(error) => reason(error)?,
            },
        };
        let applied = match self.update() {
            Ok(()) => Applied::Updated(why_whole),
            Err(error) if !self.may_rebuild && error.kind() == ErrorKind::UpdateRefused => {
                return Err(error.explained("this replay is forbidden to rebuild"));
            }
            Err(error) => {
                let why_rebuild = reason(error)?;
                self.rebuild(plan)?;
                Applied::Rebuilt(why_rebuild)
            }
        };
        self.behind.clear();
        self.ledger.reclaim();
        Ok(applied)
    }

    fn patch(&mut self) -> Result<()> {
        while let Some(&step) = self.behind.last() {
            match &self.work[step.0] {
                Work::Operation(operation) => {
                    self.exec.update_node(&self.nodes[step.0], operation)?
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

    /// The graph, with what the steps do now.
    pub(super) fn twin(&self, plan: &Plan) -> Result<Graph> {
        Ok(build(plan, &self.work)?.0)
    }
}
