//! Who is using which bytes of a pinned allocation: guards on the host, and queued work.
//!
//! Under a ledger's lock, work is entered, before the driver hears of it, only if no guard
//! conflicts. A guard is entered only if no guard conflicts, and handed out once no entered work
//! does. So a guard never overlaps conflicting work. Work is not checked against other work.

use std::{
    collections::BTreeMap,
    fmt,
    ops::Range,
    sync::{Arc, Mutex, Weak},
};

use scopeguard::{ScopeGuard, guard};

use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        sync::lock,
        this_thread,
    },
    bytes::{footprint::Footprint, footprint_set::FootprintSet, span::AccessMode},
    effects::failure::Failure,
};

/// Counts the work submitted to one stream. The default comes before all work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Seq(pub(crate) u64);

impl Seq {
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    Wait,
    Poll,
}

impl Patience {
    /// Polling is always allowed, and waiting where `may_wait` says so.
    pub(crate) fn expect_allowed(self, may_wait: fn() -> Result<()>) -> Result<()> {
        if self == Self::Wait { may_wait() } else { Ok(()) }
    }
}

/// A stream, as a ledger sees it. It outlives its work, so one that is gone has none.
pub(crate) trait Progress: Send + Sync {
    /// Whether the work is known to have finished, without asking the driver.
    fn is_done(&self, seq: Seq) -> bool;
    /// Asks the driver.
    fn reach(&self, seq: Seq, patience: Patience) -> Result<bool>;
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Region {
    bytes: Footprint,
    mode: AccessMode,
}

impl Region {
    fn conflicts_with(&self, other: &Self) -> bool {
        self.mode.max(other.mode) == AccessMode::Write && self.bytes.overlaps(&other.bytes)
    }
}

/// Regions with tags. Those that are only read are kept apart, since they conflict with few others.
#[derive(Default)]
struct Regions<T> {
    by_mode: [FootprintSet<T>; 2],
}

impl<T: Clone + PartialEq> Regions<T> {
    fn insert(&mut self, region: &Region, tag: T) {
        self.by_mode[region.mode as usize].insert(&region.bytes, tag);
    }

    fn remove(&mut self, region: &Region, tag: T) {
        self.by_mode[region.mode as usize].remove(&region.bytes, tag);
    }

    fn conflicting<'a>(&'a self, region: &'a Region) -> impl Iterator<Item = (T, Region)> {
        let modes = [AccessMode::Read, AccessMode::Write].into_iter();
        modes.filter(|&mode| mode.max(region.mode) == AccessMode::Write).flat_map(|mode| {
            let found = self.by_mode[mode as usize].overlapping(&region.bytes);
            found.map(move |(bytes, tag)| (tag.clone(), Region { bytes: bytes.clone(), mode }))
        })
    }
}

/// The latest work of one stream on one region.
#[derive(Clone)]
struct Use {
    stream: Weak<dyn Progress>,
    seq: Seq,
    /// What `seq` goes back to if that submission fails.
    before: Seq,
}

impl Use {
    fn is_done(&self) -> bool {
        self.stream.upgrade().is_none_or(|stream| stream.is_done(self.seq))
    }
}

/// A stream's address, which its `Weak` keeps from being reused, and a region.
type UseKey = (usize, Region);

#[derive(Default)]
struct Entries {
    guards: Regions<()>,
    uses: BTreeMap<UseKey, Use>,
    /// The keys of `uses`.
    used: Regions<usize>,
    /// Of callbacks that were to write these regions.
    failures: Vec<(Region, Failure)>,
    /// Finished uses are swept out when there are this many, which keeps the cost constant.
    sweep_at: usize,
    /// If so, the memory was borrowed for a scope that is ending, and nothing is entered any more.
    is_closed: bool,
}

impl Entries {
    fn forget_if_done(&mut self, key: &UseKey) {
        if self.uses.get(key).is_some_and(Use::is_done) {
            self.uses.remove(key);
            self.used.remove(&key.1, key.0);
        }
    }

