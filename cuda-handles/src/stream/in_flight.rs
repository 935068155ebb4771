//! The owners of a stream's unfinished work, and how far that work has got.
//!
//! Each submission has a [`Seq`], and adds its owners to the open batch. Sealing moves that batch
//! to a list, usually with a fence: an event recorded behind it. Any thread that learns of
//! progress advances `done`. Only the cleanup thread drops batches.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    mem,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use cuda_sys::{CUevent, CUevent_st, CUstream, Driver};

use super::{
    held::Held,
    host_access::DefaultLauncher,
    room::{Load, Room, Shortfall},
    span_log::SpanLog,
};
use crate::{
    base::{
        error::Result,
        stream_id::{CaptureId, StreamId},
        sync::lock,
    },
    bytes::span::Span,
    context::Context,
    effects::{
        access::{Patience, Seq},
        failure::{Failure, QueuedRun},
    },
    event,
    ownership::{handle::Raw, owner::Owner},
};

/// A stream that nobody waits on forgets callback failures beyond this many.
const MAX_FAILURES: usize = 64;

/// A cached event, recorded once. It goes back to the cache after its last waiter.
pub(crate) struct Fence {
    event: Raw<CUevent_st>,
    pub(crate) context: Context,
}

impl Fence {
    /// # Safety
    /// `stream` is a live stream of `context`, which is current.
    pub(crate) unsafe fn record(
        driver: &Driver,
        context: &Context,
        stream: CUstream,
    ) -> Result<Arc<Self>> {
        let event = context.take_event().map_or_else(|| event::create(driver, false), Ok)?;
        let fence = Self { event, context: context.clone() };
        // SAFETY: the caller vouches for the stream, and the event is ours alone.
        unsafe { driver.cuEventRecord(fence.event.0, stream) }?;
        Ok(Arc::new(fence))
    }

    pub(crate) fn as_raw(&self) -> CUevent {
        self.event.0
    }

    pub(super) fn reach(&self, patience: Patience) -> Result<bool> {
        // SAFETY: the event is alive until the context is.
        unsafe { event::reach(&self.context, self.event.0, patience) }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.context.keep_event(Raw(self.event.0));
    }
}

/// Locked for the length of each submission, so that sequence numbers follow the stream's order.
#[derive(Default)]
pub(super) struct Open {
    /// The last submission with a fence behind it.
    pub(super) fenced: Seq,
    pub(super) held: Held,
    pub(super) spans: SpanLog,
    pub(super) room: Room,
    /// Whether the cleanup thread holds the stream and polls it.
    pub(super) watched: bool,
    /// The last capture that it entered through this library, and the mark behind other libraries'
    /// earlier work.
    pub(super) before_capture: Option<(CaptureId, Seq)>,
    pub(super) default_launcher: Option<DefaultLauncher>,
}

struct Batch {
    end: Seq,
    fence: Option<Arc<Fence>>,
    held: Held,
}

#[derive(Default)]
struct Sealed {
    /// In order of `end`.
    batches: VecDeque<Batch>,
    failures: VecDeque<(Seq, Arc<QueuedRun>, Failure)>,
}

impl Sealed {
    fn first_from(&self, seq: Seq) -> usize {
        self.batches.partition_point(|batch| batch.end < seq)
    }
}

#[derive(Default)]
pub(super) struct InFlight {
    pub(super) id: StreamId,
    pub(super) open: Mutex<Open>,
    /// Never held across a driver call, so a wait does not queue behind a submission.
    sealed: Mutex<Sealed>,
    /// The last submission. Written under the `open` lock.
    submitted: AtomicU64,
    /// All work up to this `Seq` has finished. Written under the `sealed` lock.
    done: AtomicU64,
}

impl InFlight {
    /// Exact under the `open` lock, and else a hint.
    #[inline]
    pub(super) fn submitted(&self) -> Seq {
        Seq(self.submitted.load(Ordering::Relaxed))
    }

    #[inline]
    pub(super) fn commit(
        &self,
        open: &mut Open,
        seq: Seq,
        operands: impl Iterator<Item = (Owner, Option<Span>)>,
    ) {
        self.submitted.store(seq.0, Ordering::Relaxed);
        for (owner, span) in operands {
            open.held.keep(owner);
            if let Some(span) = span {
                open.spans.note_one(span, seq);
            }
        }
    }

    /// Why the stream has no room for `load`, if it has none.
    #[inline(always)]
    pub(super) fn shortfall(&self, open: &mut Open, load: Load) -> Option<Shortfall> {
        open.room.shortfall(load, || (self.done(), self.submitted()))
    }

    /// Whether `seq` has a fence behind it or has finished.
    #[inline]
    pub(super) fn is_fenced(&self, open: &Open, seq: Seq) -> bool {
        seq <= open.fenced || seq <= self.done()
    }

    /// How many submissions have neither a fence behind them nor finished.
    #[inline]
    pub(super) fn unfenced(&self, open: &Open) -> u64 {
        self.submitted().0 - open.fenced.max(self.done()).0
    }

    #[inline]
    pub(super) fn done(&self) -> Seq {
        Seq(self.done.load(Ordering::Acquire))
    }

