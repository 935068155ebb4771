//! Counts the owners that an executable still holds and no step uses any more.

use cuda_handles::{Owner, OwnerId};
use rustc_hash::FxHashMap;

use crate::{base::budget::Budget, op::Hold};

#[derive(Default)]
pub(super) struct Ledger {
    /// Each owner since the last reclamation, with how many uses it has and its size.
    entries: FxHashMap<OwnerId, (usize, usize)>,
    /// Of the entries that have no use. Sizes are the program's word, so their sum needs the room.
    superseded: (usize, u128),
}

impl Ledger {
    pub(super) fn hold(&mut self, owner: &Owner) {
        self.hold_times(owner, 1);
    }

    /// Takes back one [`hold`](Self::hold).
    pub(super) fn supersede(&mut self, owner: &Owner) {
        self.supersede_times(owner, 1);
    }

    /// Notes that a step has gone from the owners in `old` to those in `new`.
    #[inline(never)]
    pub(super) fn exchange(&mut self, old: &[Hold], new: &[Hold]) {
        new.iter().for_each(|hold| self.hold(&hold.owner));
        old.iter().for_each(|hold| self.supersede(&hold.owner));
    }

    /// Notes that `count` uses have moved from one owner to another.
    #[inline(always)]
    pub(super) fn transfer(&mut self, old: &Owner, new: &Owner, count: usize) {
        self.hold_times(new, count);
        self.supersede_times(old, count);
    }

    #[inline(always)]
    fn hold_times(&mut self, owner: &Owner, count: usize) {
        let Some((uses, bytes)) = self.entries.get_mut(&owner.id()) else {
            return self.enter(owner, count);
        };
        if *uses == 0 {
            self.superseded = (self.superseded.0 - 1, self.superseded.1 - *bytes as u128);
        }
        (*uses, *bytes) = (*uses + count, owner.bytes());
    }

    #[inline(never)]
    fn enter(&mut self, owner: &Owner, count: usize) {
        self.entries.insert(owner.id(), (count, owner.bytes()));
    }

    #[inline(always)]
    fn supersede_times(&mut self, owner: &Owner, count: usize) {
        if let Some((uses, bytes)) = self.entries.get_mut(&owner.id()) {
            *uses -= count;
            if *uses == 0 {
                self.superseded = (self.superseded.0 + 1, self.superseded.1 + *bytes as u128);
            }
        }
    }

    /// For an executable that holds only what is in use.
    pub(super) fn reclaim(&mut self) {
        self.entries.retain(|_, (uses, _)| *uses > 0);
        self.superseded = (0, 0);
    }

    pub(super) fn superseded(&self) -> Budget {
        Budget {
            owners: self.superseded.0,
            bytes: self.superseded.1.try_into().unwrap_or(usize::MAX),
        }
    }

    pub(super) fn sizes(&self) -> impl Iterator<Item = (OwnerId, usize)> {
        self.entries.iter().map(|(&id, &(_, bytes))| (id, bytes))
    }

    #[inline]
    pub(super) fn exceeds(&self, budget: Budget) -> bool {
        let Budget { owners, bytes } = self.superseded();
        (owners > budget.owners) | (bytes > budget.bytes)
    }
}
