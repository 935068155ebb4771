//! Owners of other libraries' objects, and when they are dropped.
//!
//! Their drops call the driver: a tensor is freed on its stream, and a library's handle waits for
//! the device. Either would spoil a capture, whatever the dropping thread's mode. So they take
//! turns with the context's captures, and wait in a list meanwhile.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

use cuda_sys::Driver;

use super::{Context, current};
use crate::{
    base::{poll::poll_until, sync::lock, unwind::contain},
    cleanup,
    ownership::owner::Owner,
};

pub(super) type Value = Box<dyn Send>;

/// With this many slow drops under way in a context, its other owners wait in the list.
const MOST_SLOW_DROPS: usize = 16;

#[derive(Default)]
pub(super) struct Waiting {
    values: VecDeque<Value>,
    /// Whether the cleanup thread has a retry for them.
    is_watched: bool,
    /// Each helper that is at work on them has a clone.
    helpers: Arc<()>,
    /// How many values have left the list.
    taken: usize,
    /// When the latest drop began.
    latest: Option<Instant>,
}

impl Waiting {
    fn helpers(&self) -> usize {
        Arc::strong_count(&self.helpers) - 1
    }

    /// Whether a helper is getting through the list.
    fn is_moving(&self) -> bool {
        self.helpers() > 0 && self.latest.is_some_and(|began| began.elapsed() < cleanup::SLOW_DROP)
    }

    fn take_next(&mut self) -> Option<Value> {
        self.latest = Some(Instant::now());
        self.values.pop_front().inspect(|_| self.taken += 1)
    }
}

struct Foreign {
    /// The lock only makes it `Sync`.
    value: Mutex<Value>,
    context: Context,
}

impl Drop for Foreign {
    fn drop(&mut self) {
        let value = self.value.get_mut().unwrap_or_else(PoisonError::into_inner);
        let (value, context) = (mem::replace(value, Box::new(())), self.context.clone());
        cleanup::defer(move || {
            let was_watched = {
                let waiting = &mut *lock(&context.0.waiting);
                waiting.values.push_back(value);
                mem::replace(&mut waiting.is_watched, true)
            };
            if !was_watched {
                // Those that are queued behind this one get into the list first, and go to the
                // helper together.
                cleanup::defer(|| context.watch_waiting());
            }
        });
    }
}

impl Context {
    /// An owner for an object of another CUDA library, such as a tensor or a communicator.
    ///
    /// Whichever thread lets go of it last, `value` is dropped on the cleanup thread, with this
    /// context current, and while the context has no capture under way. The drop may wait, for the
    /// device too. [`Custody`](crate::Custody#when-the-owner-is-dropped) has the details.
    pub fn foreign_owner(&self, value: impl Send + 'static) -> Owner {
        let foreign = Foreign { value: Mutex::new(Box::new(value)), context: self.clone() };
        Owner::new(Arc::new(foreign))
    }

    /// For a capture that [began](super::captures::Captures::begin).
    pub(crate) fn capture_ended(&self) {
        if self.captures().end() {
            let context = self.clone();
            cleanup::defer(move || _ = context.drop_waiting());
        }
    }

    fn watch_waiting(self) {
        cleanup::retry(self, |context| {
            let is_any_left = context.drop_waiting();
            lock(&context.0.waiting).is_watched = is_any_left;
            is_any_left.then_some(context)
        });
    }

    fn has_waiting(&self) -> bool {
        !lock(&self.0.waiting).values.is_empty()
    }

    /// For a thread that is about to allocate: lets a helper catch up, unless that is stuck.
    pub(super) fn keep_pace_with_owners(&self) {
        let has_caught_up = || (!lock(&self.0.waiting).is_moving()).then_some(());
        poll_until(Some(Instant::now() + cleanup::FLUSH_PATIENCE), has_caught_up);
    }

    /// For the cleanup thread. Returns whether any is left.
    fn drop_waiting(&self) -> bool {
        let waiting = lock(&self.0.waiting);
        let has_room = waiting.helpers() < MOST_SLOW_DROPS;
        let needs_helper = has_room && !waiting.values.is_empty() && !waiting.is_moving();
        let helper = needs_helper.then(|| (self.clone(), waiting.helpers.clone()));
        // A helper that went on with later ones might never end, and a flush waits for it.
        let end = waiting.taken + waiting.values.len();
        drop(waiting);
        if let Some((context, counted)) = helper {
            cleanup::delegate(move || {
                let is_due = || lock(&context.0.waiting).taken < end && !cleanup::is_exiting();
                while is_due() && context.drop_next() {}
                drop(counted);
            });
        }
        // Holding captures back would not end slow drops.
        self.captures().dropped(has_room && self.has_waiting());
        self.has_waiting()
    }

    /// For a helper. Returns whether the context had no capture under way.
    fn drop_next(&self) -> bool {
        // A failure is tried again later.
        let was_free = self.enter_relaxed(|driver| {
            let turn = self.captures().may_drop(|| self.streams().has_foreign_capture(driver));
            let value = turn.as_ref().and_then(|_| lock(&self.0.waiting).take_next());
            contain(|| drop(value));
            Ok(turn.is_some())
        });
        self.captures().dropped(self.has_waiting());
        was_free.unwrap_or(false)
    }
}

/// Drops the owners of a context that is gone, or that could not be opened.
pub(super) fn drop_without_context(driver: &Driver, owners: impl Send + 'static) {
    let driver = driver.clone();
    let task = move || {
        // Their drops may call the driver, which must not spoil a capture in another context.
        let _ = current::relax(&driver);
        drop(owners);
    };
    cleanup::defer(|| cleanup::delegate(task));
}
