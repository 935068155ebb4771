//! What an executable's nodes do now. That is its own, whatever becomes of its graph.

use std::{mem, sync::Arc};

use cuda_handles::{Context, Error, ErrorKind, HostEffects, Owner, Result, Span, Spans};
use rustc_hash::FxHashSet;

use super::{
    effects::NodeEffects,
    spans::{SpanCache, SpanVec},
};
use crate::{
    base::id::{GraphId, Slot},
    graph::{Conditions, Definition, Node, NodeName, Topology, check_in_body, starts_early},
    op::{Action, Field, OperationBox, OperationData, Version},
};

pub(super) struct State {
    /// From the instantiation, or the last whole update.
    pub(super) base: Version,
    /// From the last node update since. The accumulator has its owners.
    pub(super) patch: Option<OperationBox>,
    /// Of what it does now, whether or not it is enabled.
    pub(super) effects: Option<HostEffects>,
    pub(super) is_enabled: bool,
}

impl State {
    #[inline]
    pub(super) fn current(&self) -> &OperationData {
        self.patch.as_deref().unwrap_or(&self.base)
    }

    #[inline]
    fn live_effects(&self) -> Option<HostEffects> {
        self.effects.as_ref().filter(|_| self.is_enabled).cloned()
    }
}

#[derive(Default)]
pub(super) struct Table {
    /// That of the graph when it was instantiated.
    pub(super) topology: Arc<Topology>,
    /// Likewise.
    pub(super) conditions: Conditions,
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
    pub(super) fn at_mut(&mut self, slot: Slot) -> &mut State {
        self.states[slot.index()].as_mut().expect("the slot is taken")
    }

    pub(super) fn name(&self, slot: Slot) -> NodeName {
        NodeName { serial: self.topology[slot].serial, label: self.at(slot).base.label.clone() }
    }

    pub(super) fn states(&self) -> impl Iterator<Item = (Slot, &State)> {
        (0..).map(Slot).zip(&self.states).filter_map(|(slot, state)| Some((slot, state.as_ref()?)))
    }

    /// The modules and events that the nodes name.
    pub(super) fn named(&self) -> Vec<Owner> {
        let all =
            self.states().flat_map(|(_, state)| state.current().uses.owners_for(Field::Function));
        let mut seen = FxHashSet::default();
        all.filter(|owner| seen.insert(owner.id())).cloned().collect()
    }

    /// Adds the spans of a node, unless it is disabled or the slot is vacant.
    pub(super) fn append_spans(&self, slot: usize, spans: &mut SpanVec) {
        let state = self.states[slot].iter().filter(|state| state.is_enabled);
        spans.extend(state.flat_map(|state| state.current().uses.spans()));
    }

    /// Callbacks come first. They never leave the list, and so their failures keep their order.
    fn effects(&self) -> NodeEffects {
        let mut live = Vec::from_iter(self.states().filter(|(_, state)| state.effects.is_some()));
        live.sort_by_key(|(_, state)| !matches!(state.base.action, Action::Host(_)));
        let mut effects = NodeEffects::default();
        live.into_iter().for_each(|(slot, state)| effects.set(slot, state.live_effects()));
        effects
    }
}

#[derive(Default)]
pub(super) struct Nodes {
    /// The graph that was instantiated, unless another library did that.
    source: Option<GraphId>,
    pub(super) table: Table,
    pub(super) effects: NodeEffects,
    pub(super) spans: SpanCache,
}

impl Nodes {
    pub(super) fn of(graph: &Definition) -> Self {
        let state = |base: &Version| State {
            base: base.clone(),
            patch: None,
            effects: base.effects(&base.label),
            is_enabled: true,
        };
        let states = graph.versions().map(|version| version.map(state)).collect();
        let (topology, conditions) = (graph.topology.clone(), graph.conditions.clone());
        let table = Table { topology, conditions, states };
        let spans = SpanCache::new(table.states.len());
        Self { source: Some(graph.shared.id), effects: table.effects(), spans, table }
    }

    pub(super) fn are_unknown(&self) -> bool {
        self.source.is_none()
    }

    #[inline(always)]
    pub(super) fn spans(&self, loose: &mut SpanVec) -> &[Spans] {
        if self.are_unknown() {
            return &[Spans::One(Span::UNKNOWN)];
        }
        self.spans.get(loose, |slot, spans| self.table.append_spans(slot, spans))
    }

    /// Their one list of spans, if they are known, have no effects, and have not changed since it
    /// was made.
    #[inline(always)]
    pub(super) fn spans_if_plain(&self) -> Option<&Spans> {
        self.spans.settled().filter(|_| !self.are_unknown() && self.effects.all().is_empty())
    }

    #[inline(always)]
    pub(super) fn state(&self, node: &Node) -> Result<&State> {
        let entry = self.table.topology.get(node.slot);
        if Some(node.graph.id) == self.source
            && entry.is_some_and(|entry| entry.serial == node.name.serial)
        {
            return node.expect_present().map(|()| self.table.at(node.slot));
        }
        Err(self.why_unknown(node))
    }

    #[cold]
    fn why_unknown(&self, node: &Node) -> Error {
        if Some(node.graph.id) != self.source {
            let cause = "it is not of the graph that the executable was instantiated from";
            return Error::new(ErrorKind::WrongGraph, cause);
        }
        let cause = "it was added after the executable was instantiated";
        node.expect_present().err().unwrap_or_else(|| Error::new(ErrorKind::WrongGraph, cause))
    }

    /// Refuses what the graph would have refused in this place.
    #[inline(never)]
    pub(super) fn check_place(&self, slot: Slot, new: &OperationData) -> Result<()> {
        let Table { topology, conditions, .. } = &self.table;
        // After an update from a twin, the node has that graph's conditions.
        let had = &self.table.at(slot).current().uses;
        let mut added = new.uses.conditions().filter(|&id| had.conditions().all(|old| old != id));
        self.source
            .map_or(Ok(()), |source| added.try_for_each(|id| conditions.expect(source, id)))?;
        if starts_early(&topology[slot].after) {
            new.action.expect_still_able_to_wait()?;
        }
        check_in_body(topology, topology[slot].parent, &new.action, |slot| self.table.name(slot))
    }

    /// Notes a change that the driver has made to one node.
    #[inline(never)]
    pub(super) fn change(&mut self, slot: Slot, change: impl FnOnce(&mut State)) -> &mut State {
        self.spans.touch(slot.index());
        let state = self.table.at_mut(slot);
        change(state);
        self.effects.set(slot, state.live_effects());
        state
    }

    /// Notes that the driver has given some nodes new versions. It has let go of the old ones, so
    /// what is not shared any more goes to the cleanup thread.
    pub(super) fn rebase<'a>(
        &mut self,
        context: &Context,
        new: impl Iterator<Item = (Slot, &'a Version)>,
    ) {
        let (mut bases, mut patches, mut effects) = (Vec::new(), Vec::new(), Vec::new());
        self.spans.clear();
        for (slot, version) in new {
            let state = self.table.at_mut(slot);
            if let Some(patch) = state.patch.take() {
                patches.push(patch);
            }
            if let Some(old) = mem::replace(&mut state.effects, version.effects(&version.label)) {
                effects.push(old);
            }
            self.effects.set(slot, state.live_effects());
            if !Arc::ptr_eq(&state.base, version)
                && let Some(base) = Arc::into_inner(mem::replace(&mut state.base, version.clone()))
            {
                bases.push(base);
            }
        }
        if !(bases.is_empty() && patches.is_empty() && effects.is_empty()) {
            context.drop_later((bases, patches, effects));
        }
    }
}
