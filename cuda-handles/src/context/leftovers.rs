//! Dropped objects whose release makes the driver wait for all running work, and stop other
//! threads.
//!
//! They are released while nothing runs. An idle context offers that by itself. In a busy one they
//! pile up to their share of the budget, and then new work is paused until the work in flight has
//! ended. So the wait is the library's, which can give it up, and one stall serves the whole pile.

use std::{
    any::Any,
    mem,
    sync::{Condvar, Mutex, PoisonError},
    time::{Duration, Instant},
};

use super::{
    Context,
    pile::{Admission, Leftover, Pile, Release},
    usage::{Charge, Size},
};
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        poll::poll_until,
        sync::lock,
        this_thread, trace,
    },
    cleanup::{Watch, Watching},
    stream::{Drain, GLANCE},
};

/// A pause waits this long for the work in flight, and twice as long as that work took the time
/// before.
const LEAST_PATIENCE: Duration = Duration::from_millis(50);

/// Each leftover counts as at least this much, which limits how many one pause has to release.
const LEAST_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Leftovers {
    pile: Mutex<Pile>,
    shrunk: Condvar,
    /// Held for the length of each pause.
    pausing: Mutex<()>,
}

/// All the work that a release would wait for, as far as the library can see it.
fn work_in_flight(context: &Context) -> Drain {
    Drain::of(context).with_shared(context)
}

/// For a pause that follows the end of that work.
fn patience_after(drain: &Drain) -> Duration {
    2 * drain.since.elapsed() + LEAST_PATIENCE
}

#[cold]
fn overfull(bytes: usize) -> Error {
    let cause = format!(
        "{} MiB of dropped pinned memory, modules and executables are past their share of the budget, \
         and the driver releases none of them while a kernel or a loop runs",
        bytes.div_ceil(1 << 20),
    );
    Error::new(ErrorKind::OutOfMemory, cause)
        .advising("let that work end, reuse such objects, or raise `set_memory_budget`")
}

/// What a pause is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    /// It ends as soon as a stream has work.
    Idle,
    OverBudget,
    /// A call has failed, and may succeed without them.
    Wanted,
    /// On the caller's thread.
    Trim,
}

impl Occasion {
    /// For the trace, unless it holds up nobody.
    fn reason(self) -> Option<&'static str> {
        match self {
            Self::Idle => None,
            Self::OverBudget => Some("over budget"),
            Self::Wanted => Some("wanted"),
            Self::Trim => Some("trimmed"),
        }
    }
}

/// What one pause got through.
#[derive(Default)]
struct Releases {
    /// To drop once the pause is over.
    released: Vec<Leftover>,
    bytes: usize,
    /// Each with the name of its object.
    failures: Vec<(&'static str, Error)>,
}

impl Context {
    /// Leaves `object` to be released later. `estimate` is what the driver holds for it, and `held`
    /// the memory that it keeps in use.
    pub(crate) fn put_off(&self, object: impl Release, estimate: Size, held: Size) {
        // No side has more, and so the sums cannot overflow.
        let (most, size) = (1 << 40, estimate.plus(held));
        let size = Size { device: size.device.min(most), host: size.host.clamp(LEAST_BYTES, most) };
        self.pile_up(Leftover {
            object: Box::new(object),
            size,
            _charge: Charge::new(self, estimate),
        });
    }

    fn pile_up(&self, leftover: Leftover) {
        let pile = &mut *lock(&self.0.leftovers.pile);
        pile.push(leftover);
        pile.measure(self.usage().leftover_limit());
        if !mem::replace(&mut pile.is_watched, true) {
            self.0.release_thread.watch(Releaser { context: self.clone(), drain: None });
        }
    }

    /// Takes back the newest leftover of this type that `is_wanted`.
    pub(crate) fn take_leftover<T: Release>(
        &self,
        is_wanted: impl Fn(&T) -> bool,
    ) -> Option<Box<T>> {
        let leftover = lock(&self.0.leftovers.pile).take_newest(|leftover| {
            (&*leftover.object as &dyn Any).downcast_ref().is_some_and(&is_wanted)
        })?;
        (leftover.object as Box<dyn Any>).downcast().ok()
    }

    /// For a thread that is about to make what may become a leftover. One that must not block goes
    /// on.
    pub(super) fn await_room_for_leftovers(&self) -> Result<()> {
        if this_thread::may_block().is_err() {
            return Ok(());
        }
        let Leftovers { pile, shrunk, .. } = &self.0.leftovers;
        let mut pile = lock(pile);
        loop {
            pile = match pile.admission(self.usage().leftover_limit()) {
                Admission::Go => return Ok(()),
                Admission::Refuse => return Err(overfull(pile.bytes())),
                Admission::Wait(left) => {
                    shrunk.wait_timeout(pile, left).unwrap_or_else(PoisonError::into_inner).0
                }
            };
        }
    }

