//! The owners of an executable's node updates.
//!
//! The driver cannot attach a user object to an executable, but it copies a graph's at
//! instantiation and at a whole update. So a fresh list is lent to the source graph for the length
//! of that one call, and comes out as the executable's alone. The user object owns the list, and
//! launches retain the user object, so whatever is appended outlives every launch before and after.
//!
//! An entry that no node uses any more can leave the list. The stream of the latest launch then
//! holds it, since no earlier launch ends after that one. This needs every launch to be known, so
//! the list of an executable that has been lent goes only as a whole.
#![allow(unsafe_code)]

use std::{
    collections::hash_map::Entry,
    mem,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cuda_handles::{
    self as handles, Context, Error, ErrorKind, GraphEditor, LaunchLog, Owner, OwnerId, Reclaim,
    Result,
};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::base::{budget::Budget, sync::lock};

const RECENT: usize = 16;

/// What an owner of unknown size counts as, in the list of an executable that has been lent.
const LEAST_BYTES: usize = 1 << 10;

#[derive(Default)]
struct List {
    owners: FxHashMap<OwnerId, Owner>,
    /// Sizes are the program's word, so their sum needs the room.
    bytes: u128,
}

#[derive(Default)]
struct SharedList {
    list: Mutex<List>,
    /// Whether a sweep has taken entries out. It is set before they are dropped, and so before any
    /// owner can have the id of one.
    was_swept: AtomicBool,
    /// From the first entry on.
    launches: OnceLock<LaunchLog>,
}

impl List {
    fn count_into(&self, counts: &mut FxHashMap<OwnerId, usize>) {
        self.owners.keys().for_each(|&id| *counts.entry(id).or_default() += 1);
    }

    fn extract(&mut self, is_unused: impl Fn(&Owner) -> bool) -> Vec<Owner> {
        let unused = self.owners.extract_if(|_, owner| is_unused(owner));
        let unused = Vec::from_iter(unused.map(|(_, owner)| owner));
        self.bytes -= unused.iter().map(|owner| owner.bytes() as u128).sum::<u128>();
        unused
    }
}

impl SharedList {
    fn known_launches(&self) -> Option<&LaunchLog> {
        self.launches.get().filter(|log| log.is_complete())
    }
}

#[derive(Default)]
struct Members {
    all: Vec<Weak<SharedList>>,
    /// How many entries and bytes have been appended since the last sweep.
    growth: (usize, usize),
    /// How many entries that left.
    kept: usize,
}

/// The accumulators of a context that have entries. What nothing but they hold is garbage.
#[derive(Default)]
pub(crate) struct Accumulators(Mutex<Members>);

impl Accumulators {
    fn admit(&self, member: &Arc<SharedList>) {
        let all = &mut lock(&self.0).all;
        if all.len() == all.capacity() {
            all.retain(|member| member.strong_count() > 0);
            all.reserve(all.len());
        }
        all.push(Arc::downgrade(member));
    }

    /// No lock may be held.
    fn note_growth(&self, context: &Context, entries: usize, bytes: usize) {
        let mut members = lock(&self.0);
        members.growth = (members.growth.0 + entries, members.growth.1.saturating_add(bytes));
        // A sweep looks at every entry, so very many of those are not swept for each new one.
        if members.growth.1 > context.superseded_limit() && members.growth.0 > members.kept / 256 {
            drop(members);
            self.reclaim(context);
        }
    }
}

impl Reclaim for Accumulators {
    fn reclaim(&self, context: &Context) {
        let mut members = lock(&self.0);
        let all = Vec::from_iter(members.all.iter().filter_map(Weak::upgrade));
        let known = Vec::from_iter(all.iter().filter_map(|it| Some((it, it.known_launches()?))));
        // With all of them locked, none gains or loses a reference. Whatever a node uses has one
        // more, in its operation.
        let mut lists = Vec::from_iter(known.iter().map(|(shared, _)| lock(&shared.list)));
        let mut counts = FxHashMap::<OwnerId, usize>::default();
        lists.iter().for_each(|list| list.count_into(&mut counts));
        let is_garbage = |owner: &Owner| owner.references() == counts[&owner.id()];
        let garbage = Vec::from_iter(lists.iter_mut().map(|list| list.extract(is_garbage)));
        for ((shared, _), owners) in known.iter().zip(&garbage) {
            shared.was_swept.fetch_or(!owners.is_empty(), Relaxed);
        }
        (members.growth, members.kept) = ((0, 0), lists.iter().map(|it| it.owners.len()).sum());
        drop((lists, members));
        for ((_, launches), owners) in known.into_iter().zip(garbage) {
            launches.release_after(context, owners);
        }
        context.drop_later(all);
    }
}

pub(crate) struct Accumulator {
    shared: Arc<SharedList>,
    peers: Arc<Accumulators>,
    /// A few entries that were asked for lately, which it takes no lock to find.
    recent: SmallVec<[OwnerId; RECENT]>,
    /// How many entries and bytes were left the last time that it was [pruned](Self::prune).
    kept: (usize, u128),
    /// Whether it has grown by more than the budget since.
    pub(crate) is_due: bool,
}

impl Accumulator {
    pub(crate) fn new(context: &super::context::Context) -> Self {
        let (shared, recent, kept, is_due) = Default::default();
        Self { shared, peers: context.accumulators().clone(), recent, kept, is_due }
    }

    /// Runs `call`, which instantiates `graph` or updates from it, with a new accumulator lent. A
    /// graph that `is_bare` gets none, and each launch must hold the [`owner`](Self::owner).
    pub(crate) fn lend<T>(
        context: &super::context::Context,
        graph: &GraphEditor<'_>,
        is_bare: bool,
        call: impl FnOnce() -> T,
    ) -> Result<(T, Self)> {
        let accumulator = Self::new(context);
        let loan = (!is_bare).then(|| graph.attach(accumulator.owner())).transpose()?;
        let outcome = call();
        // SAFETY: it was attached above, and no node of the graph uses it.
        let _ = loan.map(|loan| unsafe { graph.detach(loan) });
        Ok((outcome, accumulator))
    }

    /// Holds the list, with all that is ever appended.
    pub(crate) fn owner(&self) -> Owner {
        Owner::new(self.shared.clone())
    }

    /// As [`owner`](Self::owner), and leaves this with an empty list.
    pub(crate) fn take_owner(&mut self) -> Owner {
        Owner::new(mem::take(&mut self.shared))
    }

    /// Appends those of `owners` that are not held yet, and returns them for [`undo`](Self::undo).
    #[inline(always)]
    pub(crate) fn hold<'a>(
        &mut self,
        exec: &handles::Executable,
        owners: impl Iterator<Item = &'a Owner> + Clone,
    ) -> Vec<OwnerId> {
        let has_all = !self.shared.was_swept.load(Relaxed)
            && owners.clone().all(|owner| self.recent.contains(&owner.id()));
        if has_all { Vec::new() } else { self.append(exec, owners) }
    }

    #[inline(never)]
    fn append<'a>(
        &mut self,
        exec: &handles::Executable,
        owners: impl Iterator<Item = &'a Owner>,
    ) -> Vec<OwnerId> {
        let launches = self.shared.launches.get_or_init(|| {
            self.peers.admit(&self.shared);
            exec.launch_log()
        });
        let (mut guard, mut added) = (lock(&self.shared.list), Vec::new());
        let (before, list) = (guard.bytes, &mut *guard);
        if self.shared.was_swept.load(Relaxed) || self.recent.len() > RECENT / 2 {
            self.shared.was_swept.store(false, Relaxed);
            self.recent.clear();
        }
        for owner in owners {
            if self.recent.len() < RECENT && !self.recent.contains(&owner.id()) {
                self.recent.push(owner.id());
            }
            if let Entry::Vacant(entry) = list.owners.entry(owner.id()) {
                list.bytes += entry.insert(owner.clone()).bytes() as u128;
                added.push(owner.id());
                if !launches.is_complete() {
                    owner.lend();
                }
            }
        }
        let (Budget { owners, bytes }, kept) = (Budget::default(), self.kept);
        self.is_due =
            list.owners.len() > 2 * kept.0 + owners || list.bytes > kept.1 + bytes as u128;
        let growth = (list.bytes - before).try_into().unwrap_or(usize::MAX);
        drop(guard);
        if !added.is_empty() {
            self.peers.note_growth(exec.context(), added.len(), growth);
        }
        added
    }

    /// For an update that has failed. Its caller still has the owners, so no user code runs here.
    #[cold]
    pub(crate) fn undo(&mut self, added: &[OwnerId]) {
        self.recent.clear();
        let list = &mut *lock(&self.shared.list);
        for owner in added.iter().filter_map(|id| list.owners.remove(id)) {
            list.bytes -= owner.bytes() as u128;
        }
    }

    /// Lets go of all but the owners that nodes use now, once the launches so far have ended.
    #[cold]
    pub(crate) fn prune<'a>(&mut self, context: &Context, used: impl Iterator<Item = &'a Owner>) {
        self.recent.clear();
        let used = FxHashSet::from_iter(used.map(Owner::id));
        if let Some(launches) = self.shared.known_launches() {
            let unused = lock(&self.shared.list).extract(|owner| !used.contains(&owner.id()));
            launches.release_after(context, unused);
        } else if self.expect_room(context).is_err() {
            // It stays due, so the next update asks too.
            return;
        }
        let list = lock(&self.shared.list);
        (self.kept, self.is_due) = ((list.owners.len(), list.bytes), false);
    }

    /// Refuses to go on with a list that only a whole update can release, and that has its share of
    /// garbage.
    #[cold]
    pub(crate) fn expect_room(&self, context: &Context) -> Result<()> {
        if self.shared.known_launches().is_some() {
            return Ok(());
        }
        let all = Vec::from_iter(lock(&self.peers.0).all.iter().filter_map(Weak::upgrade));
        let mut counts = FxHashMap::<OwnerId, usize>::default();
        all.iter().for_each(|shared| lock(&shared.list).count_into(&mut counts));
        context.drop_later(all);
        let list = lock(&self.shared.list);
        let garbage =
            list.owners.values().filter(|it| Some(&it.references()) == counts.get(&it.id()));
        let bytes = garbage.fold(0usize, |sum, it| sum.saturating_add(it.bytes().max(LEAST_BYTES)));
        if bytes <= context.superseded_limit() {
            return Ok(());
        }
        let cause = format!(
            "it holds {} MiB that the program has dropped, which launches through `as_raw` may still use",
            bytes >> 20
        );
        Err(Error::new(ErrorKind::OutOfMemory, cause)
            .advising("release that with a whole `update`, or raise `set_memory_budget`"))
    }

    /// For an executable that another library can launch from here on.
    pub(crate) fn lend_owners(&self) {
        lock(&self.shared.list).owners.values().for_each(Owner::lend);
    }

    /// For one whose user object the driver may have released already.
    pub(crate) fn retire(self, context: &Context) {
        if self.shared.launches.get().is_some() {
            context.drop_later(self);
        }
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.shared.list).owners.len()
    }

    pub(crate) fn bytes(&self) -> usize {
        lock(&self.shared.list).bytes.try_into().unwrap_or(usize::MAX)
    }
}
