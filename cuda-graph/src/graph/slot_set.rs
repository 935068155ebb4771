//! Sets of nodes that share their memory with the sets that they were made from.

use std::{array, sync::Arc};

use crate::base::id::Slot;

const BRANCHES: usize = 4;

/// A tree of words with a bit for each slot. Adding a slot copies one path, and a union skips the
/// subtrees that both sets share.
#[derive(Clone, Default)]
pub(super) struct SlotSet(Option<Arc<Trie>>);

#[derive(Clone, Default)]
struct Trie {
    word: u64,
    branches: [SlotSet; BRANCHES],
}

/// The branches that lead to the word of `slot`, and its bit in that.
fn place_of(slot: Slot) -> (impl Iterator<Item = usize>, u64) {
    let mut word = slot.index() / 64;
    let path = std::iter::from_fn(move || {
        let rest = word.checked_sub(1)?;
        word = rest / BRANCHES;
        Some(rest % BRANCHES)
    });
    (path, 1 << (slot.index() % 64))
}

impl SlotSet {
    pub(super) fn contains(&self, slot: Slot) -> bool {
        let (mut path, bit) = place_of(slot);
        let set = path.try_fold(self, |set, branch| Some(&set.0.as_ref()?.branches[branch]));
        set.and_then(|set| set.0.as_ref()).is_some_and(|tree| tree.word & bit != 0)
    }

    pub(super) fn insert(&mut self, slot: Slot) {
        let (path, bit) = place_of(slot);
        path.fold(self.tree_mut(), |tree, branch| tree.branches[branch].tree_mut()).word |= bit;
    }

    fn tree_mut(&mut self) -> &mut Trie {
        Arc::make_mut(self.0.get_or_insert_default())
    }

    fn address(&self) -> Option<*const Trie> {
        self.0.as_ref().map(Arc::as_ptr)
    }

    pub(super) fn union(&self, other: &Self) -> Self {
        let (ours, theirs) = match (&self.0, &other.0) {
            (Some(ours), Some(theirs)) if !Arc::ptr_eq(ours, theirs) => (ours, theirs),
            (ours, theirs) => return Self(ours.as_ref().or(theirs.as_ref()).cloned()),
        };
        let word = ours.word | theirs.word;
        let branches = array::from_fn(|nth| ours.branches[nth].union(&theirs.branches[nth]));
        let addresses = |branches: &[Self; BRANCHES]| branches.each_ref().map(Self::address);
        let is_union = |tree: &&Arc<Trie>| {
            tree.word == word && addresses(&tree.branches) == addresses(&branches)
        };
        // Of two equal trees the same one always wins, so that later unions can skip it.
        let known = [ours, theirs].into_iter().filter(is_union).min_by_key(|t| Arc::as_ptr(t));
        Self(Some(known.cloned().unwrap_or_else(|| Arc::new(Trie { word, branches }))))
    }
}
