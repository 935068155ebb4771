//! A driver stream together with its in-flight list: fencing and waiting.
#![allow(unsafe_code)]

use std::sync::{
    Arc, MutexGuard, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use cuda_sys::{CUstream_st, Driver};

use super::{
    in_flight::{Fence, InFlight, Open},
    kind::Kind,
    relay::Relay,
    wakers::Wakers,
};
use crate::{
    base::{
        error::Result,
        sync::{lock, try_lock},
        this_thread,
    },
    context::{Context, ownership::Ownership},
    effects::access::{Patience, Progress, Seq},
    ownership::handle::{Boxed, Raw, Resource},
};

pub(super) struct Queue {
    pub(super) raw: Raw<CUstream_st>,
    pub(super) in_flight: InFlight,
    /// Whether another library may be using it: it came from one, its raw handle was given out, or
    /// it has joined a capture through an event.
    pub(super) is_lent: AtomicBool,
    pub(super) kind: Kind,
    /// In the driver's terms, which count downwards from 0.
    pub(super) priority: i32,
    pub(super) relay: OnceLock<Arc<Relay>>,
    pub(super) wakers: Wakers,
    pub(super) ownership: Ownership,
    pub(super) context: Context,
}

impl Resource for Queue {
    const NAME: &'static str = "stream";

    fn destroy(self) -> Result<()> {
        if self.is_lent.into_inner() {
            self.context.streams().shared.forget_dropped();
        }
        // SAFETY: this is the stream's last owner.
        self.ownership.end(&self.context, |driver| unsafe { driver.cuStreamDestroy(self.raw.0) })
    }
}

impl Queue {
    /// The closures that run under a lock must not use a stream, which could be to wait for
    /// themselves.
    #[inline(always)]
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, Open>> {
        this_thread::expect_unlocked().map(|()| lock(&self.in_flight.open))
    }

    /// Takes finished work out of the log. What it wrote behind an unreported failure is
    /// remembered.
    #[cold]
    pub(super) fn sweep_spans(&self, open: &mut Open) {
        // Failures are collected before the work counts as done.
        let (done, has_failed) = (self.in_flight.done(), self.in_flight.has_failure());
        open.spans.sweep(done, |spans, seq| {
            let failures = if has_failed { self.in_flight.failures(seq) } else { Vec::new() };
            for failure in failures {
                self.context.streams().failures.spoil(spans.clone(), failure);
            }
        });
    }

    /// Asking the driver would take a hundredth of a launch's time.
    #[inline]
    pub(super) fn may_be_capturing(&self) -> bool {
        self.is_lent.load(Ordering::Relaxed) || self.context.captures().any()
    }

    /// An event behind all that is on the stream. The context must be current.
    pub(super) fn record(&self, driver: &Driver) -> Result<Arc<Fence>> {
        let record = || {
            self.expect_not_capturing(driver)?;
            // SAFETY: the stream lives as long as `self`.
            let fence = unsafe { Fence::record(driver, &self.context, self.raw.0) }?;
            // Another library begins a capture without our lock. To ask about an event that it
            // captured would invalidate that capture.
            self.expect_not_capturing(driver).map(|()| fence)
        };
        record().inspect_err(|error| self.context.note_fault(error))
    }

    /// Puts a fence behind all that was submitted, unless it has one or has finished. The context
    /// must be current.
    pub(super) fn fence(&self, driver: &Driver, open: &mut Open) -> Result<()> {
        if self.in_flight.unfenced(open) > 0 {
            let fence = self.record(driver)?;
            self.in_flight.seal(open, Some(fence));
        }
        Ok(())
    }

    /// Fences all that was submitted. A submission holds the lock across a driver call, so a
    /// poll gives up where it would wait for that, and returns false.
    pub(super) fn fence_now(&self, patience: Patience) -> Result<bool> {
        self.context.enter(|driver| {
            let open = match patience {
                Patience::Wait => Some(self.lock()?),
                Patience::Poll => try_lock(&self.in_flight.open),
            };
            open.map_or(Ok(false), |mut open| self.fence(driver, &mut open).map(|()| true))
        })
    }

    /// Returns whether the work up to `seq` has finished. A `seq` that is only claimed so far
    /// stands for all the work before it.
    pub(super) fn reach(&self, seq: Seq, patience: Patience) -> Result<bool> {
        this_thread::may_call_driver()?;
        if self.in_flight.done() < seq {
            let fence = match self.in_flight.fence_from(seq) {
                None if self.in_flight.done() < seq => {
                    if patience == Patience::Wait {
                        this_thread::may_block()?;
                    }
                    // Were `seq` submitted after the fence, that one would not cover it.
                    let seq = seq.min(self.in_flight.submitted());
                    if !self.fence_now(patience)? {
                        return Ok(false);
                    }
                    self.in_flight.fence_from(seq)
                }
                fence => fence,
            };
            match fence {
                Some((end, fence)) if fence.reach(patience)? => self.in_flight.advance(end),
                Some(_) => return Ok(false),
                // The cleanup thread has taken the fence: the work finished, or faulted.
                None => self.context.health()?,
            }
        }
        Ok(true)
    }

    /// It waits for an event, because `cuStreamSynchronize` can fail another thread's graph launch.
    pub(super) fn synchronize(&self) -> Result<()> {
        this_thread::may_await_work()?;
        let (end, fence) = self.context.enter(|driver| {
            let mut open = self.lock()?;
            if !open.held.is_empty() {
                self.in_flight.seal(&mut open, None);
            }
            let end = self.in_flight.submitted();
            open.room.mark(end);
            Ok((end, self.record(driver)?))
        })?;
        fence.reach(Patience::Wait)?;
        self.in_flight.advance(end);
        self.in_flight.report(end)
    }
}

impl Progress for Boxed<Queue> {
    fn is_done(&self, seq: Seq) -> bool {
        self.in_flight.done() >= seq
    }

    fn reach(&self, seq: Seq, patience: Patience) -> Result<bool> {
        Queue::reach(self, seq, patience)
    }
}
