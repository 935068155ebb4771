//! What a step does to key-value caches, noted while its closure runs on this thread.
//!
//! A replay runs no host code. With these notes its caller keeps each cache's count of tokens in
//! step with the position on the device, and the program has no cache to declare.

use std::cell::RefCell;

use crate::kv_cache::Advance;

/// Whether the work that a closure queues will run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Eager,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    Recording,
}

pub(crate) struct Journal {
    pub mode: Mode,
    /// One for each cache.
    pub advances: Vec<Advance>,
    /// Whether the closure has asked a cache for its length, which a replay would not do again.
    pub has_read_length: bool,
}

thread_local! {
    static OPEN: RefCell<Option<Journal>> = const { RefCell::new(None) };
}

/// Closes the journal after a panic too.
struct Closer;

impl Drop for Closer {
    fn drop(&mut self) {
        OPEN.take();
    }
}

/// Runs a step's closure. No other is running on this thread.
pub(crate) fn keep<T>(mode: Mode, step: impl FnOnce() -> T) -> (T, Journal) {
    OPEN.set(Some(Journal { mode, advances: Vec::new(), has_read_length: false }));
    let _closer = Closer;
    (step(), OPEN.take().expect("only this function closes the journal"))
}

/// Gives `None` outside a step.
pub(crate) fn with<T>(note: impl FnOnce(&mut Journal) -> T) -> Option<T> {
    OPEN.try_with(|open| open.borrow_mut().as_mut().map(note)).ok().flatten()
}

pub(crate) fn is_open() -> bool {
    with(|_| ()).is_some()
}
