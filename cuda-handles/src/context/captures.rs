//! What a context knows of the captures that were begun through this library.

use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicUsize, Ordering},
};

use crate::sync::lock;

#[derive(Default)]
pub(crate) struct Captures {
    under_way: AtomicUsize,
    /// Stands in for the locks of the graphs that are being captured.
    graphs: Mutex<()>,
}

impl Captures {
    /// A stream joins a capture under its own lock, which orders this with whoever uses it next.
    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.under_way.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn began(&self) {
        self.under_way.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn ended(&self) {
        self.under_way.fetch_sub(1, Ordering::Relaxed);
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, ()> {
        lock(&self.graphs)
    }
}
