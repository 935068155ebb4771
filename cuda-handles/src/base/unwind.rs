//! Keeps panics of user code from unwinding into the driver or the cleanup thread.
#![allow(unsafe_code)]

use std::{
    any::Any,
    mem::{self, ManuallyDrop},
    ops::Deref,
    panic::{self, AssertUnwindSafe},
};

#[cfg(feature = "tracing")]
pub(crate) const TRACE_TARGET: &str = "cuda_handles::cleanup";

/// Runs user code, and swallows its panic. The panic hook has reported it already.
#[inline]
pub(crate) fn contain(code: impl FnOnce()) {
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(code)) {
        dispose(payload);
    }
}

#[cold]
fn dispose(payload: Box<dyn Any + Send>) {
    // The payload's own drop may panic too, and so may a subscriber.
    let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(mem::forget);
    #[cfg(feature = "tracing")]
    let _ = panic::catch_unwind(
        || tracing::warn!(target: TRACE_TARGET, "an owner's drop or a waker panicked"),
    )
    .map_err(mem::forget);
}

/// A value whose drop does not unwind. Two panics in the drop of one list would abort the process.
#[derive(Clone)]
pub(crate) struct Contained<T>(ManuallyDrop<T>);

impl<T> Contained<T> {
    #[inline]
    pub(crate) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T> Deref for Contained<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for Contained<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the value is never used after this drop.
        contain(|| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}