    pub(super) fn seal(&self, open: &mut Open, fence: Option<Arc<Fence>>) {
        if fence.is_some() {
            open.fenced = self.submitted();
        }
        open.room.mark(self.submitted());
        let batch = Batch { end: self.submitted(), fence, held: mem::take(&mut open.held) };
        lock(&self.sealed).batches.push_back(batch);
    }

    /// The earliest fence that covers `seq`, with the last submission that it covers.
    pub(super) fn fence_from(&self, seq: Seq) -> Option<(Seq, Arc<Fence>)> {
        let sealed = lock(&self.sealed);
        let mut later = sealed.batches.range(sealed.first_from(seq)..);
        later.find_map(|batch| Some((batch.end, batch.fence.clone()?)))
    }

    /// Notes that all work up to `end` has finished, and collects its callbacks' failures.
    pub(super) fn advance(&self, end: Seq) {
        let sealed = &mut *lock(&self.sealed);
        let unseen = sealed.batches.range(sealed.first_from(self.done().next())..);
        for batch in unseen.take_while(|batch| batch.end <= end) {
            for (run, failure) in batch.held.failures() {
                sealed.failures.retain(|(.., failure)| !failure.is_reported());
                if sealed.failures.len() < MAX_FAILURES {
                    sealed.failures.push_back((batch.end, run.clone(), failure));
                }
            }
        }
        self.done.fetch_max(end.0, Ordering::Release);
    }

    /// Takes the callback failures up to `seq`, and returns the first.
    pub(super) fn report(&self, seq: Seq) -> Result<()> {
        let failures = &mut lock(&self.sealed).failures;
        let due = failures.partition_point(|(at, ..)| *at <= seq);
        Failure::report(failures.drain(..due).map(|(.., failure)| failure))
    }

    /// The failures up to `seq` that nobody has heard of.
    pub(super) fn failures(&self, seq: Seq) -> Vec<Failure> {
        let failures = &lock(&self.sealed).failures;
        let due = failures.iter().filter(|(at, _, failure)| *at <= seq && !failure.is_reported());
        due.map(|(.., failure)| failure.clone()).collect()
    }

    /// Whether it has any such failure.
    pub(super) fn has_failure(&self) -> bool {
        lock(&self.sealed).failures.iter().any(|(.., failure)| !failure.is_reported())
    }

    /// The runs of callbacks up to `seq` that have failed unreported, or may yet.
    pub(super) fn open_runs(&self, open: &Open, seq: Seq) -> Vec<Arc<QueuedRun>> {
        let sealed = lock(&self.sealed);
        let unseen = sealed.batches.range(sealed.first_from(self.done().next())..);
        let held =
            unseen.map(|batch| (batch.end, &batch.held)).chain([(self.submitted(), &open.held)]);
        let queued = held.flat_map(|(end, held)| held.runs().map(move |run| (end, run)));
        let runs = sealed.failures.iter().map(|(end, run, _)| (*end, run)).chain(queued);
        runs.filter(|(end, run)| *end <= seq && run.is_open()).map(|(_, run)| run.clone()).collect()
    }

    /// Makes the failures of `runs` those of the latest submission to the stream.
    pub(super) fn inherit(&self, open: &mut Open, mut runs: Vec<Arc<QueuedRun>>) {
        runs.retain(|run| run.is_open() && run.give_to(self.id));
        if !runs.is_empty() {
            open.held.followed_runs.append(&mut runs);
            self.seal(open, None);
        }
    }

    /// Holds `owners` until `seq` has finished. They come back if it has already.
    pub(super) fn hold_until(&self, open: &mut Open, seq: Seq, owners: Vec<Owner>) -> Vec<Owner> {
        let sealed = &mut *lock(&self.sealed);
        if seq <= self.done() {
            return owners;
        }
        let batch = sealed.batches.get_mut(sealed.first_from(seq));
        let held = batch.map_or(&mut open.held, |batch| &mut batch.held);
        owners.into_iter().for_each(|owner| held.keep(owner));
        Vec::new()
    }

    /// Shows `visit` each owner that is held, and how many references to it one batch has.
    pub(super) fn visit_owners(&self, open: &Open, mut visit: impl FnMut(&Owner, usize)) {
        let sealed = lock(&self.sealed);
        let all = sealed.batches.iter().map(|batch| &batch.held).chain([&open.held]);
        all.flat_map(Held::owners).for_each(|(owner, count)| visit(owner, count));
    }

    /// Drops the owners of finished work, outside the lock.
    pub(super) fn release_finished(&self) {
        let finished: Vec<_> = {
            let mut sealed = lock(&self.sealed);
            let count = sealed.first_from(self.done().next());
            sealed.batches.drain(..count).collect()
        };
        drop(finished);
    }

    /// Drops the owners of work that a device fault has ended. Batches with a host callback are
    /// leaked, since nothing tells whether it is still running.
    pub(super) fn release_after_fault(&self) {
        let batches = mem::take(&mut lock(&self.sealed).batches);
        for Batch { held, .. } in batches {
            if held.has_callbacks() {
                mem::forget(held);
            }
        }
    }
}
