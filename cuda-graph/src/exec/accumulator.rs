//! The owners of an executable's node updates.
//!
//! The driver cannot attach a user object to an executable, but it copies a graph's at
//! instantiation and at a whole update. So a fresh list is lent to the source graph for the length
//! of that one call, and comes out as the executable's alone. The user object owns the list, and
//! launches retain the user object, so whatever is appended outlives every launch before and after.
//!
//! An entry that no node uses any more can leave the list. The stream of the latest launch then holds it,
//! since no earlier launch ends after that one. This needs every launch to be known, so the list of an
//! executable that has been lent goes only as a whole.
#![allow(unsafe_code)]

use std::{
    collections::hash_map::Entry,
    sync::{Arc, Mutex, OnceLock},
};

use cuda_handles::{
    self as handles, Context, GraphEditor, LaunchLog, Owner, OwnerId, Reclaim, Result,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{replay::Budget, sync::lock};

#[derive(Default)]
struct List {
    owners: FxHashMap<OwnerId, Owner>,
    /// Sizes are the program's word, so their sum needs the room.
    bytes: u128,
}

#[derive(Default)]
struct Shared {
    list: Mutex<List>,
    /// From the first entry on.
    launches: OnceLock<LaunchLog>,
}

impl Shared {
    /// No lock may be held.
    fn release(&self, context: &Context, is_unused: impl Fn(&Owner) -> bool) {
        let Some(launches) = self.launches.get().filter(|log| log.is_complete()) else { return };
        let mut list = lock(&self.list);
        let unused = list.owners.extract_if(|_, owner| is_unused(owner));
        let unused = Vec::from_iter(unused.map(|(_, owner)| owner));
        list.bytes -= unused.iter().map(|owner| owner.bytes() as u128).sum::<u128>();
        drop(list);
        if !unused.is_empty() {
            launches.release_after(context, unused);
        }
    }
}

impl Reclaim for Shared {
    fn reclaim(&self, context: &Context) {
        // What a node uses is also held by its operation.
        self.release(context, |owner| owner.references() == 1);
    }
}

#[derive(Default)]
pub(super) struct Accumulator {
    shared: Arc<Shared>,
    /// How many entries and bytes were left the last time that it was [pruned](Self::prune).
    kept: (usize, u128),
    /// Whether it has grown by more than the budget since.
    pub(super) is_due: bool,
}

impl Accumulator {
    /// Runs `call`, which instantiates `graph` or updates from it, with a new accumulator lent.
    pub(super) fn lend<T>(graph: &GraphEditor<'_>, call: impl FnOnce() -> T) -> Result<(T, Self)> {
        let accumulator = Self::default();
        let loan = graph.attach(Owner::new(accumulator.shared.clone()))?;
        let outcome = call();
        // SAFETY: it was attached above, and no node of the graph uses it.
        let _ = unsafe { graph.detach(loan) };
        Ok((outcome, accumulator))
    }

    /// Appends those of `owners` that are not held yet, and returns them for [`undo`](Self::undo).
    #[inline(always)]
    pub(super) fn hold<'a>(
        &mut self,
        exec: &handles::Executable,
        owners: impl Iterator<Item = &'a Owner> + Clone,
    ) -> Vec<OwnerId> {
        let list = lock(&self.shared.list);
        let has_all = owners.clone().all(|owner| list.owners.contains_key(&owner.id()));
        drop(list);
        if has_all { Vec::new() } else { self.append(exec, owners) }
    }

    #[inline(never)]
    fn append<'a>(
        &mut self,
        exec: &handles::Executable,
        owners: impl Iterator<Item = &'a Owner>,
    ) -> Vec<OwnerId> {
        let launches = self.shared.launches.get_or_init(|| {
            exec.context().add_reclaimer(Arc::downgrade(&self.shared) as _);
            exec.launch_log()
        });
        let (list, mut added) = (&mut *lock(&self.shared.list), Vec::new());
        for owner in owners {
            if let Entry::Vacant(entry) = list.owners.entry(owner.id()) {
                list.bytes += entry.insert(owner.clone()).bytes() as u128;
                added.push(owner.id());
                if !launches.is_complete() {
                    owner.lend();
                }
            }
        }
        let (Budget { owners, bytes }, kept) = (Budget::default(), self.kept);
        self.is_due = launches.is_complete()
            && (list.owners.len() > 2 * kept.0 + owners || list.bytes > kept.1 + bytes as u128);
        added
    }

    /// For an update that has failed. Its caller still has the owners, so no user code runs here.
    #[cold]
    pub(super) fn undo(&mut self, added: &[OwnerId]) {
        let list = &mut *lock(&self.shared.list);
        for owner in added.iter().filter_map(|id| list.owners.remove(id)) {
            list.bytes -= owner.bytes() as u128;
        }
    }

    /// Lets go of all but the owners that nodes use now, once the launches so far have ended.
    #[cold]
    pub(super) fn prune<'a>(&mut self, context: &Context, used: impl Iterator<Item = &'a Owner>) {
        let used = FxHashSet::from_iter(used.map(Owner::id));
        self.shared.release(context, |owner| !used.contains(&owner.id()));
        let list = lock(&self.shared.list);
        (self.kept, self.is_due) = ((list.owners.len(), list.bytes), false);
    }

    /// For an executable that another library can launch from here on.
    pub(super) fn lend_owners(&self) {
        lock(&self.shared.list).owners.values().for_each(Owner::lend);
    }

    /// For one whose user object the driver may have released already.
    pub(super) fn retire(self, context: &Context) {
        if self.shared.launches.get().is_some() {
            context.drop_later(self);
        }
    }

    pub(super) fn len(&self) -> usize {
        lock(&self.shared.list).owners.len()
    }

    pub(super) fn bytes(&self) -> usize {
        lock(&self.shared.list).bytes.try_into().unwrap_or(usize::MAX)
    }
}
