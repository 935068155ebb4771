//! Changes to all nodes of an executable, or of one of its child nodes, from a graph.
#![allow(unsafe_code)]

use std::{mem, sync::Arc};

use cuda_handles::{Error, Refusal, Result, recoverably};

use super::{
    Applied, Executable, Reason, callbacks::OwnCallbacks, node_update::source_of, refusal,
    teardown::Fate,
};
use crate::{
    base::{error::invalid, id::Slot},
    device::accumulator::Accumulator,
    graph::{Definition, Graph, Node, check_all_in_body, starts_early},
};

/// Our nodes, and at the same positions those of a graph that an update gives them.
#[derive(Clone, Copy)]
struct Pairs<'a> {
    ours: &'a [Slot],
    theirs: &'a [Slot],
    graph: &'a Definition,
}

impl<'a> Pairs<'a> {
    fn iter(self) -> impl Iterator<Item = (Slot, Slot)> + Clone + 'a {
        self.ours.iter().copied().zip(self.theirs.iter().copied())
    }
}

impl Executable {
    /// Makes later launches do what `graph` describes now. This can make the same changes as [node
    /// updates](Self::update_node), to all nodes at once, and overrides the earlier node updates.
    /// Disabled nodes stay disabled.
    ///
    /// `graph` is the graph that was instantiated, or a twin of it: one with the same nodes, edges
    /// and conditions, made in the same order. The executable does not keep it alive. The memory
    /// that the executable held before is released once the launches that are queued have ended.
    ///
    /// # Errors
    /// [`UpdateRefused`](crate::ErrorKind::UpdateRefused) if the graphs differ in more than an
    /// update can change. The executable is then as it was.
    pub fn update(&mut self, graph: &Graph) -> Result<()> {
        self.try_update(graph).map_err(|error| error.reporting("update an executable from a graph"))
    }

    fn try_update(&mut self, source: &Graph) -> Result<()> {
        let (topology, graph) = (self.nodes.table.topology.clone(), &source.definition);
        self.handle.context().expect_same(source.handle.context().id(), "the graph")?;
        graph.expect_sound()?;
        graph.expect_complete()?;
        if self.nodes.are_unknown() {
            return Err(refusal::refuse("it is another library's, and its nodes are unknown"));
        }
        if (self.allocates || !graph.allocations.is_empty())
            && !Arc::ptr_eq(&topology, &graph.topology)
        {
            let cause =
                "with allocations, it must be the graph that was instantiated, with the same edges";
            return Err(refusal::refuse(cause));
        }
        let pairs =
            Pairs { ours: topology.pairing_order(), theirs: graph.topology.pairing_order(), graph };
        self.check(pairs)?;
        let callbacks = OwnCallbacks::of(graph);
        let (updated, accumulator) = self.handle.edit(&source.handle, |exec| {
            callbacks.offer(exec.graph())?;
            Accumulator::lend(source.context(), exec.graph(), graph.is_bare, || exec.update())
        })?;
        updated.map_err(|refusal| self.explain(refusal, pairs))?;
        mem::replace(&mut self.accumulator, accumulator).retire(self.handle.context());
        if let Fate::Kept(_) = self.fate {
            self.fate = Fate::keeping(graph);
        }
        self.commit(pairs, callbacks);
        Ok(())
    }

    /// Where the graphs differ in their edges the pairs mean nothing, and the driver refuses.
    fn check(&self, pairs: Pairs<'_>) -> Result<()> {
        let (ours, theirs) = (pairs.ours.len(), pairs.theirs.len());
        if ours != theirs {
            let cause = format!("the executable has {ours} nodes and the graph {theirs}");
            return Err(refusal::refuse(cause));
        }
        pairs.iter().try_for_each(|(ours, theirs)| {
            let (old, new) = (self.nodes.table.at(ours).current(), pairs.graph.version(theirs));
            let mut checked = refusal::check_change(&old.action, &new.action, &self.options);
            if starts_early(&self.nodes.table.topology[ours].after) {
                checked = checked.and(new.action.expect_still_able_to_wait());
            }
            checked.map_err(|error| {
                let name = pairs.graph.name(theirs);
                error.reporting(format_args!("change {name}")).with_label(name.label.as_deref())
            })
        })
    }

    fn commit(&mut self, pairs: Pairs<'_>, callbacks: OwnCallbacks<'_>) {
        let versions = pairs.iter().map(|(ours, theirs)| (ours, pairs.graph.version(theirs)));
        if self.handle.is_lent() {
            versions.clone().for_each(|(_, version)| version.uses.lend());
        }
        self.nodes.rebase(self.handle.context(), versions);
        if let Some(holding) = &mut self.holding {
            holding.renew(self.handle.context(), pairs.graph);
        }
        callbacks.commit(&mut self.nodes, pairs.iter());
    }

