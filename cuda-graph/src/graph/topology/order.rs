//! A list of nodes that tells at once which of two comes first, and in which a node can move
//! anywhere.
//!
//! Each node has a rank, and the ranks have gaps. Where a gap is used up, the nodes of the smallest
//! range around it that is sparse enough are spread out again. That takes amortized logarithmic
//! time.

use std::collections::BTreeMap;

use crate::base::id::Slot;

/// Ranks lie between 0 and this, without either.
const END: u64 = 1 << 63;

/// The most that a new rank lies behind the one before it.
const SPACING: u64 = 1 << 30;

#[derive(Clone, Debug, Default)]
pub(super) struct NodeOrder {
    /// By slot.
    ranks: Vec<u64>,
    slots: BTreeMap<u64, Slot>,
}

impl NodeOrder {
    pub(super) fn rank(&self, slot: Slot) -> u64 {
        self.ranks[slot.index()]
    }

    #[cold]
    pub(super) fn push(&mut self, slot: Slot) {
        self.insert(slot, self.last_below(END));
    }

    pub(super) fn remove(&mut self, slot: Slot) {
        self.slots.remove(&self.rank(slot));
    }

    pub(super) fn move_before(&mut self, slot: Slot, other: Slot) {
        self.remove(slot);
        self.insert(slot, self.last_below(self.rank(other)));
    }

    pub(super) fn move_behind(&mut self, slot: Slot, other: Slot) {
        self.remove(slot);
        self.insert(slot, self.rank(other));
    }

    fn last_below(&self, end: u64) -> u64 {
        self.slots.range(..end).next_back().map_or(0, |(&rank, _)| rank)
    }

    /// Puts `slot` right behind the rank `previous`.
    fn insert(&mut self, slot: Slot, previous: u64) {
        self.ranks.resize(self.ranks.len().max(slot.index() + 1), 0);
        let next = self.slots.range(previous + 1..).next().map_or(END, |(&rank, _)| rank);
        if next - previous > 1 {
            return self.place(slot, previous + SPACING.min((next - previous) / 2));
        }
        let around = |bits: u32| previous >> bits << bits..((previous >> bits) + 1) << bits;
        let is_sparse = |&bits: &u32| self.slots.range(around(bits)).count() + 2 <= 1 << (bits / 2);
        let range = around((1..END.ilog2()).find(is_sparse).unwrap_or(END.ilog2()));
        let mut members = Vec::from_iter(self.slots.range(range.clone()).map(|(_, &slot)| slot));
        members.iter().for_each(|&member| self.remove(member));
        members.insert(members.partition_point(|&member| self.rank(member) <= previous), slot);
        let gap = (range.end - range.start) / (members.len() as u64 + 1);
        (1..).zip(members).for_each(|(nth, member)| self.place(member, range.start + nth * gap));
    }

    fn place(&mut self, slot: Slot, rank: u64) {
        self.ranks[slot.index()] = rank;
        self.slots.insert(rank, slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_keep_their_order_however_many_move_into_one_gap() {
        let (mut order, mut list) = (NodeOrder::default(), Vec::from_iter((0..3000).map(Slot)));
        list.iter().for_each(|&slot| order.push(slot));
        for step in 0..9000 {
            let (slot, at) = (list.pop().unwrap(), [0, 7, step / 6][step % 3]);
            match step % 2 {
                0 => order.move_before(slot, list[at]),
                _ => order.move_behind(slot, list[at]),
            }
            list.insert(at + step % 2, slot);
        }
        assert!(order.slots.values().eq(&list));
        assert!(order.slots.iter().all(|(&rank, &slot)| order.rank(slot) == rank));
    }
}
