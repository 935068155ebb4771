//! An owner that tells when, and on which thread, it was released.

use std::{
    sync::{Arc, Mutex},
    thread,
};

use cuda_graph::{Owner, flush};

use crate::eventually;

/// The names of the threads that dropped it.
type Drops = Arc<Mutex<Vec<String>>>;

struct Witness(Drops);

impl Drop for Witness {
    fn drop(&mut self) {
        self.0.lock().unwrap().push(thread::current().name().unwrap_or("unnamed").into());
    }
}

/// Watches one owner.
pub struct Probe(Drops);

impl Probe {
    /// A probe, and the owner that it watches.
    pub fn new() -> (Self, Owner) {
        let drops = Drops::default();
        (Self(drops.clone()), Owner::with_bytes(Arc::new(Witness(drops)), 100))
    }

    /// Asserts that the owner is alive even after all pending cleanup.
    #[track_caller]
    pub fn assert_held(&self) {
        flush().unwrap();
        assert_eq!(*self.0.lock().unwrap(), [""; 0], "the owner was released early");
    }

    /// Whether the owner has been dropped.
    pub fn is_released(&self) -> bool {
        !self.0.lock().unwrap().is_empty()
    }

    /// Waits for the release without calling the library, and returns the thread that made it.
    #[track_caller]
    pub fn await_release(&self) -> String {
        eventually("the owner is released", || self.is_released());
        self.0.lock().unwrap().concat()
    }

    /// Asserts that the owner is soon released, once, by the cleanup thread.
    #[track_caller]
    pub fn assert_cleaned_up(&self) {
        assert_eq!(self.await_release(), "cuda-cleanup");
    }
}
