//! How this crate takes a lock, and makes a shared value once.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use cuda_handles::Result;

/// A panic leaves nothing half done under our locks, so poison means nothing.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fills `cell` unless `make` fails. Of two threads that race, one's value is dropped.
pub(crate) fn get_or_make<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
