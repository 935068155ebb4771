//! What an executable's nodes do now. That is its own, whatever becomes of its graph.

use std::{mem, sync::Arc};

use cuda_handles::{Context, Error, ErrorKind, HostEffects, Result};

use super::effects::NodeEffects;
use crate::{
    graph::{Definition, Node, Topology},
    id::{GraphId, Slot},
    op::{BoxedParts, Parts, Version},
};

pub(super) struct State {
    /// From the instantiation, or the last whole update.
    pub(super) base: Version,
    /// From the last node update since. The accumulator has its owners.
    pub(super) patch: Option<BoxedParts>,
    pub(super) is_enabled: bool,
}

impl State {
    #[inline]
    pub(super) fn current(&self) -> &Parts {
        self.patch.as_deref().unwrap_or(&self.base)
    }

    #[inline]
    fn effects(&self) -> Option<HostEffects> {
        self.current().effects(&self.base.label).filter(|_| self.is_enabled)
    }
}

#[derive(Default)]
pub(super) struct Table {
    /// That of the graph when it was instantiated.
    pub(super) topology: Arc<Topology>,
    /// By slot.
    states: Vec<Option<State>>,
}

impl Table {
    /// The slot must be taken.
    #[inline]
    pub(super) fn at(&self, slot: Slot) -> &State {
        self.states[slot.index()].as_ref().expect("the slot is taken")
    }

    #[inline]
    fn at_mut(&mut self, slot: Slot) -> &mut State {
        self.states[slot.index()].as_mut().expect("the slot is taken")
    }

    pub(super) fn states(&self) -> impl Iterator<Item = (Slot, &State)> {
        (0..).map(Slot).zip(&self.states).filter_map(|(slot, state)| Some((slot, state.as_ref()?)))
    }

    fn effects(&self) -> NodeEffects {
        NodeEffects::new(self.states().filter_map(|(slot, s)| Some((slot, s.effects()?))).collect())
    }
}

pub(super) struct Nodes {
    /// The graph that was instantiated.
    source: GraphId,
    pub(super) table: Table,
    pub(super) effects: NodeEffects,
}

impl Nodes {
    pub(super) fn of(graph: &Definition) -> Self {
        let state = |base: &Version| State { base: base.clone(), patch: None, is_enabled: true };
        let states = graph.versions().map(|version| version.map(state)).collect();
        let table = Table { topology: graph.topology.clone(), states };
        Self { source: graph.shared.id, effects: table.effects(), table }
    }

    #[inline]
    pub(super) fn state(&self, node: &Node) -> Result<&State> {
        let entry = self.table.topology.get(node.slot);
        if node.graph.id == self.source
            && entry.is_some_and(|entry| entry.serial == node.name.serial)
        {
            return node.expect_present().map(|()| self.table.at(node.slot));
        }
        Err(self.why_unknown(node))
    }

    #[cold]
    fn why_unknown(&self, node: &Node) -> Error {
        if node.graph.id != self.source {
            let cause = "it is not of the graph that the executable was instantiated from";
            return Error::new(ErrorKind::WrongGraph, cause);
        }
        let cause = "it was added after the executable was instantiated";
        node.expect_present().err().unwrap_or_else(|| Error::new(ErrorKind::WrongGraph, cause))
    }

    /// Notes a change that the driver has made to one node.
    #[inline]
    pub(super) fn change(&mut self, slot: Slot, change: impl FnOnce(&mut State)) {
        let state = self.table.at_mut(slot);
        change(state);
        self.effects.set(slot, state.effects());
    }

    /// Notes that the driver has given some nodes new versions. It has let go of the old ones, so
    /// what is not shared any more goes to the cleanup thread.
    pub(super) fn rebase<'a>(
        &mut self,
        context: &Context,
        new: impl Iterator<Item = (Slot, &'a Version)>,
    ) {
        let (mut bases, mut patches, mut has_effects) = (Vec::new(), Vec::new(), false);
        for (slot, version) in new {
            let state = self.table.at_mut(slot);
            patches.extend(state.patch.take());
            if !Arc::ptr_eq(&state.base, version) {
                bases.extend(Arc::into_inner(mem::replace(&mut state.base, version.clone())));
            }
            has_effects |= version.is_unusual();
        }
        let had_effects = !self.effects.all().is_empty();
        let effects = (has_effects || had_effects)
            .then(|| mem::replace(&mut self.effects, self.table.effects()));
        if had_effects || !bases.is_empty() || !patches.is_empty() {
            context.drop_later((bases, patches, effects));
        }
    }
}
