//! The primitives that the cleanup code is written against: the standard library's, or loom's
//! under `--cfg loom`.

use std::sync::{
    PoisonError, TryLockError,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

pub(crate) use self::imp::*;
use crate::base::this_thread;

/// Locks a mutex of the standard library. Every change under our locks is a transaction, so a
/// panic leaves nothing half done and poison means nothing.
#[inline(always)]
pub(crate) fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// As [`lock`], but gives `None` where that would wait.
pub(crate) fn try_lock<T: ?Sized>(
    mutex: &std::sync::Mutex<T>,
) -> Option<std::sync::MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// A mutex that is held around callers' closures, and so can be asked for by the thread that has
/// it.
#[derive(Default)]
pub(crate) struct CheckedMutex<T> {
    mutex: std::sync::Mutex<T>,
    /// The key of the thread that has it, or 0. Only that thread can read its own key here.
    holder: AtomicUsize,
}

pub(crate) struct CheckedGuard<'a, T> {
    pub(crate) value: std::sync::MutexGuard<'a, T>,
    holder: &'a AtomicUsize,
}

impl<T> CheckedMutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { mutex: value.into(), holder: AtomicUsize::new(0) }
    }

    /// Gives `None` if this thread has it already.
    #[inline]
    pub(crate) fn lock(&self) -> Option<CheckedGuard<'_, T>> {
        let thread = this_thread::thread_key();
        if self.holder.load(Relaxed) == thread {
            return None;
        }
        let value = lock(&self.mutex);
        self.holder.store(thread, Relaxed);
        Some(CheckedGuard { value, holder: &self.holder })
    }

    /// Whether this thread has it.
    pub(crate) fn is_locked_here(&self) -> bool {
        self.holder.load(Relaxed) == this_thread::thread_key()
    }

    pub(crate) fn into_inner(self) -> T {
        self.mutex.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Drop for CheckedGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.holder.store(0, Relaxed);
    }
}

#[cfg(not(loom))]
mod imp {
    pub(crate) use std::sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicBool, AtomicPtr},
    };
    use std::{sync::OnceLock, thread, time::Duration};

    /// Parks and wakes one thread. A wake that comes before the park is remembered.
    #[derive(Default)]
    pub(crate) struct Parker(OnceLock<thread::Thread>);

    impl Parker {
        /// Names the thread that parks, before anyone may wake it.
        pub(crate) fn bind(&self, thread: thread::Thread) {
            self.0.get_or_init(|| thread);
        }

        pub(crate) fn park(&self, timeout: Option<Duration>) {
            timeout.map_or_else(thread::park, thread::park_timeout);
        }

        /// Does not allocate, lock or block.
        pub(crate) fn wake(&self) {
            if let Some(thread) = self.0.get() {
                thread.unpark();
            }
        }
    }
}

#[cfg(loom)]
mod imp {
    pub(crate) use loom::sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicBool, AtomicPtr},
    };

    /// The standard library's park token, spelled out. Loom's own `unpark` publishes the caller's
    /// writes at once, even to a thread that never parks, which would hide a missing ordering.
    #[derive(Default)]
    pub(crate) struct Parker(Mutex<bool>, Condvar);

    impl Parker {
        pub(crate) fn bind(&self, _: std::thread::Thread) {}

        /// Never times out, so that a lost wake shows as a deadlock.
        pub(crate) fn park(&self, _: Option<std::time::Duration>) {
            let mut token = self.0.lock().unwrap();
            while !*token {
                token = self.1.wait(token).unwrap();
            }
            *token = false;
        }

        pub(crate) fn wake(&self) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }
    }
}
