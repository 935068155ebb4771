//! How the futures that are pending on a stream are woken.
//!
//! A stream finishes its work in order, so only the first of them is asked about, however many
//! there are.

use std::{collections::BTreeMap, mem, task::Waker};

use super::{queue::Queue, wakers::Place};
use crate::{
    base::{error::Result, sync::lock, this_thread, unwind::contain},
    cleanup::{self, Watch, Watching},
    effects::access::{Patience, Seq},
    ownership::handle::Handle,
};

/// One future's entry, which goes when this is dropped.
pub(super) struct Sleeper {
    queue: Handle<Queue>,
    place: Place,
}

impl Sleeper {
    pub(super) fn new(queue: &Handle<Queue>, end: Seq) -> Self {
        let arrivals = &mut lock(&queue.wakers).arrivals;
        *arrivals += 1;
        Self { queue: queue.clone(), place: (end, *arrivals) }
    }

    /// Has `waker`, and none before it, woken once the work has ended or failed.
    pub(super) fn register(&self, waker: Waker) -> Result<()> {
        let mut list = lock(&self.queue.wakers);
        cleanup::watch_closely((!list.is_watched).then(|| Waking(self.queue.clone())))?;
        list.is_watched = true;
        let replaced = list.wakers.insert(self.place, waker);
        drop(list);
        drop(replaced);
        Ok(())
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        if !this_thread::is_forked() {
            let waker = lock(&self.queue.wakers).wakers.remove(&self.place);
            drop(waker);
        }
    }
}

struct Waking(Handle<Queue>);

impl Watch for Waking {
    fn poll(&mut self, _: bool) -> Watching {
        let queue = &self.0;
        let first = {
            let list = &mut *lock(&queue.wakers);
            list.is_watched = !list.wakers.is_empty();
            list.wakers.first_key_value().map(|(&(end, _), _)| end)
        };
        let Some(first) = first else { return Watching::Done };
        let failed = queue.reach(first, Patience::Poll).is_err();
        let due = {
            let wakers = &mut lock(&queue.wakers).wakers;
            let later = match failed {
                // Each future asks for itself, and gets the error.
                true => BTreeMap::new(),
                false => wakers.split_off(&(queue.in_flight.done().next(), 0)),
            };
            mem::replace(wakers, later)
        };
        due.into_values().for_each(|waker| contain(|| waker.wake()));
        Watching::Continue
    }
}
