//! Keeping what is dropped within its budget, and taking it back when memory runs out.
#![allow(unsafe_code)]

use std::{
    sync::{Weak, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use cuda_sys::Driver;

use super::{Context, MemoryUse};
use crate::{
    base::{
        error::{Error, ErrorKind, Result, recoverably},
        poll::poll_until,
        sync::lock,
        this_thread,
    },
    cleanup,
    stream::Drain,
};

/// The driver lets go of a launch's owners up to 0.3 ms after a wait for it has returned.
const DESTRUCTOR_LAG: Duration = Duration::from_millis(5);

/// How long a call that has failed waits for work in flight or for cleanup, which may be waiting
/// for its thread.
const PATIENCE: Duration = Duration::from_secs(10);

/// How often it tries again meanwhile.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// An instantiation waits for cleanup from this much on: one executable that could be recycled, or
/// four others.
const EXECUTABLE_BACKLOG: usize = 1 << 20;

/// Something that holds dropped memory for speed, and lets go of it when memory runs out.
#[doc(hidden)]
pub trait Reclaim: Send + Sync {
    /// Must not wait for the device.
    fn reclaim(&self, context: &Context);
}

fn is_out_of_memory<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
}

/// Has `remedy` replace a failed `outcome`: once, and again each time that it fails with cleanup
/// too far behind and that catches up. `remedy` is given the deadline for its waits.
#[cold]
fn remedied<T>(
    mut outcome: Result<T>,
    is_failure: impl Fn(&Result<T>) -> bool,
    mut remedy: impl FnMut(Result<T>, Instant) -> Result<T>,
) -> Result<T> {
    let give_up = Instant::now() + PATIENCE;
    loop {
        let start = Instant::now();
        outcome = remedy(outcome, give_up);
        if !is_failure(&outcome) || start >= give_up || !cleanup::catches_up(start, PATIENCE) {
            return outcome;
        }
    }
}

impl Context {
    /// The memory that this library's objects hold now.
    pub fn memory_in_use(&self) -> MemoryUse {
        if this_thread::is_forked() { MemoryUse::default() } else { self.usage().read() }
    }

    /// The `device` and `pinned` memory that has been released and is kept for new allocations.
    pub fn memory_cached(&self) -> Result<MemoryUse> {
        let device = self.enter(|driver| self.pool().free_bytes(driver))?;
        Ok(MemoryUse { device, pinned: self.0.pinned.free_bytes(), ..MemoryUse::default() })
    }

    /// Sets how many bytes, on each of the host and the device, may be held for what has been
    /// dropped: 512 MiB by default.
    ///
    /// Half of it is for memory that is kept for reuse, and a quarter for
    /// [leftovers](crate::flush#leftovers). When those pass their share, new work pauses until the
    /// work in flight has ended and they have been released. A larger budget makes such pauses
    /// rarer.
    pub fn set_memory_budget(&self, bytes: usize) {
        self.usage().budget.store(bytes, Relaxed);
    }

    /// How much of that budget executables may hold for node updates that have been superseded.
    #[doc(hidden)]
    pub fn superseded_limit(&self) -> usize {
        self.usage().superseded_limit()
    }

    /// Gives back to the driver all that is unused. If that includes
    /// [leftovers](crate::flush#leftovers), it waits for the work in flight, and holds back new
    /// work while it releases them.
    pub fn trim(&self) -> Result<()> {
        let trim = || {
            self.ask_reclaimers()?;
            cleanup::flush()?;
            let mut released = Ok(());
            // Executables among the leftovers can hold modules, and the cache can leave some too.
            for _ in 0..2 {
                released = released.and(self.0.pinned.shrink(self, 0));
                released = released.and(self.release_leftovers());
                cleanup::flush()?;
            }
            released.and(self.trim_caches()).and(self.destroy_spares())
        };
        trim().map_err(|error| error.reporting("trim the context"))
    }

    fn trim_caches(&self) -> Result<()> {
        self.enter_relaxed(|driver| {
            // SAFETY: the driver leaves what running and queued graphs use.
            let trim_graphs = || Ok(unsafe { driver.cuDeviceGraphMemTrim(self.0.device) }?);
            let graph_memory = if self.pool().exists() { trim_graphs() } else { Ok(()) };
            self.0.pinned.shrink(self, 0).and(self.pool().trim(driver, 0)).and(graph_memory)
        })
    }

    /// Has `reclaimer` asked for its memory when some runs out, for as long as it exists.
    #[doc(hidden)]
    pub fn add_reclaimer(&self, reclaimer: Weak<dyn Reclaim>) {
        let all = &mut *lock(&self.0.reclaimers);
        all.retain(|reclaimer| reclaimer.strong_count() > 0);
        all.push(reclaimer);
    }

    fn ask_reclaimers(&self) -> Result<()> {
        this_thread::may_block()?;
        let all = Vec::from_iter(lock(&self.0.reclaimers).iter().filter_map(Weak::upgrade));
        all.iter().for_each(|reclaimer| reclaimer.reclaim(self));
        self.drop_later(all);
        Ok(())
    }

    /// For a thread that is about to allocate: if cleanup has fallen behind, waits for it to catch
    /// up.
    #[inline]
    pub(crate) fn keep_pace(&self) {
        let (usage, held) = (self.usage(), self.usage().buffers());
        // Finished work holds its owners until cleanup has looked at its stream, so any growth may
        // be garbage.
        let growth = held.saturating_sub(usage.low_water.fetch_min(held, Relaxed));
        if usage.backlog.load(Relaxed) > usage.backlog_limit()
            || growth > usage.backlog_limit() && !self.streams().are_idle()
        {
            if cleanup::try_flush() {
                self.keep_pace_with_owners();
            }
            usage.low_water.store(usage.buffers(), Relaxed);
        }
    }

    /// As [`keep_pace`](Self::keep_pace), for an object whose release will have to be put off.
    #[doc(hidden)]
    pub fn keep_pace_with_leftovers(&self) -> Result<()> {
        self.keep_pace();
        self.await_room_for_leftovers()
    }

    /// For a thread that is about to instantiate: lets cleanup destroy or empty the dropped
    /// executables first. The driver stalls all launches to make room for more of them than it has
    /// ever had.
    #[doc(hidden)]
    pub fn keep_pace_with_executables(&self) {
        if self.usage().executable_backlog.load(Relaxed) >= EXECUTABLE_BACKLOG {
            cleanup::try_flush();
        }
    }

    /// Waits for the drops and releases that may themselves wait for the device.
    fn await_slow_releases(&self, deadline: Instant) {
        // Each kind can hold the other, and cleanup holds an executable back while others are
        // destroyed.
        for _ in 0..2 {
            cleanup::await_slow_drops(Some(deadline));
            cleanup::try_flush();
            self.hasten_leftovers(deadline);
            cleanup::try_flush();
        }
    }

    /// Runs `attempt`. If a dropped object may be in its way, has that released and runs it again.
    #[doc(hidden)]
    pub fn after_releases<T>(
        &self,
        is_in_the_way: impl Fn(&Error) -> bool,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let is_failure = |outcome: &Result<T>| outcome.as_ref().is_err_and(&is_in_the_way);
        let outcome = attempt();
        if !is_failure(&outcome) {
            return outcome;
        }
        remedied(outcome, is_failure, |mut outcome, give_up| {
            if cleanup::try_flush() {
                outcome = attempt();
                if is_failure(&outcome) {
                    self.await_slow_releases(give_up);
                    outcome = attempt();
                }
            }
            outcome
        })
    }

    /// Runs `attempt`. While that runs out of memory, takes back more of what has been dropped and
    /// runs it again. Every wait in here has a limit, since the caller may be what it waits for.
    #[doc(hidden)]
    #[inline]
    pub fn reclaiming<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let outcome = attempt();
        if !is_out_of_memory(&outcome) {
            return outcome;
        }
        let retry = |outcome, give_up| self.retry(outcome, &mut attempt, give_up);
        remedied(outcome, is_out_of_memory, retry).map_err(|error| self.explain_shortage(error))
    }

    #[cold]
    fn retry<T>(
        &self,
        mut outcome: Result<T>,
        attempt: &mut dyn FnMut() -> Result<T>,
        give_up: Instant,
    ) -> Result<T> {
        if self.ask_reclaimers().is_err() {
            return outcome;
        }
        let deadline = Some(give_up);
        // Returns whether there is no more to try.
        let mut again = || {
            cleanup::try_flush();
            let _ = recoverably(|| self.trim_caches());
            outcome = attempt();
            !is_out_of_memory(&outcome)
        };
        // Owners are looked at before they are let go, or some could slip between the two.
        let may_release = self.streams().may_release();
        if again() {
            return outcome;
        }
        // Cleanup may have left some of them to the streams alone.
        let may_release = may_release || self.streams().may_release();
        if may_release {
            let mut drain = Drain::of(self);
            let step = || {
                poll_until(Some(Instant::now() + RETRY_INTERVAL), || drain.is_over().then_some(()));
                let is_over = drain.is_over();
                (again() || is_over).then_some(())
            };
            poll_until(deadline, step);
            if !is_out_of_memory(&outcome) {
                return outcome;
            }
        }
        thread::sleep(DESTRUCTOR_LAG);
        cleanup::try_flush();
        self.await_slow_releases(give_up);
        let _ = recoverably(|| self.trim_caches());
        attempt()
    }

    #[cold]
    fn explain_shortage(&self, error: Error) -> Error {
        let free = |driver: &Driver| {
            let (mut free, mut total) = (0, 0);
            // SAFETY: both places are valid.
            unsafe { driver.cuMemGetInfo(&mut free, &mut total) }?;
            Ok(free)
        };
        if error.kind() != ErrorKind::OutOfMemory {
            return error;
        }
        let (Ok(free), Ok(cached)) = (self.enter_relaxed(free), self.memory_cached()) else {
            return error;
        };
        let (held, mib) = (self.memory_in_use(), |bytes: usize| bytes.div_ceil(1 << 20));
        let error = error.explained(format_args!(
            "the device has {} MiB free, and the library has {} MiB held and {} MiB cached there, and \
             {} MiB held and {} MiB cached on the host",
            mib(free),
            mib(held.device + held.dropped_device),
            mib(cached.device),
            mib(held.pinned + held.dropped_host),
            mib(cached.pinned),
        ));
        let has_caught_up =
            || cleanup::try_flush() && cleanup::await_slow_drops(Some(Instant::now()));
        match this_thread::may_block().is_ok() && !has_caught_up() {
            true => error.advising(
                "cleanup is stuck in an owner's drop; release the lock or end the work that it waits for",
            ),
            false => error.advising("drop buffers, or the graphs and executables that hold them"),
        }
    }
}
