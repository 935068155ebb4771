//! Keeps a launch from starting a program over behind a yield that the host has not seen.
//!
//! If the launch before is known to be done, the program's own graph is launched. If it is still
//! under way, a variant is, which reads that launch's status on the device and after a yield only
//! passes it on. So the bound slot of the status always gets the status of the latest launch, and a
//! yield stays there.
//!
//! A launch that reaches a cap or is cancelled counts as yielding here.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cuda_handles::{Check, Completion, Error, ErrorKind, Failure, HostEffects, Result};

use super::{Replay, ring::Outputs};
use crate::{
    flow::{Output, Start},
    memory::buffer::PinnedBuffer,
    program::{AT_END, AT_START, Status, TestPoint},
    stream::Stream,
};

/// The one yield that can happen from a launch that surely runs up to the next such launch.
#[derive(Debug, Default)]
struct Yield {
    status: OnceLock<Status>,
    /// Whether [`Outputs::status`] has given it.
    is_seen: AtomicBool,
}

/// The error for waits that cover launches without outputs. It is set to `None` once a call on the
/// replay takes over the telling.
type Alarm = Arc<OnceLock<Option<Failure>>>;

#[derive(Clone, Debug, Default)]
pub(super) struct Watch {
    shared: Arc<Yield>,
    /// If the latest launches have no outputs.
    alarm: Option<Alarm>,
}

impl Watch {
    fn silence(&mut self) {
        if let Some(alarm) = self.alarm.take() {
            alarm.get_or_init(|| None).iter().for_each(Failure::withdraw);
        }
    }
}

/// Reads the status behind a launch, so that a yield is known even while later launches are queued.
#[derive(Debug)]
struct StatusCheck {
    slot: PinnedBuffer<u64>,
    watch: Watch,
}

impl Check for StatusCheck {
    fn failure(&self) -> Option<Failure> {
        let words = ptr::with_exposed_provenance::<u64>(self.slot.start() as usize);
        // SAFETY: `self` holds the slot, which has two aligned words, and the host has the same
        // address for it. The slot's key is the library's own, so no guard writes it. A later
        // launch may, but stores the word whole. `SharedWords` would read it in two halves.
        let word = unsafe { words.add(AT_END).read_volatile() };
        let status = Some(Status::decode(word)).filter(|&it| it != Status::Done)?;
        self.watch.shared.status.get_or_init(|| status);
        self.watch.alarm.as_ref()?.get_or_init(|| Some(Failure::new(unseen(status)))).clone()
    }
}

fn unseen(status: Status) -> Error {
    let cause = format!("a program has {status}, and no launch of it has run since");
    Error::new(ErrorKind::Yielded, cause).advising(
        "`resume` or `restart` it, and use `launch_with_outputs` to get each launch's status",
    )
}

/// What the outputs of a launch need to tell its status.
pub(super) struct Report {
    status: Output<u64>,
    shared: Arc<Yield>,
    may_be_skipped: bool,
}

impl Outputs {
    /// How the launch ended. Without checkpoints, caps and a monitor that is always
    /// [`Done`](Status::Done). Once this has given another status, the next
    /// [launch](Replay::launch) starts the program over.
    ///
    /// # Errors
    /// [`Yielded`](ErrorKind::Yielded) if the launch ran nothing, because an earlier one stopped.
    pub fn status(&self) -> Result<Status> {
        let Some(report) = &self.report else { return Ok(Status::Done) };
        self.expect_run().map_err(|error| error.reporting("give a launch's status"))?;
        let status = Status::decode(self.slot_of(report.status)?[AT_END]);
        report.shared.is_seen.fetch_or(status != Status::Done, Relaxed);
        Ok(status)
    }

    /// If the launch has [yielded](Status::Yielded), the test point of that checkpoint at which it
    /// did.
    pub fn yielded_at(&self) -> Result<Option<TestPoint>> {
        let (Status::Yielded(_), Some(report)) = (self.status()?, &self.report) else {
            return Ok(None);
        };
        Ok(Some(TestPoint::decode(self.slot_of(report.status)?[AT_END])))
    }

    #[inline]
    pub(super) fn expect_run(&self) -> Result<()> {
        let Some(Report { status, may_be_skipped: true, .. }) = self.report else { return Ok(()) };
        let earlier = Status::decode(self.slot_of(status)?[AT_START]);
        if earlier == Status::Done {
            return Ok(());
        }
        let cause = format!("the launch ran nothing, since an earlier one {earlier}");
        Err(Error::new(ErrorKind::Yielded, cause)
            .advising("`resume` or `restart` the program, and then launch it again"))
    }
}

