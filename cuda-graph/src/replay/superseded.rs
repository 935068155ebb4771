//! Counts the owners that an executable still holds and no step uses any more.

use cuda_handles::{Owner, OwnerId};
use rustc_hash::FxHashMap;

use crate::{base::budget::Budget, op::Hold};

#[derive(Default)]
pub(super) struct Superseded {
    /// Each owner since the last reclamation, with how many uses it has and its size.
    entries: FxHashMap<OwnerId, (usize, usize)>,
    /// Of the entries that have no use. Sizes are the program's word, so their sum needs the room.
    unused: (usize, u128),
}

impl Superseded {
    #[inline]
    pub(super) fn hold(&mut self, owner: &Owner) {
        let Some((uses, bytes)) = self.entries.get_mut(&owner.id()) else {
            return self.enter(owner);
        };
        if *uses == 0 {
            self.unused = (self.unused.0 - 1, self.unused.1 - *bytes as u128);
        }
        (*uses, *bytes) = (*uses + 1, owner.bytes());
    }

    #[inline(never)]
    fn enter(&mut self, owner: &Owner) {
        self.entries.insert(owner.id(), (1, owner.bytes()));
    }

    /// Takes back one [`hold`](Self::hold).
    #[inline]
    pub(super) fn supersede(&mut self, owner: &Owner) {
        if let Some((uses, bytes)) = self.entries.get_mut(&owner.id()) {
            *uses -= 1;
            if *uses == 0 {
                self.unused = (self.unused.0 + 1, self.unused.1 + *bytes as u128);
            }
        }
    }

    /// Notes that a node has gone from the owners in `old` to those in `new`. Most stay in their
    /// places.
    #[inline]
    pub(super) fn exchange(&mut self, old: &[Hold], new: &[Hold]) {
        for index in 0..old.len().max(new.len()) {
            let [old, new] = [old, new].map(|holds| holds.get(index).map(|hold| &hold.owner));
            if old != new {
                new.into_iter().for_each(|owner| self.hold(owner));
                old.into_iter().for_each(|owner| self.supersede(owner));
            }
        }
    }

    /// For an executable that holds only what is in use.
    pub(super) fn reclaim(&mut self) {
        self.entries.retain(|_, (uses, _)| *uses > 0);
        self.unused = (0, 0);
    }

    pub(super) fn amount(&self) -> Budget {
        Budget { owners: self.unused.0, bytes: self.unused.1.try_into().unwrap_or(usize::MAX) }
    }

    pub(super) fn sizes(&self) -> impl Iterator<Item = (OwnerId, usize)> {
        self.entries.iter().map(|(&id, &(_, bytes))| (id, bytes))
    }

    #[inline]
    pub(super) fn exceeds(&self, budget: Budget) -> bool {
        let Budget { owners, bytes } = self.amount();
        (owners > budget.owners) | (bytes > budget.bytes)
    }
}
