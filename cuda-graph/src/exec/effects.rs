//! The host effects of an executable's nodes as they are now.

use cuda_handles::HostEffects;
use rustc_hash::FxHashMap;

use crate::base::id::Slot;

/// Only nodes that have effects are listed, so a launch of a graph with none does nothing here.
#[derive(Default)]
pub(super) struct NodeEffects {
    /// Parallel to `effects`.
    nodes: Vec<Slot>,
    effects: Vec<HostEffects>,
    positions: FxHashMap<Slot, usize>,
}

impl NodeEffects {
    /// When a node leaves the list, the last takes its place.
    #[inline]
    pub(super) fn set(&mut self, node: Slot, effects: Option<HostEffects>) {
        if effects.is_some() || !self.nodes.is_empty() {
            self.replace(node, effects);
        }
    }

    fn replace(&mut self, node: Slot, effects: Option<HostEffects>) {
        match (self.positions.get(&node), effects) {
            (Some(&position), Some(effects)) => self.effects[position] = effects,
            (Some(&position), None) => {
                self.positions.remove(&node);
                self.effects.swap_remove(position);
                self.nodes.swap_remove(position);
                self.positions.extend(self.nodes.get(position).map(|&moved| (moved, position)));
            }
            (None, Some(effects)) => {
                self.positions.insert(node, self.nodes.len());
                self.nodes.push(node);
                self.effects.push(effects);
            }
            (None, None) => {}
        }
    }

    #[inline]
    pub(super) fn all(&self) -> &[HostEffects] {
        &self.effects
    }
}
