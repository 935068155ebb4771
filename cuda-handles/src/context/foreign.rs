//! Owners of other libraries' objects, and when they are dropped.
//!
//! Their drops call the driver: a tensor is freed on its stream, and a library's handle waits for the
//! device. Either would spoil a capture, whatever the dropping thread's mode. So they take turns with
//! the context's captures, and wait in a list meanwhile.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Mutex, PoisonError},
};

use cuda_sys::Driver;

use super::{Context, current};
use crate::{cleanup, owner::Owner, sync::lock, unwind::contain};

pub(super) type Value = Box<dyn Send>;

/// With this many slow drops under way in a context, its other owners wait in the list.
const MOST_SLOW_DROPS: usize = 16;

/// Only the cleanup thread and its helpers use it.
#[derive(Default)]
pub(super) struct Waiting {
    values: VecDeque<Value>,
    /// Whether the cleanup thread has a retry for them.
    is_watched: bool,
    /// Each helper that is at work on them has a clone.
    helpers: Arc<()>,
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
                // Those that are queued behind this one get into the list first, and go to the helper together.
                cleanup::defer(|| context.watch_waiting());
            }
        });
    }
}

impl Context {
    /// An owner for an object of another CUDA library, such as a tensor or a communicator.
    ///
    /// Whichever thread lets go of it last, `value` is dropped on the cleanup thread, with this context
    /// current, and while the context has no capture under way. New captures wait for such a drop, and
    /// make room for one that has waited 20 ms. After a second they go on regardless.
    ///
    /// The drop may wait, for the device too. After 10 ms all other cleanup goes on without it, on another thread.
    ///
    /// Another library's capture is seen if it has begun before the drop, on a blocking stream or on one
    /// that was lent to or by this library.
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

    /// For the cleanup thread. Returns whether any is left.
    fn drop_waiting(&self) -> bool {
        while self.has_waiting() {
            let (context, helper) = (self.clone(), lock(&self.0.waiting).helpers.clone());
            if Arc::strong_count(&helper) - 1 > MOST_SLOW_DROPS {
                // Holding captures back would not end those drops.
                self.captures().dropped(false);
                return true;
            }
            let step = move || {
                let _counted = &helper;
                context.drop_next()
            };
            if cleanup::delegate(step) {
                break;
            }
        }
        self.captures().dropped(self.has_waiting());
        self.has_waiting()
    }

    /// For a helper. Returns whether it can go on with another.
    fn drop_next(&self) -> bool {
        // A failure is tried again later.
        let was_free = self.enter_relaxed(|driver| {
            let turn = self.captures().may_drop(|| self.streams().has_foreign_capture(driver));
            let value = turn.as_ref().and_then(|_| lock(&self.0.waiting).values.pop_front());
            contain(|| drop(value));
            Ok(turn.is_some())
        });
        self.captures().dropped(self.has_waiting());
        was_free.unwrap_or(false) && self.has_waiting()
    }
}

/// Drops the owners of a context that is gone, or that could not be opened.
pub(super) fn drop_without_context(driver: &Driver, owners: impl Send + 'static) {
    let (driver, mut owners) = (driver.clone(), Some(owners));
    let step = move || {
        // Their drops may call the driver, which must not spoil a capture in another context.
        let _ = current::relax(&driver);
        drop(owners.take());
        false
    };
    cleanup::defer(|| _ = cleanup::delegate(step));
}
