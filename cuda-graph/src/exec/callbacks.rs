//! An executable's own count of the runs of each host callback.
//!
//! The driver does not tell a callback which launch runs it, so a failure finds its launch by
//! counting. That is exact only for launches that run in order, as those of one executable do.
#![allow(unsafe_code)]

use cuda_handles::{Callback, GraphEditor, HostEffects, Result};
use rustc_hash::FxHashMap;

use super::nodes::Nodes;
use crate::{
    base::id::Slot,
    graph::{Definition, calls},
    op::Action,
};

/// For one instantiation or update from a graph.
pub(super) struct OwnCallbacks<'a> {
    graph: &'a Definition,
    by_slot: FxHashMap<Slot, Callback>,
}

impl<'a> OwnCallbacks<'a> {
    pub(super) fn of(graph: &'a Definition) -> Self {
        let all = (0..).map(Slot).zip(graph.versions());
        let by_slot = all.filter_map(|(slot, version)| match &version?.action {
            Action::Host(callback) => Some((slot, callback.separate())),
            _ => None,
        });
        Self { graph, by_slot: by_slot.collect() }
    }

    /// Puts them in the driver's graph, where an executable takes them from before the lock is
    /// released. They do what the graph's own do, so they can stay there.
    pub(super) fn offer(&self, editor: &GraphEditor<'_>) -> Result<()> {
        self.by_slot.iter().try_for_each(|(&slot, callback)| {
            let (node, action) = (self.graph.topology[slot].raw, Action::Host(callback.clone()));
            // SAFETY: it is a host node of the graph, which is locked. The node holds the callback
            // that this was separated from, which keeps the parameters valid.
            unsafe { calls::set_params(editor, node, &action) }
        })
    }

    /// Notes that the executable has taken them. Each pair is a node of it, and that of the graph.
    pub(super) fn commit(self, nodes: &mut Nodes, pairs: impl Iterator<Item = (Slot, Slot)>) {
        if self.by_slot.is_empty() {
            return;
        }
        for (ours, theirs) in pairs {
            let Some(callback) = self.by_slot.get(&theirs) else { continue };
            nodes.change(ours, |state| {
                state.effects = Some(HostEffects::of_callback(callback, state.base.label.clone()));
            });
        }
    }
}
