//! Finds the edges that would close a cycle, by keeping the nodes in an order that all edges
//! follow.
//!
//! An edge that follows the order closes none. For any other, only the nodes between its ends
//! matter. They are searched from both ends in turn, and the side that runs out first moves past
//! the other end.

use rustc_hash::FxHashSet;

use super::{Topology, order::NodeOrder};
use crate::base::id::Slot;

/// What must move for a new edge to follow the order.
enum Reordering {
    Nothing,
    /// Its source and what that depends on, to before its target.
    Earlier(FxHashSet<Slot>),
    /// Its target and what depends on that, to behind its source.
    Later(FxHashSet<Slot>),
}

/// A depth-first search that takes one edge at a time.
struct Search {
    /// Each node with the number of its edges that have been taken.
    path: Vec<(Slot, usize)>,
    found: FxHashSet<Slot>,
}

impl Search {
    fn new(start: Slot) -> Self {
        Self { path: vec![(start, 0)], found: FxHashSet::from_iter([start]) }
    }

    /// Returns the node that the next edge leads to, and goes on from there if it `is_between` the
    /// ends.
    fn step(
        &mut self,
        neighbour: impl Fn(Slot, usize) -> Option<Slot>,
        is_between: impl Fn(Slot) -> bool,
    ) -> Option<Slot> {
        while let Some((slot, taken)) = self.path.pop() {
            if let Some(next) = neighbour(slot, taken) {
                self.path.push((slot, taken + 1));
                if is_between(next) && self.found.insert(next) {
                    self.path.push((next, 0));
                }
                return Some(next);
            }
        }
        None
    }
}

impl Topology {
    fn rank(&self, slot: Slot) -> u64 {
        self.order.as_ref().map_or(self[slot].serial.0, |order| order.rank(slot))
    }

    /// Gives `None` if the edge closes a cycle.
    fn move_for(&self, from: Slot, to: Slot) -> Option<Reordering> {
        if self.rank(from) <= self.rank(to) {
            return (from != to).then_some(Reordering::Nothing);
        }
        let between = self.rank(to)..self.rank(from);
        let is_between = |slot| between.contains(&self.rank(slot));
        let (mut back, mut forth) = (Search::new(from), Search::new(to));
        loop {
            match back.step(|slot, nth| Some(self[slot].after.get(nth)?.from), is_between) {
                None => return Some(Reordering::Earlier(back.found)),
                Some(slot) if slot == to => return None,
                Some(_) => {}
            }
            match forth.step(|slot, nth| Some(self[slot].before.get(nth)?.to), is_between) {
                None => return Some(Reordering::Later(forth.found)),
                Some(slot) if slot == from => return None,
                Some(_) => {}
            }
        }
    }

    pub(crate) fn would_close_cycle(&self, from: Slot, to: Slot) -> bool {
        self.move_for(from, to).is_none()
    }

    /// For an edge that is about to be added. Only another library's graph can have a cycle, and
    /// the driver does not instantiate that.
    pub(super) fn order_for(&mut self, from: Slot, to: Slot) {
        let (nodes, is_earlier) = match self.move_for(from, to) {
            None | Some(Reordering::Nothing) => return,
            Some(Reordering::Earlier(nodes)) => (nodes, true),
            Some(Reordering::Later(nodes)) => (nodes, false),
        };
        let nodes = self.in_order(nodes);
        let mut order = self.order.take().unwrap_or_else(|| {
            let mut order = Box::<NodeOrder>::default();
            let all = self.in_order(self.iter().map(|(slot, _)| slot));
            all.into_iter().for_each(|slot| order.push(slot));
            order
        });
        match is_earlier {
            true => nodes.into_iter().for_each(|slot| order.move_before(slot, to)),
            false => nodes.into_iter().rev().for_each(|slot| order.move_behind(slot, from)),
        }
        self.order = Some(order);
    }

    /// Sorts nodes so that each comes behind those that it depends on.
    pub(crate) fn in_order(&self, nodes: impl IntoIterator<Item = Slot>) -> Vec<Slot> {
        let mut nodes = Vec::from_iter(nodes);
        nodes.sort_unstable_by_key(|&slot| self.rank(slot));
        nodes
    }
}
