//! The graphs that resumes launch, and that of a launch which must not run if the one before it
//! yields.
//!
//! What is left of a program from a label on is a graph of its own, so the program's graph needs no
//! way to skip its start. That graph is a variant of the replay's. Its steps take the very work
//! that the replay's have, so no step's closure runs for it, and a captured block keeps its one
//! workspace. Only a block that no two graphs can share is recorded again.
//!
//! A variant catches up when it is launched, and whenever the replay releases earlier work. So it
//! keeps alive nothing but that, and what its own budget allows. It looks only at the users of what
//! has changed.
//!
//! While a replay has probes, each launch is that of a variant with them, also one from the top.

use std::{collections::BTreeMap, iter, mem, sync::Arc};

use cuda_handles::{ErrorKind, Launches, Result, recoverably};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    Replay,
    running::{Changes, Due, Running},
    superseded::Superseded,
    users::{Nodes, Users},
};
use crate::{
    compile::{Work, arrange},
    flow::{ParameterIndex, Start, Values},
    probe::Probes,
    program::{NodeId, Op},
    stream::Stream,
};

/// The variants that were used longest ago go while there are more than this, with more nodes in
/// all.
const KEPT: usize = 128;
const KEPT_NODES: usize = 64 << 10;

struct Variant {
    start: Start,
    /// The number of the last change that it has caught up with.
    seen: u64,
    /// By the replay's node, those that take its work.
    copies: FxHashMap<NodeId, SmallVec<[NodeId; 1]>>,
    /// Of the rest, which are the library's own.
    users: Users,
    running: Running,
}

impl Variant {
    fn has(&self, probes: Option<&Arc<Probes>>) -> bool {
        self.running.assembly.probes.as_ref().map(Arc::as_ptr) == probes.map(Arc::as_ptr)
    }
}

#[derive(Default)]
pub(super) struct Variants {
    /// In the order of their last use.
    #[expect(clippy::vec_box, reason = "each use moves them")]
    all: Vec<Box<Variant>>,
    /// The parameters, by the number of their last change while there were variants.
    changed: BTreeMap<u64, ParameterIndex>,
    /// The reverse.
    changed_at: FxHashMap<ParameterIndex, u64>,
    changes: u64,
    /// If the replay's own graph was not the last to be launched, the work since.
    pub(super) latest: Option<Launches>,
}

impl Variants {
    #[inline]
    pub(super) fn note(&mut self, parameters: &[ParameterIndex]) {
        if !self.all.is_empty() {
            self.log(parameters);
        }
    }

    #[inline(never)]
    fn log(&mut self, parameters: &[ParameterIndex]) {
        for &parameter in parameters {
            self.changes += 1;
            self.changed_at.insert(parameter, self.changes).and_then(|it| self.changed.remove(&it));
            self.changed.insert(self.changes, parameter);
        }
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &Running> {
        self.all.iter().map(|variant| &variant.running)
    }

    /// Also that of the replay itself.
    pub(super) fn superseded<'a>(
        &'a mut self,
        own: &'a mut Running,
    ) -> impl Iterator<Item = &'a mut Superseded> {
        iter::once(&mut own.superseded)
            .chain(self.all.iter_mut().map(|it| &mut it.running.superseded))
    }

    fn keep(&mut self, variant: Box<Variant>) {
        self.all.push(variant);
        let mut nodes: usize = self.running().map(Running::node_count).sum();
        while self.all.len() > KEPT && nodes > KEPT_NODES {
            nodes -= self.all.remove(0).running.node_count();
        }
    }
}

impl Replay {
    /// A variant has edges of its own, so it must know which scratch buffers have the same bytes.
    fn located(&self, mut work: Work) -> Work {
        if !self.scratch.sizes.is_empty() {
            work.accesses = self.scratch.placement.locate(&work.accesses);
        }
        work
    }

