//! Brings an executable to what its program's nodes do now, by the cheapest way that works.
//!
//! The nodes' work is the truth. The executable may be behind it after a failed rollback or a
//! [resume](Due), and is then brought up before the next launch. The graph is there for its node
//! handles and for whole updates, and is brought up only for those.

use std::{mem, sync::Arc};

use cuda_handles::{Error, ErrorKind, HostEffects, OwnerId, Reach, Result, Span, recoverably};
use scopeguard::{ScopeGuard, guard};

use super::{
    assembly::{Assembly, Purpose},
    ring::Ring,
    superseded::Superseded,
};
use crate::{
    compile::{Block, Body, Ordered, Task, Work},
    exec::{Applied, Executable, Reason, SpanCache, SpanVec},
    flow::Description,
    op::Hold,
    probe::Probes,
    program::NodeId,
    stream::Stream,
};

pub(super) type Changes = Vec<(NodeId, Work)>;

/// When the executable gets a change that needs no new edges.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Due {
    Now,
    /// For the slots of the outputs while a variant is launched in its place. Most are replaced
    /// again before then.
    BeforeLaunch,
}

/// How many changes took each way.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    /// Of parameters that the program has set.
    pub(super) patches: u64,
    pub(super) updates: u64,
    pub(super) rebuilds: u64,
}

pub(super) struct Running {
    /// By node. It comes before the rest, so that the cleanup thread has the last reference to
    /// every owner.
    pub(super) work: Vec<Work>,
    pub(super) ordered: Ordered,
    /// By node, whether the graph differs from its work.
    is_unsaved: Vec<bool>,
    /// The nodes at which the executable differs from their work.
    behind: Vec<NodeId>,
    /// By node.
    spans: SpanCache,
    pub(super) superseded: Superseded,
    pub(super) may_rebuild: bool,
    /// Set whenever the executable releases earlier work.
    pub(super) has_let_go: bool,
    /// Whether every node could be within a conditional one. Only a new graph changes that.
    pub(super) fits_in_body: bool,
    pub(super) counts: Counts,
    pub(super) assembly: Assembly,
    pub(super) exec: Executable,
}

fn forbid(error: Error) -> Error {
    error.advising("that needs a rebuild, which `allow_rebuilds` has forbidden")
}

impl Running {
    pub(super) fn new(
        description: &Description,
        ordered: Ordered,
        work: Vec<Work>,
        rings: &[Ring],
        probes: Option<&Arc<Probes>>,
    ) -> Result<Self> {
        let assembly = Assembly::new(description, &ordered.program, &work, Purpose::First(probes))?;
        let exec = assembly.graph.instantiate_with(description.options.clone())?;
        let mut superseded = Superseded::default();
        work.iter().flat_map(Work::holds).for_each(|hold| superseded.hold(&hold.owner));
        // A slot is not superseded when its turn has passed.
        rings.iter().flat_map(|ring| &ring.slots).for_each(|slot| superseded.hold(&slot.owner));
        Ok(Self {
            ordered,
            is_unsaved: vec![false; work.len()],
            behind: Vec::new(),
            spans: SpanCache::new(work.len()),
            superseded,
            may_rebuild: true,
            has_let_go: false,
            fits_in_body: work.iter().all(Work::fits_in_body),
            counts: Counts::default(),
            work,
            assembly,
            exec,
        })
    }

    /// The executable must not be behind.
    #[inline]
    pub(super) fn launch(&self, stream: &Stream, check: Option<HostEffects>) -> Result<()> {
        let loose = &mut SpanVec::new();
        let lists = self.spans.get(loose, |node, spans| match &self.work[node].task {
            Task::Operation(operation) => {
                operation.0.uses.spans().for_each(|span| spans.push(span))
            }
            Task::None => {}
            Task::Block(block) => match &block.body {
                Body::Imported(it) => {
                    spans.extend(it.parts.iter().flat_map(Work::holds).filter_map(Hold::span))
                }
                Body::Inserted(..) => spans.push(Span::UNKNOWN),
                _ => self.exec.append_spans_within(self.assembly.node(NodeId(node)), spans),
            },
        });
        self.exec.launch_bare(stream, Reach { lists, loose }, check)
    }

