//! The one way in which work enters a stream.
#![allow(unsafe_code)]

use std::sync::{MutexGuard, Weak};

use cuda_sys::{CUstream, Driver};
use scopeguard::{ScopeGuard, guard};

use super::{
    Stream,
    failures::pass_on,
    in_flight::Open,
    room::{Load, Shortfall},
    watch::StreamWatch,
};
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        this_thread,
    },
    bytes::span::{Reach, Span},
    effects::{
        EventUse, HostEffects,
        access::{Patience, Progress, Seq},
    },
    ownership::owner::Owner,
};

/// Work gets a fence at least this often, however fast it is submitted.
const SUBMISSIONS_PER_FENCE: u64 = 256;

/// What becomes of work that is submitted to a capturing stream.
#[derive(Clone, Copy)]
pub(crate) enum InCapture {
    Record,
    /// For this reason. The capture goes on.
    Refuse(&'static str),
}

impl InCapture {
    #[inline]
    fn for_effects(effects: &[HostEffects]) -> Self {
        let unguarded =
            "launches of its graph would not guard the work's pinned memory or report its callback";
        if effects.is_empty() { Self::Record } else { Self::Refuse(unguarded) }
    }
}

/// All that a stream needs to know of some work, but its owners.
#[derive(Clone, Copy)]
pub(crate) struct Submission<'a> {
    pub(crate) capture: InCapture,
    pub(crate) load: Load,
    /// Whether to wait if the stream has no room.
    pub(crate) patience: Patience,
    pub(crate) effects: &'a [HostEffects],
    /// Beyond the spans that come with the owners.
    pub(crate) reach: Reach<'a>,
}

impl Submission<'_> {
    /// What uses no memory and takes no room.
    #[inline]
    pub(crate) fn of_nothing(capture: InCapture) -> Self {
        Self {
            capture,
            load: Load::Calls(0),
            patience: Patience::Wait,
            effects: &[],
            reach: Reach::default(),
        }
    }
}

#[cold]
fn refuse_to_capture(reason: &str) -> Error {
    Error::new(ErrorKind::Capturing, format!("the stream is being captured, and {reason}"))
}

impl Stream {
    /// Queues work through `enqueue`, and holds `owners` until it has finished. If this fails,
    /// nothing has changed. If the stream is full, this first waits for room.
    ///
    /// `enqueue` runs with the context current and the stream locked. If the stream is being
    /// captured, by anyone, the captured graph holds the owners instead, and work with `effects` is
    /// refused. Reads by the host take the work to write all memory whose address was given out.
    ///
    /// # Safety
    /// `enqueue` puts its work on the given stream, and queues nothing if it fails or panics.
    /// `owners` keep alive all that the work uses, and `effects` name all the pinned memory that it
    /// uses and each [`Callback`](crate::Callback) that it runs. Iterating over `owners` neither
    /// panics nor calls this library.
    #[inline]
    pub unsafe fn submit(
        &self,
        owners: impl IntoIterator<Item = Owner>,
        effects: &[HostEffects],
        enqueue: impl FnOnce(&Driver, CUstream) -> Result<(), cuda_sys::Error>,
    ) -> Result<()> {
        let submission = Submission {
            load: Load::Calls(1),
            effects,
            reach: Reach::UNKNOWN,
            ..Submission::of_nothing(InCapture::for_effects(effects))
        };
        let owners = owners.into_iter().map(|owner| (owner, None));
        // SAFETY: the caller's promise.
        unsafe { self.submit_as(submission, owners, |driver, raw| Ok(enqueue(driver, raw)?)) }
            .map(drop)
    }

