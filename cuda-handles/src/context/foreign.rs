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

use super::Context;
use crate::{cleanup, owner::Owner, sync::lock, unwind::contain};

pub(super) type Value = Box<dyn Send>;

/// Only the cleanup thread uses it.
#[derive(Default)]
pub(super) struct Waiting {
    values: VecDeque<Value>,
    /// Whether that thread has a retry for them.
    is_watched: bool,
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
                cleanup::retry(context, |context| {
                    let is_any_left = context.drop_waiting();
                    lock(&context.0.waiting).is_watched = is_any_left;
                    is_any_left.then_some(context)
                });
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

    /// Returns whether any is left.
    fn drop_waiting(&self) -> bool {
        let (captures, waiting) = (self.captures(), &self.0.waiting);
        let is_any_left = || !lock(waiting).values.is_empty();
        // A failure is tried again later.
        let _ = self.enter_relaxed(|driver| {
            while is_any_left() && captures.may_drop(|| self.streams().has_foreign_capture(driver))
            {
                let value = lock(waiting).values.pop_front();
                contain(|| drop(value));
            }
            Ok(())
        });
        captures.dropped(is_any_left());
        is_any_left()
    }
}
