//! How this crate takes a lock.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic leaves nothing half done under our locks, so poison means nothing.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