    fn difference(&self, pairs: Pairs<'_>, (ours, theirs): (Slot, Slot)) -> Option<String> {
        refusal::difference(
            &self.nodes.table.at(ours).current().action,
            &pairs.graph.version(theirs).action,
        )
    }

    #[cold]
    fn explain(&self, refusal: Refusal, pairs: Pairs<'_>) -> Error {
        let (error, slot) = refusal::at_node(refusal, pairs.graph);
        let pair = pairs.iter().find(|&(_, theirs)| Some(theirs) == slot);
        refusal::of_update(error, pair.and_then(|pair| self.difference(pairs, pair)))
    }

    /// As [`update`](Self::update), for the nodes within one child node. They are paired with the
    /// nodes of `child` in the order in which they were added. Removed nodes count as part of a
    /// graph's shape here, so both must have lost the same ones.
    pub fn update_child(&mut self, node: &Node, child: &Graph) -> Result<()> {
        self.try_update_child(node, child)
            .map_err(|error| node.name.blame(error, "update", "an executable"))
    }

    fn try_update_child(&mut self, node: &Node, child: &Graph) -> Result<()> {
        let (context, graph) = (self.handle.context().clone(), &child.definition);
        Definition::expect_child(&self.nodes.state(node)?.base.action)?;
        context.expect_same(child.handle.context().id(), "the child")?;
        graph.expect_copyable()?;
        if graph.shared.id == node.graph.id {
            return Err(invalid("a graph cannot be its own child"));
        }
        let table = &self.nodes.table;
        check_all_in_body(&table.topology, Some(node.slot), graph, |slot| table.name(slot))?;
        let (ours, theirs) =
            (table.topology.descendants(Some(node.slot)), graph.topology.descendants(None));
        let pairs = Pairs { ours: &ours, theirs: &theirs, graph };
        self.check(pairs)?;
        let callbacks = OwnCallbacks::of(graph);
        let (source, raw) = source_of(&self.skeleton, node);
        let updated = context.enter(|driver| {
            context.locking_two_graphs(|| {
                self.handle.edit(source, |exec| {
                    node.expect_present()?;
                    // SAFETY: the node is one that was instantiated and is still there, all three
                    // objects are locked, and the driver swaps that node's user objects for the
                    // child's.
                    child.handle.edit(|child| unsafe {
                        callbacks.offer(child)?;
                        let (exec, child) = (exec.as_raw(), child.as_raw());
                        let set = || driver.cuGraphExecChildGraphNodeSetParams(exec, raw.0, child);
                        Ok(context.changing_lineage(set)?)
                    })
                })
            })
        });
        updated.map_err(|error| {
            let difference = pairs.iter().find_map(|pair| {
                Some(format!("at {}, {}", graph.name(pair.1), self.difference(pairs, pair)?))
            });
            let gaps = (table.topology.has_gaps || graph.topology.has_gaps).then(|| {
                "removed nodes count too, so both graphs must have lost the same ones".into()
            });
            refusal::of_node_update(error, difference.or(gaps))
        })?;
        self.commit(pairs, callbacks);
        Ok(())
    }

    /// Makes later launches do just what `graph` describes: by a whole [`update`](Self::update) if
    /// the driver allows that, and else by instantiating it in this one's place. Either way they
    /// follow the launches that are queued.
    ///
    /// This is for a program that captures its work anew at each step. After a rebuild, the
    /// executable's nodes are those of `graph`.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if a rebuild is needed and `graph` cannot
    /// have a further executable. That is so if it has allocations or conditions and has an
    /// executable already, even if that is this one. This one is then as it was.
    pub fn update_or_rebuild(&mut self, graph: &Graph) -> Result<Applied> {
        let reason = if self.nodes.table.states().any(|(_, state)| !state.is_enabled) {
            Reason::DisabledNodes
        } else {
            let refusal = recoverably(|| self.update(graph).err().map(Reason::of).transpose());
            match refusal.map_err(|error| error.reporting("update or rebuild an executable"))? {
                None => return Ok(Applied::Updated(Reason::NewGraph)).inspect(Applied::trace),
                Some(reason) => reason,
            }
        };
        self.rebuild(graph).map(|()| Applied::Rebuilt(reason)).inspect(Applied::trace)
    }

    pub(crate) fn rebuild(&mut self, graph: &Graph) -> Result<()> {
        let blame = |error: Error| error.reporting("rebuild an executable");
        self.handle
            .context()
            .expect_same(graph.handle.context().id(), "the graph")
            .map_err(blame)?;
        let successor = graph.instantiate_with(self.options.clone())?;
        successor.handle.succeed(&self.handle).map_err(blame)?;
        *self = successor;
        Ok(())
    }
}