    /// Gives the nodes their new work, and leaves the old in `changes`. If that fails, they have
    /// their old. `reordered` is the program, if it has been ordered again.
    #[inline]
    pub(super) fn apply(
        &mut self,
        description: &Description,
        changes: &mut Changes,
        reordered: Option<Ordered>,
        due: Due,
    ) -> Result<Applied> {
        self.exchange(changes);
        let changed =
            changes.iter().filter(|(node, old)| old.accesses != self.work[node.0].accesses);
        let revised =
            reordered.as_ref().unwrap_or(&self.ordered).revised(changed.map(|it| it.0), &self.work);
        let reordered = revised.or(reordered).filter(|new| new.program != self.ordered.program);

        if due == Due::BeforeLaunch
            && reordered.is_none()
            && !self.superseded.exceeds(description.budget)
        {
            self.put_off(changes);
            return Ok(Applied::Unchanged);
        }

        let was_behind = self.behind.clone();
        self.behind.extend(changes.iter().rev().map(|&(node, _)| node));
        let outcome = recoverably(|| {
            // A rebuild can record blocks again, so this can unwind too.
            let mut trial = guard((&mut *self, &mut *changes), |(this, changes)| {
                this.roll_back(description, changes, was_behind);
            });
            let applied = match reordered {
                None => trial.0.catch_up(description)?,
                Some(reordered) => trial.0.reorder(description, reordered)?,
            };
            ScopeGuard::into_inner(trial);
            Ok(applied)
        });
        match outcome {
            // The nodes that were behind before are no part of this change.
            Ok(Applied::Patched(_) | Applied::Unchanged) if changes.is_empty() => {
                Ok(Applied::Unchanged)
            }
            Ok(Applied::Patched(_)) => Ok(Applied::Patched(changes.len())),
            _ => {
                // The executable may have let go already.
                description.context.handle().drop_later(mem::take(changes));
                outcome
            }
        }
    }

    #[inline(never)]
    fn put_off(&mut self, changes: &Changes) {
        self.behind.extend(changes.iter().map(|&(node, _)| node));
        self.behind.sort_unstable();
        self.behind.dedup();
    }

    #[cold]
    fn roll_back(
        &mut self,
        description: &Description,
        changes: &mut Changes,
        was_behind: Vec<NodeId>,
    ) {
        self.exchange(changes);
        // The nodes that were patched are those that are no longer listed. One with several
        // instances may be in part.
        let mut unpatched = mem::replace(&mut self.behind, was_behind);
        unpatched.retain(|&node| self.assembly.nodes(node).len() == 1);
        unpatched.sort_unstable();
        for &(node, _) in changes.iter() {
            self.behind.extend(unpatched.binary_search(&node).is_err().then_some(node));
        }
        let may_rebuild = mem::replace(&mut self.may_rebuild, false);
        let _ = self.catch_up(description);
        self.may_rebuild = may_rebuild;
        // The graph may have the rejected work, from a whole update that was refused.
        changes.iter().for_each(|&(node, _)| _ = self.save(node));
    }

    /// Swaps the nodes' work with `changes`, and accounts for the owners.
    #[inline]
    fn exchange(&mut self, changes: &mut Changes) {
        for (NodeId(node), work) in changes {
            self.superseded.exchange(self.work[*node].holds(), work.holds());
            mem::swap(work, &mut self.work[*node]);
            self.is_unsaved[*node] = true;
            self.spans.touch(*node);
        }
    }

    #[inline]
    pub(super) fn is_due(&self, description: &Description) -> bool {
        !self.behind.is_empty() || self.superseded.exceeds(description.budget)
    }

    #[inline]
    pub(super) fn catch_up(&mut self, description: &Description) -> Result<Applied> {
        match self.behind.len() {
            _ if self.superseded.exceeds(description.budget) => {
                self.replace_all(description, Reason::OverBudget)
            }
            0 => Ok(Applied::Unchanged),
            count => match self.patch() {
                Ok(()) => Ok(Applied::Patched(count)),
                Err(error) => self.replace_all(description, Reason::of(error)?),
            },
        }
    }

    #[cold]
    fn reorder(&mut self, description: &Description, reordered: Ordered) -> Result<Applied> {
        if !self.may_rebuild {
            return Err(forbid(Error::new(ErrorKind::UpdateRefused, Reason::NewEdges.to_string())));
        }
        let assembly = Assembly::new(
            description,
            &reordered.program,
            &self.work,
            Purpose::Rebuild(&self.assembly),
        )?;
        self.rebuild(assembly)?;
        self.ordered = reordered;
        Ok(self.start_afresh(Applied::Rebuilt(Reason::NewEdges)))
    }

