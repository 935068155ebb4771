//! How a callback's failure reaches those who use the results of the work behind it.
//!
//! A stream has the failures of its own callbacks and of those that it has followed through events.
//! While work is in a stream's log, a read finds them there. When it leaves the log, the bytes that it
//! wrote behind an unreported failure are listed here.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use cuda_sys::CUevent;

use super::registry::Streams;
use crate::{
    access::{AccessMode, Seq},
    error::Result,
    failure::{Failure, QueuedRun, Token},
    span::{Demand, Span, Spans},
    sync::lock,
};

/// Past this many entries, a failure counts as having spoiled all memory.
const MAX_SPOILED: usize = 4096;

const EVERYTHING: Span = Span { start: 1, end: u64::MAX, mode: AccessMode::Write };

#[derive(Default)]
pub(crate) struct Failures {
    pub(super) token: Token,
    spoiled: Mutex<Vec<(Spans, Failure)>>,
    /// By the address of an event, the open runs that came before its last record.
    events: Mutex<BTreeMap<usize, Vec<Arc<QueuedRun>>>>,
}

impl Failures {
    /// Whether any callback is queued, or any failure unreported.
    pub(crate) fn are_possible(&self) -> bool {
        self.token.is_shared()
    }

    pub(super) fn spoil(&self, spans: Spans, failure: Failure) {
        let spoiled = &mut *lock(&self.spoiled);
        if spoiled.len() == MAX_SPOILED {
            spoiled.retain(|(_, failure)| !failure.is_reported());
            if spoiled.len() > MAX_SPOILED / 2 {
                spoiled.truncate(1);
                spoiled[0].0 = Spans::One(EVERYTHING);
            }
        }
        spoiled.push((spans, failure));
    }

    pub(super) fn record(&self, event: CUevent, runs: Vec<Arc<QueuedRun>>) {
        let events = &mut *lock(&self.events);
        if runs.is_empty() {
            events.remove(&event.addr());
        } else {
            events.insert(event.addr(), runs);
        }
    }

    /// The runs that are over once `event` is done.
    pub(crate) fn before(&self, event: CUevent) -> Vec<Arc<QueuedRun>> {
        if !self.are_possible() {
            return Vec::new();
        }
        lock(&self.events).get(&event.addr()).cloned().unwrap_or_default()
    }

    pub(crate) fn forget(&self, event: CUevent) {
        self.record(event, Vec::new());
    }
}

impl Streams {
    /// Reports a failure that came before any write to what `demand` reads. Those writes have finished.
    pub(crate) fn report_failures(&self, demand: &Demand) -> Result<()> {
        if !self.failures.are_possible() {
            return Ok(());
        }
        let is_read = |spans: &Spans| demand.reads_result_of(spans);
        // Entries move from a log to the list, so the logs come first.
        for queue in
            self.busy.list().iter().filter(|queue| queue.in_flight.first_failure().is_some())
        {
            let written = queue.lock()?.spans.latest(Seq::default(), is_read);
            written.map_or(Ok(()), |seq| queue.in_flight.report(seq))?;
        }
        let spoiled = &mut *lock(&self.failures.spoiled);
        let due =
            spoiled.extract_if(.., |(spans, failure)| failure.is_reported() || is_read(spans));
        Failure::report(due.map(|(_, failure)| failure))
    }
}