    /// As [`submit`](Self::submit), for work whose owners each come with the bytes that it uses of
    /// them.
    ///
    /// # Safety
    /// As for that.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn submit_declared(
        &self,
        operands: impl IntoIterator<Item = (Owner, Option<Span>)>,
        effects: &[HostEffects],
        enqueue: impl FnOnce(&Driver, CUstream) -> Result<(), cuda_sys::Error>,
    ) -> Result<()> {
        let nothing = Submission::of_nothing(InCapture::for_effects(effects));
        let submission = Submission { load: Load::Calls(1), effects, ..nothing };
        // SAFETY: the caller's promise.
        unsafe { self.submit_as(submission, operands, |driver, raw| Ok(enqueue(driver, raw)?)) }
            .map(drop)
    }

    /// As [`submit`](Self::submit), with no work, and so with no need of room.
    #[doc(hidden)]
    pub fn hold(&self, owners: impl IntoIterator<Item = Owner>) -> Result<()> {
        let owners = owners.into_iter().map(|owner| (owner, None));
        // SAFETY: it queues nothing.
        unsafe { self.submit_as(Submission::of_nothing(InCapture::Record), owners, |_, _| Ok(())) }
            .map(drop)
    }

    /// Whether a launch or an operation would be queued now, without a wait for earlier work to
    /// end.
    ///
    /// The driver blocks a thread that submits to a full stream, and other threads with it. So the
    /// library keeps count, and waits for room itself, with no lock held.
    pub fn has_room(&self) -> Result<bool> {
        self.has_room_for(Load::Launch)
    }

    /// As [`has_room`](Self::has_room), for a launch behind this many more operations.
    #[doc(hidden)]
    pub fn has_room_after(&self, calls: usize) -> Result<bool> {
        Ok(self.has_room()? && (calls == 0 || self.has_room_for(Load::launch_after(calls))?))
    }

    fn has_room_for(&self, load: Load) -> Result<bool> {
        self.context().enter(|_| {
            loop {
                let mut open = self.0.lock()?;
                let shortfall = self.0.in_flight.shortfall(&mut open, load);
                if shortfall.is_none() && !self.context().streams().is_paused() {
                    return Ok(true);
                }
                if !self.make_room(open, shortfall, Patience::Poll)? {
                    return Ok(false);
                }
            }
        })
    }

    /// As [`submit`](Self::submit). Returns whether the stream had room.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    #[inline(always)]
    pub(crate) unsafe fn submit_as(
        &self,
        submission: Submission<'_>,
        operands: impl IntoIterator<Item = (Owner, Option<Span>)>,
        enqueue: impl FnOnce(&Driver, CUstream) -> Result<()>,
    ) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.submit_then(submission, operands, enqueue, |_| {}) }
    }

    /// As [`submit_as`](Self::submit_as). Unless the work is captured, `then` follows under the
    /// same lock.
    ///
    /// A launch often follows a wait, and finds none of this code in the core's cache. So all that
    /// a plain one does not need is in cold functions, however common it is in other work.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    #[inline(always)]
    pub(super) unsafe fn submit_then(
        &self,
        Submission { capture, load, patience, effects, reach }: Submission<'_>,
        operands: impl IntoIterator<Item = (Owner, Option<Span>)>,
        enqueue: impl FnOnce(&Driver, CUstream) -> Result<()>,
        then: impl FnOnce(&mut Open),
    ) -> Result<bool> {
        let (queue, in_flight) = (&self.0, &self.0.in_flight);
        queue.context.enter(
            #[inline(always)]
            move |driver| {
                let mut open = loop {
                    let mut open = queue.lock()?;
                    if queue.is_capturing(driver)? {
                        return match capture {
                            InCapture::Record => {
                                let owners = operands.into_iter().map(|(owner, _)| owner);
                                let owners = owners.inspect(Owner::lend).collect();
                                let enqueue = |driver: &Driver, raw| {
                                    this_thread::locked(|| enqueue(driver, raw))
                                };
                                queue.capture_work(driver, owners, enqueue).map(|()| true)
                            }
                            InCapture::Refuse(reason) => Err(refuse_to_capture(reason)),
                        };
                    }
                    if !open.watched {
                        StreamWatch::start(queue, &mut open);
                    }
                    let shortfall = in_flight.shortfall(&mut open, load);
                    if shortfall.is_none() && !queue.context.streams().is_paused() {
                        break open;
                    }
                    if !self.make_room(open, shortfall, patience)? {
                        return Ok(false);
                    }
                };
                let open = &mut *open;
                // Each launch that other work follows has a fence, so its end is known as exactly
                // as the driver knows it. One that is waited for needs none. Work that a launch
                // follows has one too, since a read of that must not wait for a loop that goes on
                // until the host acts.
                let due =
                    if load.is_launch() { in_flight.submitted() } else { open.room.last_launch };
                if !in_flight.is_fenced(open, due) {
                    self.offer_fence(driver, open);
                }

                let (seq, has_effects) = (in_flight.submitted().next(), !effects.is_empty());
                let claims = guard((), |()| {
                    if has_effects {
                        self.unclaim(effects, seq)
                    }
                });
                if has_effects {
                    self.claim(effects, seq)?;
                }
                this_thread::locked(
                    #[inline(always)]
                    || enqueue(driver, queue.raw.0),
                )?;
                ScopeGuard::into_inner(claims);
                if has_effects {
                    self.expect_runs(open, effects);
                }
                in_flight.commit(open, seq, operands.into_iter());
                reach.lists.iter().for_each(|list| open.spans.note(list, seq));
                reach.loose.iter().for_each(|&span| open.spans.note_one(span, seq));
                open.room.take(load, seq);
                if open.spans.needs_sweep() {
                    queue.sweep_spans(open);
                }
                if has_effects {
                    self.pass_on_failures(open, effects);
                }
                then(open);

                // With a fence of its own, a guard waits for this work and not for what follows it.
                if has_effects
                    || queue.kind.is_implicit()
                    || in_flight.unfenced(open) >= SUBMISSIONS_PER_FENCE
                {
                    self.offer_fence(driver, open);
                }
                Ok(true)
            },
        )
    }

    /// Waits, with no lock held, for the end of a shortfall or else of a pause. Returns whether it
    /// came.
    #[cold]
    fn make_room(
        &self,
        open: MutexGuard<'_, Open>,
        shortfall: Option<Shortfall>,
        patience: Patience,
    ) -> Result<bool> {
        drop(open);
        let Some(Shortfall { needed, ample }) = shortfall else {
            if patience == Patience::Wait {
                self.context().streams().await_resumption();
            }
            return Ok(patience == Patience::Wait);
        };
        Ok(self.0.reach(ample, Patience::Poll)? || self.0.reach(needed, patience)?)
    }

    /// A submission does not depend on its fences, since whoever needs one tries again.
    #[cold]
    pub(super) fn offer_fence(&self, driver: &Driver, open: &mut Open) {
        let _ = self.0.fence(driver, open);
    }

    /// Enters `effects` in their ledgers as `seq`, up to the first that is refused.
    #[cold]
    fn claim(&self, effects: &[HostEffects], seq: Seq) -> Result<()> {
        let stream: Weak<dyn Progress> = self.0.downgrade();
        effects.iter().try_for_each(|effects| effects.claim(&stream, seq))
    }

    #[cold]
    fn unclaim(&self, effects: &[HostEffects], seq: Seq) {
        let stream: Weak<dyn Progress> = self.0.downgrade();
        effects.iter().for_each(|effects| effects.unclaim(&stream, seq));
    }

    #[cold]
    fn expect_runs(&self, open: &mut Open, effects: &[HostEffects]) {
        let token = &self.context().streams().failures.token;
        open.held.expect_runs(effects, token, self.0.in_flight.id);
    }

    /// Hands failures from and to the events among the latest submission's `effects`.
    #[cold]
    fn pass_on_failures(&self, open: &mut Open, effects: &[HostEffects]) {
        if self.context().streams().failures.are_possible() {
            // A record may come after a wait, so those go first.
            let mut events = Vec::from_iter(effects.iter().filter_map(HostEffects::event));
            events.sort_by_key(|event| matches!(event, EventUse::Record(_)));
            events.into_iter().for_each(|event| pass_on(&self.0, open, event, true));
        }
    }
}
