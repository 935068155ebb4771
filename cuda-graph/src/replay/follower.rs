//! The graphs that resumes launch, and that of a launch which must not run if the one before it yields.
//!
//! What is left of a program from a label on is a graph of its own, so the program's graph needs no way
//! to skip its start. That graph is a follower of the replay. Its steps take the very work that the
//! replay's have, so no step's closure runs for it, and a captured block keeps its one workspace. Only a
//! block that allocates is recorded again.
//!
//! A follower catches up when it is launched, and whenever the replay releases earlier work. So it keeps
//! alive nothing but that, and what its own budget allows.

use std::{borrow::Cow, iter};

use cuda_handles::{Error, ErrorKind, Launches, Result, recoverably};
use rustc_hash::FxHashMap;

use super::{
    Replay,
    budget::Ledger,
    plan::{Plan, Start, StepIndex, Work},
    strategy::{Changes, Running},
};
use crate::base::budget::Budget;

/// The followers that were used longest ago go while there are more than this, with more steps in all.
const KEPT: usize = 16;
const KEPT_STEPS: usize = 16 << 10;

struct Follower {
    start: Start,
    /// The number of bindings that it has caught up with.
    bindings: u64,
    /// By step, the replay's step whose work it takes. The library's own are described anew.
    leads: Vec<Option<StepIndex>>,
    plan: Plan,
    running: Running,
}

#[derive(Default)]
pub(super) struct Followers {
    /// In the order of their last use.
    all: Vec<Follower>,
    /// How often the replay's parameters have been bound.
    pub(super) bindings: u64,
    /// If a follower was launched last, what that queued.
    pub(super) latest: Option<Launches>,
}

impl Followers {
    /// Also that of the replay itself.
    pub(super) fn ledgers<'a>(
        &'a mut self,
        leader: &'a mut Running,
    ) -> impl Iterator<Item = &'a mut Ledger> {
        let followers = self.all.iter_mut().map(|follower| &mut follower.running.ledger);
        iter::once(&mut leader.ledger).chain(followers)
    }

    pub(super) fn superseded(&self) -> impl Iterator<Item = Budget> {
        self.all.iter().map(|follower| follower.running.ledger.superseded())
    }

    /// Whether there is one for `start` that has the work of the replay's steps.
    pub(super) fn has_current(&self, start: Start) -> bool {
        self.all
            .iter()
            .any(|follower| (follower.start, follower.bindings) == (start, self.bindings))
    }

    fn keep(&mut self, follower: Follower) {
        self.all.push(follower);
        let mut steps: usize = self.all.iter().map(|follower| follower.leads.len()).sum();
        while self.all.len() > KEPT && steps > KEPT_STEPS {
            steps -= self.all.remove(0).leads.len();
        }
    }
}

impl Replay {
    fn work_for(
        &self,
        plan: &Plan,
        step: StepIndex,
        lead: Option<StepIndex>,
    ) -> Result<Cow<'_, Work>> {
        Ok(match lead {
            Some(lead) => Cow::Borrowed(self.running.work(lead)),
            None => {
                let (source, values) =
                    (&plan.wiring.steps[step.0].source, plan.values(&self.values));
                Cow::Owned(plan.describe(step, source, &values)?)
            }
        })
    }

    fn new_follower(&self, start: Start) -> Result<Follower> {
        let Plan { id, context, wiring, program, slots, budget, options, .. } = &*self.plan;
        let no_program = || Error::new(ErrorKind::NotFound, "it has no program, and so no labels");
        let plan = Plan {
            id: *id,
            context: context.clone(),
            wiring: (program.as_ref().ok_or_else(no_program)?.wire)(start)?,
            program: None,
            names: Vec::new(),
            rings: Vec::new(),
            slots: *slots,
            budget: *budget,
            options: options.clone(),
        };
        // The replay has each of the caller's steps once.
        let given = wiring.steps.iter().zip((0..).map(StepIndex)).filter(|(step, _)| step.is_given);
        let given = FxHashMap::from_iter(given.map(|(step, index)| (step.number, index)));
        let leads = plan.wiring.steps.iter().map(|step| step.is_given.then(|| given[&step.number]));
        let leads = Vec::from_iter(leads);
        let work = (0..)
            .zip(&leads)
            .map(|(step, &lead)| self.work_for(&plan, StepIndex(step), lead).map(Cow::into_owned));
        let running = Running::new(&plan, work.collect::<Result<_>>()?, &self.rings)?;
        Ok(Follower { start, bindings: self.followers.bindings, leads, plan, running })
    }

    fn bring_up(&self, follower: &mut Follower) -> Result<()> {
        let Follower { bindings, leads, plan, running, .. } = follower;
        if *bindings == self.followers.bindings && !running.is_due(plan) {
            return Ok(());
        }
        let mut changes = Changes::new();
        for (step, &lead) in (0..).map(StepIndex).zip(&*leads) {
            let work = self.work_for(plan, step, lead)?;
            if !running.has(step, &work) {
                changes.push((step, work.into_owned()));
            }
        }
        running.apply(plan, &mut changes).map(|_| *bindings = self.followers.bindings)
    }

    /// Makes the follower of `start` the one that was used last.
    pub(super) fn select_follower(&mut self, start: Start) -> Result<()> {
        let follower = match self.followers.all.iter().position(|known| known.start == start) {
            Some(index) => self.followers.all.remove(index),
            None => self.new_follower(start)?,
        };
        self.followers.keep(follower);
        Ok(())
    }

    /// Brings up the follower that has just been selected, or drops it.
    pub(super) fn selected(&mut self) -> Result<&Running> {
        let mut follower = self.followers.all.pop().expect("the selected one is kept");
        self.bring_up(&mut follower)?;
        let index = self.followers.all.len();
        self.followers.all.push(follower);
        Ok(&self.followers.all[index].running)
    }

    /// Has the followers release what the replay has. One that cannot is dropped.
    #[inline]
    pub(super) fn let_go(&mut self) {
        if self.running.has_let_go {
            self.running.has_let_go = false;
            self.bring_up_all();
        }
    }

    #[cold]
    fn bring_up_all(&mut self) {
        let mut all = std::mem::take(&mut self.followers.all);
        all.retain_mut(|follower| recoverably(|| self.bring_up(follower)).is_ok());
        self.followers.all = all;
    }
}
