//! What an executable remembers of its launches.
#![allow(unsafe_code)]

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crate::{
    base::{error::Result, sync::lock, this_thread},
    context::Context,
    ownership::owner::Owner,
    stream::{Fence, InCapture, Position, Stream, Submission},
};

/// The launches that an executable has queued, from
/// [`Executable::launches`](crate::Executable::launches). The driver runs those of one executable
/// in turn, and [`Executable::follow`](crate::Executable::follow) extends that to its successor.
#[doc(hidden)]
#[derive(Clone, Default)]
pub struct Launches {
    pub(crate) last: Option<Position>,
    /// What the next launch must follow.
    pub(crate) inherited: Vec<Arc<Fence>>,
}

/// An executable's launches as they come, which does not keep it alive.
#[doc(hidden)]
#[derive(Clone)]
pub struct LaunchLog {
    pub(crate) launches: Arc<Mutex<Launches>>,
    pub(crate) is_lent: Arc<AtomicBool>,
}

impl LaunchLog {
    /// Whether the library has seen every launch.
    pub fn is_complete(&self) -> bool {
        !self.is_lent.load(Relaxed)
    }

    /// Drops `owners` on the cleanup thread once the launches so far have ended. No lock may be
    /// held.
    pub fn release_after(&self, context: &Context, owners: Vec<Owner>) {
        if owners.is_empty() {
            return;
        }
        let last = lock(&self.launches).last.clone();
        context.drop_later(match last {
            Some(last) => last.hold(owners),
            None => owners,
        });
    }
}

impl fmt::Debug for LaunchLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LaunchLog").finish_non_exhaustive()
    }
}

impl Launches {
    /// Whether later work on `stream` follows them in any case.
    pub fn precede(&self, stream: &Stream) -> bool {
        self.inherited.is_empty() && self.last.as_ref().is_none_or(|last| last.is_on(stream))
    }

    /// Events behind all of them that may not have finished.
    pub(crate) fn fences(&self, context: &Context) -> Result<Vec<Arc<Fence>>> {
        this_thread::may_call_driver()?;
        let last = self.last.as_ref().map(Position::fence).transpose()?.flatten();
        let check =
            |fence: Arc<Fence>| context.expect_same(fence.context.id(), "a launch").map(|()| fence);
        self.inherited.iter().cloned().chain(last).map(check).collect()
    }
}

impl Stream {
    /// All the work that is queued so far, for an executable or another stream to follow. It takes
    /// no driver call.
    #[doc(hidden)]
    pub fn launches(&self) -> Launches {
        Launches { last: Some(self.position()), ..Launches::default() }
    }

    /// Makes later work on this stream follow `earlier`, which is of the same context. A capturing
    /// stream refuses.
    #[doc(hidden)]
    pub fn follow(&self, earlier: &Launches) -> Result<()> {
        let fences = earlier.fences(self.context())?;
        let submission = Submission::of_nothing(InCapture::Refuse("launches are not part of it"));
        // SAFETY: the events are alive during the call, and a wait uses nothing afterwards.
        unsafe {
            self.submit_as(submission, [], |driver, raw| {
                let wait = |fence: &Arc<Fence>| driver.cuStreamWaitEvent(raw, fence.as_raw(), 0);
                Ok(fences.iter().try_for_each(wait)?)
            })
        }
        .map(drop)
    }
}

impl fmt::Debug for Launches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launches").finish_non_exhaustive()
    }
}