    /// Has the release thread release them now, and waits for that until `deadline`. The driver may
    /// wait for another library's work, and that for the caller.
    pub(super) fn hasten_leftovers(&self, deadline: Instant) {
        let Leftovers { pile, shrunk, .. } = &self.0.leftovers;
        let (mut pile, left) = (lock(pile), deadline.saturating_duration_since(Instant::now()));
        pile.is_wanted = pile.is_watched;
        let waited = shrunk.wait_timeout_while(pile, left, |pile| pile.is_wanted);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    /// Releases all leftovers, and returns the first error.
    pub(super) fn release_leftovers(&self) -> Result<()> {
        // This waits for a release that is under way.
        drop(lock(&self.0.leftovers.pausing));
        while lock(&self.0.leftovers.pile).len() > 0 {
            // Work that goes on for long must not keep the pause waiting, and others with it.
            let mut drain = work_in_flight(self);
            poll_until(None, || drain.is_over().then_some(()));
            if let Some(outcome) = self.release_paused(Occasion::Trim, patience_after(&drain)) {
                return outcome;
            }
        }
        Ok(())
    }

    /// Pauses new work, and releases the leftovers once none is in flight. Gives `None` if that
    /// takes longer than `patience`.
    fn release_paused(&self, occasion: Occasion, patience: Duration) -> Option<Result<()>> {
        let (pausing, start) = (lock(&self.0.leftovers.pausing), Instant::now());
        let pause = self.streams().pause();
        let deadline = Some(start + patience);
        lock(&self.0.leftovers.pile).pause_ends = deadline;
        let in_flight = || self.streams().have_stopped().then(|| work_in_flight(self));
        let is_quiet = poll_until(deadline, in_flight)
            .and_then(|mut drain| poll_until(deadline, || drain.is_over().then_some(())));
        let batch = is_quiet.map(move |()| self.release_pile(occasion, pause));
        lock(&self.0.leftovers.pile).pause_ends = None;
        drop(pausing);

        let Releases { released, mut failures, bytes } = batch.unwrap_or_default();
        let (objects, took) = (released.len(), start.elapsed());
        drop(released);
        if let Some(reason) = occasion.reason() {
            trace::stalled(reason, objects, bytes, took);
        }
        if occasion != Occasion::Trim {
            failures.drain(..).for_each(|(what, error)| trace::released(what, Err(error)));
        }
        is_quiet.map(|()| failures.into_iter().next().map_or(Ok(()), |(_, error)| Err(error)))
    }

    /// Releases as many leftovers as there are now, and ends the `pause`. No work is in flight.
    fn release_pile(&self, occasion: Occasion, pause: impl Drop) -> Releases {
        let (pile, mut pause, mut batch) =
            (&self.0.leftovers.pile, Some(pause), Releases::default());
        let may_go_on = || occasion != Occasion::Idle || self.streams().are_idle();
        let count = lock(pile).len();
        for _ in (0..count).take_while(|_| may_go_on()) {
            // Some tools wait for the whole context when a module is unloaded, which invalidates a
            // capture.
            let _captures_wait = match occasion {
                Occasion::Idle => match self.captures().keep_out() {
                    None => break,
                    turn => turn,
                },
                _ => None,
            };
            // Those that stall go first. In an idle context the others could wait only for another
            // library's work, which ours must not wait for too.
            let has_turn = |it: &Leftover| it.object.stalls_launches() == pause.is_some();
            let mut taken = lock(pile).take_oldest(has_turn);
            if taken.is_none() {
                pause = pause.filter(|_| occasion != Occasion::Idle);
                taken = lock(pile).take_oldest(|it| !it.object.stalls_launches());
            }
            let Some(mut leftover) = taken else { break };
            let Err(error) = leftover.object.release(self) else {
                batch.bytes += leftover.size.most();
                batch.released.push(leftover);
                continue;
            };
            // Only a caller can try again. After a fault, nothing says whether the call had its
            // effect.
            let is_kept = occasion == Occasion::Trim && error.kind() != ErrorKind::DeviceFault;
            batch.failures.push((leftover.object.name(), error));
            if is_kept { self.pile_up(leftover) } else { batch.released.push(leftover) }
        }
        if !batch.released.is_empty() {
            lock(pile).note_release();
        }
        batch
    }
}

/// The release thread's hold on a context that has leftovers.
struct Releaser {
    context: Context,
    /// The work that was in flight when a release was seen to be due.
    drain: Option<Drain>,
}

impl Watch for Releaser {
    fn poll(&mut self, _: bool) -> Watching {
        let Self { context, drain } = self;
        let Leftovers { pile, shrunk, .. } = &context.0.leftovers;
        let limit = context.usage().leftover_limit();
        let due = match &mut *lock(pile) {
            pile if pile.is_wanted => Some(Occasion::Wanted),
            pile => pile.measure(limit).then_some(Occasion::OverBudget),
        };
        let mut has_served = false;
        let is_idle = context.streams().have_rested() && !context.has_captures();
        *drain = (is_idle || due.is_some())
            .then(|| drain.take().unwrap_or_else(|| work_in_flight(context)));
        if let Some(over) = drain.take_if(Drain::is_over) {
            let release = |occasion, patience| context.release_paused(occasion, patience).is_some();
            // One in an idle context can be cut short, and so does not count as serving anyone.
            let is_released = is_idle && release(Occasion::Idle, GLANCE);
            if let Some(occasion) = due.filter(|_| !is_released) {
                has_served =
                    release(occasion, patience_after(&over)) && occasion == Occasion::Wanted;
            }
        }
        let pile = &mut *lock(pile);
        pile.is_watched = pile.len() > 0;
        pile.is_wanted &= pile.is_watched && !has_served;
        pile.measure(limit);
        shrunk.notify_all();
        if pile.is_watched { Watching::Continue } else { Watching::Done }
    }
}