    /// The unfinished work that conflicts with `region`.
    fn conflicts(&mut self, region: &Region) -> Vec<(UseKey, Use)> {
        let keys = Vec::from_iter(self.used.conflicting(region));
        keys.iter().for_each(|key| self.forget_if_done(key));
        keys.into_iter().filter_map(|key| self.uses.get(&key).cloned().map(|u| (key, u))).collect()
    }

    fn expect_unguarded(&self, region: &Region) -> Result<()> {
        if self.is_closed {
            return Err(scope_has_ended());
        }
        let Some(((), Region { bytes, mode })) = self.guards.conflicting(region).next() else {
            return Ok(());
        };
        let mode = if mode == AccessMode::Read { "read" } else { "write" };
        let cause = format!("a {mode} guard is held on {bytes} of the pinned memory; drop it");
        Err(Error::new(ErrorKind::Guarded, cause))
    }
}

fn scope_has_ended() -> Error {
    Error::new(ErrorKind::InvalidArgument, "the memory was pinned for a scope that has ended")
}

pub(crate) struct Ledger {
    entries: Mutex<Entries>,
    /// Host callbacks on different streams may name the same bytes, so they copy in turn. It has
    /// whether the memory is still there for them.
    copying: Mutex<bool>,
    /// What an access may do.
    most: AccessMode,
}

impl Ledger {
    pub(crate) fn new(most: AccessMode) -> Self {
        Self { entries: Mutex::default(), copying: Mutex::new(true), most }
    }

    /// Refuses all work and guards from here on, and waits for the work that has been entered. It
    /// takes no notice of guards, which may have been forgotten.
    pub(crate) fn close(&self) -> Result<()> {
        lock(&self.entries).is_closed = true;
        loop {
            let entries = lock(&self.entries);
            let unfinished =
                Vec::from_iter(entries.uses.values().filter(|it| !it.is_done()).cloned());
            drop(entries);
            if unfinished.is_empty() {
                return Ok(());
            }
            for Use { stream, seq, .. } in unfinished {
                stream.upgrade().map(|stream| stream.reach(seq, Patience::Wait)).transpose()?;
            }
        }
    }

    /// Waits for a callback that is copying, as one can be after a device fault, and refuses later
    /// ones.
    pub(crate) fn keep_callbacks_out(&self) {
        *lock(&self.copying) = false;
    }
}

/// A declared use of some bytes of pinned memory, from [`PinnedMemory::access`].
///
/// [`PinnedMemory::access`]: crate::PinnedMemory::access
#[derive(Clone)]
pub struct Access {
    ledger: Arc<Ledger>,
    region: Region,
}

impl Access {
    pub(crate) fn new(ledger: &Arc<Ledger>, bytes: Footprint, mode: AccessMode) -> Result<Self> {
        let access = Self { ledger: ledger.clone(), region: Region { bytes, mode } };
        access.expect_allowed().map(|()| access)
    }

    fn expect_allowed(&self) -> Result<()> {
        if self.region.mode <= self.ledger.most {
            return Ok(());
        }
        let error = Error::new(ErrorKind::InvalidArgument, "the memory was pinned read-only");
        Err(error.advising("write to another buffer, or pin it with `pin_writable`"))
    }