    pub(super) fn current_values(&self) -> Values<'_> {
        Values::new(&self.description.parameters, &self.values, self.scratch.view())
    }

    fn new_variant(&self, start: Start, probes: Option<&Arc<Probes>>) -> Result<Box<Variant>> {
        let (description, program) = (&*self.description, self.description.lower(start)?);
        let leads = self.running.ordered.program.step_nodes(description.step_count());
        let (mut work, mut own) = (vec![Work::default(); program.nodes.len()], Vec::new());
        let mut copies = FxHashMap::<_, SmallVec<_>>::default();
        for node in program.ids() {
            match if let Op::Step(step) = program[node].op { leads[step.0] } else { None } {
                Some(lead) => {
                    work[node.0] = self.located(self.running.work[lead.0].clone());
                    copies.entry(lead).or_default().push(node);
                }
                None => own.push(node),
            }
        }
        let (mut users, values) = (Users::new(self.values.len()), &mut self.current_values());
        users.describe(
            (description, &program),
            Nodes::Listed(&own),
            values,
            |_| None,
            |node, it| work[node.0] = self.located(it),
        )?;
        let (ordered, _) =
            arrange(program, |node| &work[node.0].accesses, &[], description.optimizes);
        let running = Running::new(description, ordered, work, &self.rings, probes)?;
        Ok(Box::new(Variant { start, seen: self.variants.changes, copies, users, running }))
    }

    fn bring_up(&self, variant: &mut Variant) -> Result<()> {
        let Variant { start, seen, copies, users, running } = variant;
        if *seen == self.variants.changes && !running.is_due(&self.description) {
            return Ok(());
        }
        let changed = SmallVec::<[_; 4]>::from_iter(
            self.variants.changed.range(*seen + 1..).map(|(_, &it)| it),
        );
        let mut changes = Changes::new();
        let mut take = |node: NodeId, work| {
            let work = self.located(work);
            changes.extend((!running.work[node.0].is_same(&work)).then_some((node, work)));
        };
        for lead in self.users.of_any(&changed) {
            let copies = copies.get(&lead).into_iter().flatten();
            copies.for_each(|&node| take(node, self.running.work[lead.0].clone()));
        }
        let program = (&*self.description, &running.ordered.program);
        users.describe(
            program,
            Nodes::Using(&changed),
            &mut self.current_values(),
            |_| None,
            take,
        )?;
        if let Some(probes) = &running.assembly.probes
            && !changes.iter().all(|(node, new)| probes.serve_for(&running.work[node.0], new))
        {
            return self.new_variant(*start, Some(probes)).map(|new| *variant = *new);
        }
        running
            .apply(&self.description, &mut changes, None, Due::Now)
            .map(|_| *seen = self.variants.changes)
    }

    /// Makes the variant of `start` the one that was used last.
    pub(super) fn select_variant(&mut self, start: Start) -> Result<()> {
        let probes = self.probes.as_ref();
        if let Some(index) =
            self.variants.all.iter().rposition(|it| it.start == start && it.has(probes))
        {
            self.variants.all[index..].rotate_left(1);
            return Ok(());
        }
        let variant = match recoverably(|| self.new_variant(start, probes)) {
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory && !self.variants.all.is_empty() =>
            {
                self.variants.all.clear();
                self.new_variant(start, probes)
            }
            made => made,
        };
        variant.map(|variant| self.variants.keep(variant))
    }

    /// Gives later launches these probes, and drops the variants that have those before.
    pub(super) fn set_probes(&mut self, probes: Option<Arc<Probes>>) {
        if let Some(retired) = mem::replace(&mut self.probes, probes) {
            self.variants.all.retain(|variant| !variant.has(Some(&retired)));
        }
    }

    /// Gives `launch` the replay with these probes, and waits for its launches.
    pub(super) fn with_probes<T>(
        &mut self,
        probes: Probes,
        launch: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outer = self.probes.replace(Arc::new(probes));
        let mut this = scopeguard::guard(self, |this| this.set_probes(outer));
        let (value, stream) = (launch(&mut this)?, Stream::new(this.context())?);
        this.follow_launches(&stream)?;
        stream.synchronize().map(|()| value)
    }

    /// Brings up the variant that has just been selected, or drops it.
    pub(super) fn bring_up_selected(&mut self) -> Result<()> {
        let mut variant = self.variants.all.pop().expect("the selected one is kept");
        self.bring_up(&mut variant).map(|()| self.variants.all.push(variant))
    }

    pub(super) fn selected(&self) -> &Running {
        &self.variants.all.last().expect("the selected one is kept").running
    }

    /// Has the variants release what the replay has. One that cannot is dropped.
    #[inline]
    pub(super) fn let_go(&mut self) {
        if self.running.has_let_go {
            self.running.has_let_go = false;
            self.bring_up_all();
        }
    }

    #[cold]
    fn bring_up_all(&mut self) {
        let mut all = mem::take(&mut self.variants.all);
        all.retain_mut(|variant| recoverably(|| self.bring_up(variant)).is_ok());
        self.variants.all = all;
    }
}
