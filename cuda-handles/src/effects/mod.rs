//! What queued work does that the host must be kept in step with.

pub(crate) mod access;
pub(crate) mod callback;
pub(crate) mod failure;

use std::sync::{Arc, Weak};

use crate::{
    base::error::{Error, ErrorKind, Result},
    effects::{
        access::{Access, Progress, Seq},
        callback::{Callback, Run},
        failure::{Failure, Token},
    },
};

/// The pinned memory that one operation uses, and the host callback that it runs.
///
/// Submitting work with its effects makes guards on that memory wait for it, and makes the next
/// wait on the stream report the callback's failure. Work that has neither needs none.
#[derive(Clone, Debug)]
pub struct HostEffects(Arc<Inner>);

#[derive(Debug, Default)]
struct Inner {
    accesses: Vec<Access>,
    callback: Option<Callback>,
    check: Option<Box<dyn Check>>,
    event: Option<EventUse>,
    label: Option<Arc<str>>,
}

/// What a node does with the event at an address. Failures follow that as they do between streams.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum EventUse {
    /// It records it.
    Record(usize),
    /// It waits for it.
    Wait(usize),
}

/// Looks at what work has left behind once it has finished, under a lock of its stream.
#[doc(hidden)]
pub trait Check: std::fmt::Debug + Send + Sync {
    /// What the first wait that covers the work reports.
    fn failure(&self) -> Option<Failure>;
}

impl HostEffects {
    /// The effect of having `check` look at the submission's work.
    #[doc(hidden)]
    pub fn of_check(check: impl Check + 'static) -> Self {
        Self(Arc::new(Inner { check: Some(Box::new(check)), ..Inner::default() }))
    }

    /// The effects of an event node.
    #[doc(hidden)]
    pub fn of_event(event: EventUse) -> Self {
        Self(Arc::new(Inner { event: Some(event), ..Inner::default() }))
    }

    pub(crate) fn event(&self) -> Option<EventUse> {
        self.0.event
    }

    pub(crate) fn has_callback(&self) -> bool {
        self.0.callback.is_some()
    }

    /// The effects of device work on pinned memory. Errors name the `label`.
    pub fn of_accesses(accesses: Vec<Access>, label: Option<Arc<str>>) -> Self {
        Self(Arc::new(Inner { accesses, label, ..Inner::default() }))
    }

    /// The effects of running `callback`, with all that it declared. Errors name the `label`.
    pub fn of_callback(callback: &Callback, label: Option<Arc<str>>) -> Self {
        let accesses = callback.declared().to_vec();
        Self(Arc::new(Inner {
            accesses,
            callback: Some(callback.clone()),
            label,
            ..Inner::default()
        }))
    }

    pub(crate) fn claim(&self, stream: &Weak<dyn Progress>, seq: Seq) -> Result<()> {
        let claimed = self.0.accesses.iter().try_for_each(|access| access.claim(stream, seq));
        claimed.map_err(|error| match self.0.label.as_deref() {
            Some(label) => {
                error.explained(format_args!("`{label}` uses it")).with_label(Some(label))
            }
            None => error,
        })
    }

    pub(crate) fn unclaim(&self, stream: &Weak<dyn Progress>, seq: Seq) {
        self.0.accesses.iter().for_each(|access| access.unclaim(stream, seq));
    }

    /// For a submission that has just been queued: the run of its callback, if it has one.
    pub(crate) fn expect_run(&self) -> Option<Run> {
        let checked = self.0.check.as_ref().map(|_| Run::default());
        self.0.callback.as_ref().map(Callback::expect_run).or(checked)
    }

    /// A check cannot tell, and takes the asker's word.
    pub(crate) fn has_run(&self, run: Run) -> bool {
        self.0.callback.as_ref().is_none_or(|callback| callback.has_run(run))
    }

    /// For a submission that has finished. A failure is also left with what was to be written.
    pub(crate) fn collect_failure(&self, run: Run, token: Token) -> Option<Failure> {
        if let Some(check) = &self.0.check {
            return Some(check.failure()?.counted(token));
        }
        let failure = self.0.callback.as_ref()?.collect(run)?;
        let label = self.0.label.as_deref();
        let message = match label {
            Some(label) => format!("host callback `{label}` {failure}"),
            None => format!("a host callback {failure}"),
        };
        let failure =
            Failure::new(Error::new(ErrorKind::CallbackFailed, message).with_label(label))
                .counted(token);
        self.0.accesses.iter().for_each(|access| access.note_failure(&failure));
        Some(failure)
    }
}