    /// Whether this allows all that `other` does.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let (outer, inner) = (&self.region, &other.region);
        Arc::ptr_eq(&self.ledger, &other.ledger)
            && outer.bytes.contains(&inner.bytes)
            && outer.mode >= inner.mode
    }

    /// Refuses this if a guard conflicts with it now, as submitting it would.
    #[doc(hidden)]
    pub fn expect_unguarded(&self) -> Result<()> {
        this_thread::may_call_driver()?;
        lock(&self.ledger.entries).expect_unguarded(&self.region)
    }

    /// Makes this a write.
    #[doc(hidden)]
    pub fn assume_written(&mut self) {
        self.region.mode = AccessMode::Write;
    }

    pub(crate) fn span(&self) -> Range<usize> {
        self.region.bytes.span()
    }

    pub(crate) fn mode(&self) -> AccessMode {
        self.region.mode
    }

    /// Keeps host callbacks from copying to or from this allocation, and its scope from ending, if
    /// it has one.
    #[doc(hidden)]
    pub fn lock_for_copy(&self) -> Result<impl Sized> {
        Some(lock(&self.ledger.copying)).filter(|is_there| **is_there).ok_or_else(scope_has_ended)
    }

    fn key(&self, stream: &Weak<dyn Progress>) -> UseKey {
        (stream.as_ptr().addr(), self.region.clone())
    }

    /// Enters the work that `stream` is about to submit as `seq`.
    pub(crate) fn claim(&self, stream: &Weak<dyn Progress>, seq: Seq) -> Result<()> {
        // It may have been made a write since it was declared.
        self.expect_allowed()?;
        let entries = &mut *lock(&self.ledger.entries);
        entries.expect_unguarded(&self.region)?;
        if entries.uses.len() >= entries.sweep_at {
            let keys = Vec::from_iter(entries.uses.keys().cloned());
            keys.iter().for_each(|key| entries.forget_if_done(key));
            entries.sweep_at = 2 * entries.uses.len() + 16;
        }
        let entry = entries.uses.entry(self.key(stream)).or_insert_with_key(|(address, region)| {
            entries.used.insert(region, *address);
            Use { stream: stream.clone(), seq: Seq::default(), before: Seq::default() }
        });
        if entry.seq != seq {
            (entry.before, entry.seq) = (entry.seq, seq);
        }
        Ok(())
    }

    /// Takes back a claim of `seq`, if there is one.
    pub(crate) fn unclaim(&self, stream: &Weak<dyn Progress>, seq: Seq) {
        let mut entries = lock(&self.ledger.entries);
        if let Some(entry) = entries.uses.get_mut(&self.key(stream)).filter(|e| e.seq == seq) {
            entry.seq = entry.before;
        }
    }

    /// Leaves a callback's failure for the next guard on what it was to write.
    pub(crate) fn note_failure(&self, failure: &Failure) {
        if self.region.mode == AccessMode::Write {
            // The newest is the last that a wait on the stream reports.
            let failures = &mut lock(&self.ledger.entries).failures;
            failures.retain(|(region, older)| *region != self.region && !older.is_reported());
            failures.push((self.region.clone(), failure.clone()));
        }
    }

    /// Grants a guard once no unfinished work conflicts. Returns whether it did.
    pub(crate) fn guard(&self, patience: Patience) -> Result<bool> {
        // A waiter is entered at once, or a steady flow of work would starve it. A poll is entered
        // only when it succeeds, so that it never gets a submission refused.
        let mut entered = None;
        loop {
            let mut entries = lock(&self.ledger.entries);
            let conflicts = entries.conflicts(&self.region);
            if entered.is_none() {
                entries.expect_unguarded(&self.region)?;
                if conflicts.is_empty() || patience == Patience::Wait {
                    entries.guards.insert(&self.region, ());
                    entered = Some(guard((), |()| self.unguard()));
                }
            }
            if conflicts.is_empty() {
                let failed =
                    entries.failures.extract_if(.., |(r, _)| r.conflicts_with(&self.region));
                Failure::report(failed.map(|(_, failure)| failure))?;
                return Ok(entered.map(ScopeGuard::into_inner).is_some());
            }
            drop(entries);

            for (key, Use { stream, seq, .. }) in conflicts {
                if let Some(stream) = stream.upgrade()
                    && !stream.reach(seq, patience)?
                {
                    return Ok(false);
                }
                // Another thread may have submitted more since.
                lock(&self.ledger.entries).forget_if_done(&key);
            }
        }
    }

    pub(crate) fn unguard(&self) {
        lock(&self.ledger.entries).guards.remove(&self.region, ());
    }
}

impl PartialEq for Access {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.ledger, &other.ledger) && self.region == other.region
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Region { bytes, mode } = &self.region;
        write!(f, "Access({mode:?}, {bytes})")
    }
}