    /// Also releases all that is superseded.
    #[cold]
    pub(super) fn replace_all(
        &mut self,
        description: &Description,
        why_whole: Reason,
    ) -> Result<Applied> {
        let applied = match self.update() {
            Ok(()) => Applied::Updated(why_whole),
            Err(error) if !self.may_rebuild && error.kind() == ErrorKind::UpdateRefused => {
                return Err(forbid(error));
            }
            Err(error) => {
                let why_rebuild = Reason::of(error)?;
                self.rebuild(Assembly::new(
                    description,
                    &self.ordered.program,
                    &self.work,
                    Purpose::Rebuild(&self.assembly),
                )?)?;
                Applied::Rebuilt(why_rebuild)
            }
        };
        Ok(self.start_afresh(applied))
    }

    /// Notes that the executable has the nodes' work, and holds nothing else.
    fn start_afresh(&mut self, applied: Applied) -> Applied {
        self.behind.clear();
        self.superseded.reclaim();
        self.spans.clear();
        self.has_let_go = true;
        let is_rebuild = matches!(applied, Applied::Rebuilt(_));
        *if is_rebuild { &mut self.counts.rebuilds } else { &mut self.counts.updates } += 1;
        applied.trace();
        applied
    }

    #[inline]
    fn patch(&mut self) -> Result<()> {
        while let Some(&node) = self.behind.last() {
            match &self.work[node.0].task {
                Task::Operation(operation) => {
                    if self.may_rebuild {
                        self.assembly.emitted.expect_short(node, operation)?;
                    }
                    for (instance, target) in self.assembly.nodes(node).iter().enumerate() {
                        self.assembly.emitted.resolve(
                            (node, instance),
                            operation,
                            |new, twin| self.exec.update_node_from(target, new, twin),
                        )?;
                    }
                }
                Task::None => {}
                Task::Block(block) => self.patch_block(node, &block.clone())?,
            }
            self.behind.pop();
        }
        Ok(())
    }

    /// Unlike other patches, this lets go of the old work, as the graph does.
    #[inline(never)]
    fn patch_block(&mut self, node: NodeId, block: &Arc<Block>) -> Result<()> {
        let blame = |error: Error| error.reporting(format_args!("update {}", block.name()));
        self.has_let_go = true;
        if block.imported().is_some() {
            self.save(node)?;
            let (graph, mut nodes) =
                (&self.assembly.graph.definition, self.assembly.nodes_within(node));
            return nodes.try_for_each(|it| self.exec.update_from_graph(it, graph)).map_err(blame);
        }
        if let Some(child) = self.assembly.child_for(node, block)? {
            self.exec.update_child(self.assembly.node(node), child).map_err(blame)?;
        }
        // The next whole update retries.
        let _ = self.save(node);
        Ok(())
    }

    #[inline(never)]
    fn save(&mut self, id: NodeId) -> Result<()> {
        self.assembly.save(id, &self.work[id.0].task, self.may_rebuild)?;
        self.is_unsaved[id.0] = false;
        Ok(())
    }

    fn update(&mut self) -> Result<()> {
        for node in self.ordered.program.ids() {
            if self.is_unsaved[node.0] {
                self.save(node)?;
            }
        }
        // Only a new graph helps one that a failed change has damaged.
        let graph = &self.assembly.graph;
        graph.definition.expect_sound().map_err(|e| e.classified(ErrorKind::UpdateRefused))?;
        self.exec.update(graph)
    }

    fn rebuild(&mut self, assembly: Assembly) -> Result<()> {
        self.exec.rebuild(&assembly.graph)?;
        self.assembly = assembly;
        self.is_unsaved.fill(false);
        self.fits_in_body = self.work.iter().all(Work::fits_in_body);
        Ok(())
    }

    /// Each owner that it holds with its size, some of them several times.
    pub(super) fn sizes(&self) -> impl Iterator<Item = (OwnerId, usize)> {
        let blocks = self.work.iter().filter_map(|work| work.block()?.recording()).map(|it| &**it);
        // The graph has the blocks that were moved into it, and what it has not caught up with.
        let graphs = blocks.chain([&self.assembly.graph]);
        self.superseded.sizes().chain(graphs.flat_map(|graph| graph.definition.sizes()))
    }

    /// Of its graph.
    pub(super) fn node_count(&self) -> usize {
        self.assembly.graph.definition.topology.len()
    }

    /// About how much the driver holds for the executable.
    pub(super) fn executable_bytes(&self) -> usize {
        cuda_handles::Executable::estimate(self.node_count())
    }
}
