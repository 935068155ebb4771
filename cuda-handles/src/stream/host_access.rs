//! Orders the host's use of memory behind the queued work on those bytes.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, Instant},
};

use cuda_sys::{CUresult, Driver};

use super::{
    Stream,
    drain::GLANCE,
    in_flight::{Fence, Open},
    kind::Kind,
    position::Position,
    submit::{InCapture, Submission},
};
use crate::{
    base::{
        error::{Error, ErrorKind, Result, recoverably},
        poll::poll_until,
        this_thread,
    },
    bytes::span::{AccessMode, Demand, Reach, Span},
    context::{Context, is_capturing},
    effects::{
        access::Patience,
        failure::{Failure, QueuedRun},
    },
};

/// How long a read waits for the end of another library's capture, which its own thread may be
/// making.
const CAPTURE_PATIENCE: Duration = Duration::from_secs(2);

/// Device memory that the host is about to read or write, as through a copy that it waits for.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct HostAccess {
    spans: Vec<Span>,
    is_lent: bool,
}

/// Held by an executable that has launched user objects on the default stream, by those that are
/// rebuilt from it, and by that handle of the stream. While any lives, more such launches may come.
#[derive(Clone)]
pub(crate) struct DefaultLauncher {
    _counted: Arc<()>,
}

/// Waits for the default stream, and so for every stream that takes turns with it. An event on the
/// default stream would do that too, and would make those streams wait for each other.
fn reach_blocking_streams(context: &Context, driver: &Driver, patience: Patience) -> Result<bool> {
    // This fails if a blocking stream is capturing, where the wait would invalidate that.
    // SAFETY: every context has a default stream.
    match unsafe { is_capturing(driver, ptr::null_mut()) }.map_err(Error::from) {
        Err(error) if error.kind() == ErrorKind::Capturing && patience == Patience::Poll => {
            return Ok(false);
        }
        Err(error) if error.kind() == ErrorKind::Capturing => {
            return Err(error.explained("a blocking stream is being captured"));
        }
        asked => asked?,
    };
    // `cuStreamSynchronize` can fail a launch on its stream. A program that launches there makes
    // the blocking streams wait for each other anyway.
    if patience == Patience::Wait && Arc::strong_count(&context.streams().default_launchers) > 1 {
        // SAFETY: as above, and the context is current.
        return unsafe { Fence::record(driver, context, ptr::null_mut()) }?.reach(patience);
    }
    loop {
        // SAFETY: as above.
        let outcome = unsafe {
            match patience {
                Patience::Wait => driver.cuStreamSynchronize(ptr::null_mut()),
                Patience::Poll => driver.cuStreamQuery(ptr::null_mut()),
            }
        };
        match outcome.map_err(Error::from) {
            // Another thread began a capture just now.
            Err(error) if error.kind() == ErrorKind::Capturing => thread::yield_now(),
            Err(error) if error.code() == Some(CUresult::CUDA_ERROR_NOT_READY) => return Ok(false),
            outcome => return outcome.map(|()| true),
        }
    }
}

impl Stream {
    /// Comes before a launch with user objects. `of_executable` lives as long as its executable is
    /// in use.
    #[inline]
    pub(crate) fn announce_launch(&self, of_executable: &OnceLock<DefaultLauncher>) -> Result<()> {
        #[cold]
        fn announce(stream: &Stream, of_executable: &OnceLock<DefaultLauncher>) -> Result<()> {
            this_thread::may_call_driver()?;
            let counted = &stream.context().streams().default_launchers;
            let launcher = || DefaultLauncher { _counted: counted.clone() };
            stream.0.lock()?.default_launcher.get_or_insert_with(launcher);
            of_executable.get_or_init(launcher);
            Ok(())
        }
        if self.0.kind == Kind::Default { announce(self, of_executable) } else { Ok(()) }
    }

    /// Stands for whatever others have queued, with a fence behind it. Returns false if a poll
    /// meets a pause.
    pub(super) fn mark_unknown_work(&self, patience: Patience) -> Result<bool> {
        let nothing = Submission::of_nothing(InCapture::Refuse("its work does not run now"));
        let mark = Submission { reach: Reach::UNKNOWN, patience, ..nothing };
        let fence = |open: &mut Open| self.offer_fence(self.context().driver(), open);
        // SAFETY: it queues nothing.
        unsafe { self.submit_then(mark, [], |_, _| Ok(()), fence) }
    }

    /// A position behind all that other libraries have queued. Gives `None` if a poll would have to
    /// wait for that.
    fn end_of_shared_work(&self, patience: Patience) -> Result<Option<Position>> {
        let mark = || match self.mark_unknown_work(patience) {
            Err(error) if error.kind() == ErrorKind::Capturing => {
                let earlier = self.0.lock().ok()?.before_capture;
                // A stream stays in a capture until that ends. The driver is not asked which one it is
                // in, since another library's end of a capture takes no lock of ours.
                let ours = earlier.filter(|&(id, _)| self.context().captures().is_open(id));
                let position = ours.map(|(_, seq)| Position::new(&self.0, seq));
                (position.is_some() || patience == Patience::Poll).then_some(Ok(position))
            }
            marked => Some(marked.map(|is_marked| is_marked.then(|| self.position()))),
        };
        let refusal = || {
            let cause = "another library is capturing a shared stream, and the driver cannot tell \
                whether its earlier work has ended";
            Error::new(ErrorKind::Capturing, cause)
                .advising("use lent memory before or after that capture")
        };
        poll_until(Some(Instant::now() + CAPTURE_PATIENCE), mark).ok_or_else(refusal)?
    }
}

