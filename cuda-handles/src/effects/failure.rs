//! A host callback's failure, on its way to the first wait that covers it.

use std::sync::{Arc, Mutex, OnceLock};

use crate::{
    base::{error::Error, stream_id::StreamId, sync::lock},
    effects::{HostEffects, callback::Run},
};

/// Each queued callback and each unreported failure of a context has a clone of the context's
/// token. So waits and events can tell at a glance that there are none to look for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Token(Arc<()>);

impl Token {
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// Clones are left with the stream and with the memory that was written after it. Whichever is
/// asked first reports it.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Failure(Arc<Mutex<Option<(Error, Token)>>>);

impl Failure {
    pub fn new(error: Error) -> Self {
        Self(Arc::new(Mutex::new(Some((error, Token::default())))))
    }

    /// Has it hold its context's token until it is reported.
    pub(crate) fn counted(self, token: Token) -> Self {
        if let Some((_, held)) = &mut *lock(&self.0) {
            *held = token;
        }
        self
    }

    /// No wait reports it from now on.
    pub fn withdraw(&self) {
        lock(&self.0).take();
    }

    /// The same for its clones, and for no other that exists.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn is_reported(&self) -> bool {
        lock(&self.0).is_none()
    }

    /// Marks all of `failures` as reported, and returns the first that was not.
    pub(crate) fn report(failures: impl Iterator<Item = Self>) -> Result<(), Error> {
        let errors = failures.filter_map(|failure| Some(lock(&failure.0).take()?.0));
        errors.reduce(|first, _| first).map_or(Ok(()), Err)
    }
}

/// One run of a callback, which its stream shares with the events and streams that follow it.
pub(crate) struct QueuedRun {
    pending: Mutex<Option<(HostEffects, Run, Token)>>,
    failure: OnceLock<Option<Failure>>,
    /// The streams that have it.
    streams: Mutex<Vec<StreamId>>,
}

impl QueuedRun {
    /// The stream keeps a clone of `effects` until it has [settled](Self::settle) this.
    pub(crate) fn new(effects: HostEffects, run: Run, token: Token, stream: StreamId) -> Arc<Self> {
        let (pending, streams) = (Mutex::new(Some((effects, run, token))), vec![stream].into());
        Arc::new(Self { pending, failure: OnceLock::new(), streams })
    }

    /// One that has failed already.
    pub(crate) fn failed(failure: Failure) -> Arc<Self> {
        let (pending, streams) = Default::default();
        Arc::new(Self { pending, failure: Some(failure).into(), streams })
    }

    /// Whether it is a check, which must not be asked before its whole submission has finished.
    pub(crate) fn is_pending_check(&self) -> bool {
        lock(&self.pending).as_ref().is_some_and(|(effects, ..)| !effects.has_callback())
    }

    /// For the stream that it was submitted to, once that has passed it.
    pub(crate) fn settle(&self) -> Option<Failure> {
        let collect = || {
            let (effects, run, token) = lock(&self.pending).take()?;
            effects.collect_failure(run, token)
        };
        self.failure.get_or_init(collect).clone()
    }

    /// For an event or another stream, which may be wrong in thinking that it has run.
    pub(crate) fn failure(&self) -> Option<Failure> {
        let is_early = lock(&self.pending).as_ref().is_some_and(|(e, run, _)| !e.has_run(*run));
        if is_early { None } else { self.settle() }
    }

    /// Whether it can still give a failure that nobody has heard of.
    pub(crate) fn is_open(&self) -> bool {
        self.failure.get().is_none_or(|failure| failure.as_ref().is_some_and(|f| !f.is_reported()))
    }

    /// Returns whether that stream lacked it until now.
    pub(crate) fn give_to(&self, stream: StreamId) -> bool {
        let streams = &mut *lock(&self.streams);
        let is_new = !streams.contains(&stream);
        streams.extend(is_new.then_some(stream));
        is_new
    }
}
