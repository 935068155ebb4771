//! How a callback's failure reaches those who use the results of the work behind it.
//!
//! A stream has the failures of its own callbacks and of those that it has followed through events.
//! While work is in a stream's log, a read finds them there. When it leaves the log, the bytes that
//! it wrote behind an unreported failure are listed here.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex},
};

use super::{in_flight::Open, queue::Queue, registry::Streams};
use crate::{
    base::{error::Result, sync::lock},
    bytes::span::{AccessMode, Demand, Span, Spans},
    effects::{
        EventUse,
        access::Seq,
        failure::{Failure, QueuedRun, Token},
    },
};

/// Past this many entries, each failure counts as having spoiled all memory.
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
                let mut seen = HashSet::new();
                spoiled.retain(|(_, failure)| seen.insert(failure.id()));
                spoiled.truncate(MAX_SPOILED / 4);
                spoiled.iter_mut().for_each(|(spans, _)| *spans = Spans::One(EVERYTHING));
            }
        }
        spoiled.push((spans, failure));
    }

    fn record(&self, event: usize, runs: Vec<Arc<QueuedRun>>) {
        let events = &mut *lock(&self.events);
        if runs.is_empty() {
            events.remove(&event);
        } else {
            events.insert(event, runs);
        }
    }

    /// The runs that are over once `event` is done.
    pub(crate) fn before(&self, event: usize) -> Vec<Arc<QueuedRun>> {
        if !self.are_possible() {
            return Vec::new();
        }
        lock(&self.events).get(&event).cloned().unwrap_or_default()
    }

    pub(crate) fn forget(&self, event: usize) {
        self.record(event, Vec::new());
    }
}

/// Passes failures on through an event that the stream's latest submission uses, as a node or by
/// itself.
pub(super) fn pass_on(queue: &Queue, open: &mut Open, event: EventUse, is_node: bool) {
    let (failures, in_flight) = (&queue.context.streams().failures, &queue.in_flight);
    match event {
        _ if !failures.are_possible() => {}
        EventUse::Record(event) => {
            let mut runs = in_flight.open_runs(open, in_flight.submitted());
            runs.retain(|run| !(is_node && run.is_pending_check()));
            failures.record(event, runs);
        }
        EventUse::Wait(event) => in_flight.inherit(open, failures.before(event)),
    }
}

impl Streams {
    /// For memory that has just been allocated. A read of it must not take the failure of whoever
    /// had those bytes before, whose own wait would then succeed.
    pub(crate) fn forget_writes(&self, address: u64, len: usize) {
        if !self.failures.are_possible() {
            return;
        }
        let bytes = Span::new(address, len, AccessMode::Read);
        let demand = Demand::new(&[bytes], false);
        let forget = |spans: &mut Spans| {
            if demand.reads_result_of(spans) {
                *spans = spans.without(bytes);
            }
        };
        // Entries move from a log to the list, so the logs come first.
        for queue in self.busy.list() {
            queue.lock().iter_mut().flat_map(|open| open.spans.iter_mut()).for_each(forget);
        }
        lock(&self.failures.spoiled).retain_mut(|(spans, _)| {
            forget(spans);
            !spans.as_slice().is_empty()
        });
    }

    /// The unreported failures that are known to have come before a write to what `demand` reads.
    pub(crate) fn failures_before(&self, demand: &Demand) -> Result<Vec<Failure>> {
        let (is_read, mut found) = (|spans: &Spans| demand.reads_result_of(spans), Vec::new());
        if !self.failures.are_possible() {
            return Ok(found);
        }
        // Entries move from a log to the list, so the logs come first.
        for queue in self.busy.list().iter().filter(|queue| queue.in_flight.has_failure()) {
            let written = queue.lock()?.spans.latest(Seq::default(), is_read);
            found.extend(written.into_iter().flat_map(|seq| queue.in_flight.failures(seq)));
        }
        let spoiled = &mut *lock(&self.failures.spoiled);
        spoiled.retain(|(_, failure)| !failure.is_reported());
        found.extend(spoiled.iter().filter(|(spans, _)| is_read(spans)).map(|(_, it)| it.clone()));
        Ok(found)
    }
}
