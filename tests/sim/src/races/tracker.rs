//! Follows one item of a stream while it runs, and checks its accesses.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use super::{
    Clock, Dependencies,
    history::{Actor, Mode, Origin},
};
use crate::{
    id::Id,
    memory::Span,
    objects::Item,
    state::State,
    work::{Rows, Step, Work},
};

/// Of the rows of a copy or a fill that have gaps between them, only so many are checked.
const MAX_ROWS: usize = 1024;

pub(crate) struct Tracker<'a> {
    stream: Id,
    clock: Clock,
    dependencies: Option<&'a Dependencies>,
    /// For each conditional node that is running, the ticks of its earlier passes.
    passes: Vec<Range<u64>>,
    /// The running step's position, and its origin once it has made an access.
    position: usize,
    origin: Option<Arc<Origin>>,
    /// The ticks of the work that it has raced with. Each pair is reported once, however many rows it shares.
    rivals: BTreeSet<u64>,
    /// The latest tick that this item has taken.
    latest: u64,
}

impl<'a> Tracker<'a> {
    /// All that `item` waits for has finished.
    pub(crate) fn new(stream: Id, item: &'a Item) -> Self {
        let mut clock = item.queued_after.clone();
        item.after.iter().filter_map(|mark| mark.stamp.get()).for_each(|other| clock.join(other));
        let dependencies = item.dependencies.as_deref();
        let (passes, origin, rivals) = Default::default();
        Self { stream, clock, dependencies, passes, position: 0, origin, rivals, latest: 0 }
    }

    pub(crate) fn into_clock(self) -> Clock {
        self.clock
    }

    pub(crate) fn enter_conditional(&mut self) {
        self.passes.push(self.latest + 1..self.latest + 1);
    }

    pub(crate) fn end_pass(&mut self) {
        if let Some(passes) = self.passes.last_mut() {
            passes.end = self.latest + 1;
        }
    }

    pub(crate) fn leave_conditional(&mut self) {
        self.passes.pop();
    }

    /// Declares what is known of a step before it runs.
    pub(crate) fn begin(&mut self, state: &mut State, step: &Step) {
        (self.position, self.origin) = (step.position, None);
        self.rivals.clear();
        match &step.work {
            Work::Copy { spans, rows } => {
                self.access_rows(state, &Actor::Copy, Mode::Read, &spans[0], &rows[0]);
                self.access_rows(state, &Actor::Copy, Mode::Write, &spans[1], &rows[1]);
            }
            Work::Store { to, rows, actor, .. } => {
                self.access_rows(state, actor, Mode::Write, to, rows)
            }
            Work::Download(from) => self.access(state, &Actor::Copy, Mode::Read, from.addresses()),
            // Either can tell the host how far the stream has come.
            Work::Host(_) | Work::Signal(..) => state.races.host.join(&self.clock),
            // Anything may have written the word, even a kernel whose accesses are unknown.
            Work::Await(..) => self.clock.raise_floor(state.races.now),
            _ => {}
        }
    }

    pub(crate) fn end(&mut self, state: &State, step: &Step) {
        // It may have waited for another thread.
        if matches!(step.work, Work::Host(_)) {
            self.clock.join(&state.races.host);
        }
    }

    fn access_rows(&mut self, state: &mut State, by: &Actor, mode: Mode, span: &Span, rows: &Rows) {
        let start = span.addresses().start;
        for run in rows.offsets.chunk_by(|row, next| row + rows.len == *next).take(MAX_ROWS) {
            let (first, len) = (start + run[0] as u64, (run.len() * rows.len) as u64);
            self.access(state, by, mode, first..first + len);
        }
    }

    /// The running step is about to make this access.
    pub(crate) fn access(&mut self, state: &mut State, by: &Actor, mode: Mode, bytes: Range<u64>) {
        if bytes.is_empty() {
            return;
        }
        let origin = self.origin.take().unwrap_or_else(|| {
            state.races.now += 1;
            self.latest = state.races.now;
            self.clock.add(self.stream, self.latest);
            let node = self.dependencies.map(|all| (all.launch, self.position));
            Arc::new(Origin { actor: by.clone(), stream: self.stream, tick: self.latest, node })
        });
        let conflicts = state.heap.history.access(&origin, mode, bytes, |it| self.follows(it));
        for (earlier, its_mode, bytes) in conflicts {
            if self.rivals.insert(earlier.tick) {
                let pair = [(earlier.actor.clone(), its_mode), (by.clone(), mode)];
                state.races.reports.add(pair, bytes, self.in_this_launch(&earlier).is_some());
            }
        }
        self.origin = Some(origin);
    }

    fn in_this_launch(&self, earlier: &Origin) -> Option<(&Dependencies, usize)> {
        let (dependencies, (launch, position)) = self.dependencies.zip(earlier.node)?;
        (launch == dependencies.launch).then_some((dependencies, position))
    }

    fn follows(&self, earlier: &Origin) -> bool {
        match self.in_this_launch(earlier) {
            Some((dependencies, position)) => {
                position == self.position
                    || self.passes.iter().any(|passes| passes.contains(&earlier.tick))
                    || dependencies.orders(position, self.position)
            }
            None => self.clock.has(earlier.stream, earlier.tick),
        }
    }
}