impl HostAccess {
    /// Refuses a thread that is capturing or must not wait, as [`wait`](Self::wait) would.
    pub fn expect_allowed() -> Result<()> {
        this_thread::may_await_results()
    }

    pub(crate) fn add(&mut self, span: Span, is_lent: bool) {
        self.spans.push(span);
        self.is_lent |= is_lent;
    }

    /// The ends of the work that comes first, for the host or else a `follower` on which it is not.
    /// Gives `None` if a poll meets a pause, or another library's capture.
    fn predecessors(
        context: &Context,
        demand: &Demand,
        follower: Option<&Stream>,
        patience: Patience,
    ) -> Result<Option<Vec<Position>>> {
        let is_other =
            |stream: &Stream| follower.is_none_or(|it| it.0.address() != stream.0.address());
        let (streams, mut positions) = (context.streams(), Vec::new());
        for Stream(queue) in streams.busy.list().into_iter().map(Stream).filter(is_other) {
            let done = queue.in_flight.done();
            if done < queue.in_flight.submitted() {
                let last = queue.lock()?.spans.latest(done, |spans| demand.conflicts_with(spans));
                positions.extend(last.map(|seq| Position::new(&queue, seq)));
            }
        }
        let shared = if demand.is_lent { streams.shared.list() } else { Vec::new() };
        for stream in shared.into_iter().map(Stream).filter(is_other) {
            // The caller follows the default stream in a way that holds up no other.
            let is_marked = match stream.0.kind {
                Kind::Explicit => true,
                Kind::Default => false,
                per_thread => follower.is_some() && per_thread.expect_reachable().is_ok(),
            };
            if is_marked {
                let Some(position) = stream.end_of_shared_work(patience)? else { return Ok(None) };
                positions.push(position);
            }
        }
        Ok(Some(positions))
    }

    /// Waits for the queued work that conflicts. If another library knows the memory, that includes
    /// all the work on the streams that are shared with one, and on those that take turns with the
    /// default stream.
    ///
    /// # Errors
    /// A device fault, a failure of a host callback that came before a write to what is read, and
    /// [`Capturing`](ErrorKind::Capturing) on a thread that is capturing, or if a capture hides
    /// such work.
    pub fn wait(&self, context: &Context) -> Result<()> {
        this_thread::may_await_results()?;
        let demand = Demand::new(&self.spans, self.is_lent);
        Self::reach(context, &demand, Patience::Wait)?;
        Failure::report(context.streams().failures_before(&demand)?.into_iter())
    }

    /// Returns whether the work that conflicts has finished.
    fn reach(context: &Context, demand: &Demand, patience: Patience) -> Result<bool> {
        let Some(positions) = Self::predecessors(context, demand, None, patience)? else {
            return Ok(false);
        };
        let blocking = |driver: &Driver| reach_blocking_streams(context, driver, patience);
        if demand.is_lent
            && !context.enter_relaxed(blocking).inspect_err(|e| context.note_fault(e))?
        {
            return Ok(false);
        }
        // The marks on shared streams are new, so even a poll must give them a moment.
        let deadline = Some(Instant::now() + GLANCE);
        for position in positions {
            let outcome = || Some(position.reach(patience)).filter(|it| !matches!(it, Ok(false)));
            if !poll_until(deadline, outcome).unwrap_or(Ok(false))? {
                return Ok(false);
            }
        }
        context.health().map(|()| true)
    }

    /// The same for lent pinned memory, whose ledger has the work that declares it.
    pub(crate) fn reach_undeclared(context: &Context, patience: Patience) -> Result<bool> {
        // No memory lies there, so only work that is unknown meets it.
        let nowhere = Demand::new(&[Span::new(0, 1, AccessMode::Read)], true);
        let reach = |patience| recoverably(|| Self::reach(context, &nowhere, patience));
        match patience.expect_allowed(this_thread::may_block) {
            Ok(()) => reach(patience),
            Err(refusal) => reach(Patience::Poll)?.then_some(true).ok_or(refusal),
        }
    }

    /// Makes later work on `stream` follow the conflicting work on the other streams that the
    /// library knows, and on the default stream if the memory is lent. The host waits for no work,
    /// only for the end of another library's capture of a shared stream.
    pub fn precede(&self, stream: &Stream) -> Result<()> {
        if self.spans.is_empty() {
            return Ok(());
        }
        this_thread::may_call_driver()?;
        let demand = Demand::new(&self.spans, self.is_lent);
        let positions =
            Self::predecessors(stream.context(), &demand, Some(stream), Patience::Wait)?
                .unwrap_or_default();
        for position in positions {
            stream.follow_runs(position.open_runs()?, position.fence()?)?;
        }
        if self.is_lent {
            stream.follow_runs(Vec::new(), Some(stream.context().fence_default_stream()?))?;
        }
        let failures = stream.context().streams().failures_before(&demand)?;
        if failures.is_empty() {
            return Ok(());
        }
        stream.follow_runs(failures.into_iter().map(QueuedRun::failed).collect(), None)
    }
}
