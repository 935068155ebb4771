//! What needs no driver object: the error type, locks, polling, and what the calling thread may do.

pub(crate) mod custody;
pub(crate) mod error;
pub(crate) mod poll;
pub(crate) mod stream_id;
pub(crate) mod sync;
pub(crate) mod this_thread;
pub(crate) mod trace;
pub(crate) mod unwind;