impl Replay {
    /// As [`launch_with_outputs`](Self::launch_with_outputs), for a launch that starts at the top
    /// even if an earlier one has yielded or will. The work that such a yield has left undone never
    /// runs.
    pub fn restart(&mut self, stream: &Stream) -> Result<Completion<Outputs>> {
        // Even a failure can move the status to a slot that does not have it.
        self.watch.take().iter_mut().for_each(Watch::silence);
        self.launch_from_top(stream, None)?;
        self.watch_anew();
        self.completion(stream, false)
    }

    /// For a launch that has been queued and surely runs.
    pub(super) fn watch_anew(&mut self) {
        self.watch.iter_mut().for_each(Watch::silence);
        self.watch = self.status_output().map(|_| Watch::default());
    }

    #[inline]
    pub(super) fn report(&self, may_be_skipped: bool) -> Option<Report> {
        let shared = self.watch.as_ref()?.shared.clone();
        Some(Report { status: self.status_output()?, shared, may_be_skipped })
    }

    /// Returns whether the launch may be skipped. If it `fails_waits`, it has no outputs to tell of
    /// a yield.
    pub(super) fn launch_watched(
        &mut self,
        status: Output<u64>,
        stream: &Stream,
        fails_waits: bool,
    ) -> Result<bool> {
        let blame = |error: Error| error.reporting("launch a replay");
        let latest = self.latest_status(status).map_err(blame)?;
        if latest.is_some() {
            self.watch.iter_mut().for_each(Watch::silence);
        }
        match latest {
            Some(Status::Done) => self.watch = None,
            Some(stopped) => return Err(blame(unseen(stopped))),
            None => {}
        }
        let mut watch = self.watch.clone().unwrap_or_default();
        watch.alarm = fails_waits.then(|| watch.alarm.take().unwrap_or_default());
        match latest {
            Some(_) => self.launch_from_top(stream, fails_waits.then_some(&watch)),
            None => self.launch_from(Start::UnlessYielded, stream, Some(&watch)).map_err(blame),
        }?;
        self.watch.replace(watch).iter_mut().filter(|_| !fails_waits).for_each(Watch::silence);
        Ok(latest.is_none())
    }

    /// The effect with which the next launch tells `watch` of a yield.
    #[inline]
    pub(super) fn check_for(&self, watch: Option<&Watch>) -> Result<Option<HostEffects>> {
        let Some((watch, status)) = watch.zip(self.status_output()) else { return Ok(None) };
        let check = StatusCheck { slot: self.get(status.0)?.clone(), watch: watch.clone() };
        Ok(Some(HostEffects::of_check(check)))
    }

    /// Gives `None` if that is left for the device to find. A yield that the host has seen counts
    /// as done.
    fn latest_status(&self, status: Output<u64>) -> Result<Option<Status>> {
        let watch = self.watch.as_ref().filter(|watch| !watch.shared.is_seen.load(Relaxed));
        let Some(Watch { shared, .. }) = watch else { return Ok(Some(Status::Done)) };
        if let Some(&status) = shared.status.get() {
            return Ok(Some(status));
        }
        let slot = self.get(status.0)?;
        let words = slot.try_read().and_then(|words| match words {
            None if !self.running.fits_in_body => slot.read().map(Some),
            words => Ok(words),
        });
        match (words, shared.status.get()) {
            // The read has run the check of a launch without outputs, which found the yield.
            (Err(error), Some(&status)) if error.kind() == ErrorKind::Yielded => Ok(Some(status)),
            (words, _) => Ok(words?.map(|words| Status::decode(words[AT_END]))),
        }
    }

    /// Whether a launch would now wait for the one before.
    pub(super) fn must_await_status(&self) -> Result<bool> {
        let is_open = |watch: &&Watch| {
            !watch.shared.is_seen.load(Relaxed) && watch.shared.status.get().is_none()
        };
        let Some((status, _)) = self.status_output().zip(self.watch.as_ref().filter(is_open))
        else {
            return Ok(false);
        };
        Ok(self.get(status.0)?.try_read()?.is_none() && !self.running.fits_in_body)
    }
}
