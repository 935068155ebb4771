//! Which nodes have finished when a node starts. Graphs with allocations ask that for each use and
//! free.
//!
//! A node's answer is made from those of its dependencies when it is first needed, and kept. So a
//! node has one only if all that it depends on have. No edge is ever removed from such a graph.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::{
    slot_set::SlotSet,
    topology::{EdgeKind, Link, Topology},
};
use crate::base::id::Slot;

#[derive(Default)]
pub(super) struct Ancestry(FxHashMap<Slot, SlotSet>);

impl Ancestry {
    /// The nodes that have finished when one with these edges starts.
    pub(super) fn finished(&mut self, topology: &Topology, after: &[Link]) -> SlotSet {
        let mut pending = Vec::from_iter(after.iter().map(|link| (link.from, false)));
        while let Some((slot, is_ready)) = pending.pop() {
            let after = &topology[slot].after;
            if is_ready {
                self.0.insert(slot, self.gather(after));
            } else if let Entry::Vacant(answer) = self.0.entry(slot) {
                // This ends the search in another library's graph with a cycle.
                answer.insert(SlotSet::default());
                pending.push((slot, true));
                pending.extend(after.iter().map(|link| (link.from, false)));
            }
        }
        self.gather(after)
    }

    fn gather(&self, after: &[Link]) -> SlotSet {
        let sets = after.iter().map(|link| &self.0[&link.from]);
        let mut all = sets.fold(SlotSet::default(), |all, set| all.union(set));
        let awaited = after.iter().filter(|link| link.kind() == EdgeKind::Completion);
        awaited.for_each(|link| all.insert(link.from));
        all
    }

    /// Forgets the answers that a new edge outdates.
    pub(super) fn note_edge(&mut self, topology: &Topology, from: Slot, to: Slot) {
        if self.0.get(&to).is_none_or(|finished| finished.contains(from)) {
            return;
        }
        let mut pending = vec![to];
        while let Some(slot) = pending.pop() {
            if self.0.remove(&slot).is_some() {
                pending.extend(topology[slot].before.iter().map(|dependent| dependent.to));
            }
        }
    }
}
