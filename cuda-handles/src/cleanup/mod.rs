//! Deferred cleanup: every driver object and every owner is released on one thread.

#[cfg(all(loom, test))]
mod models;
mod process;
mod queue;
mod thread;

pub use self::process::flush;
pub(crate) use self::{
    process::{defer, defer_waiting, flush_waiting, push, start, watch},
    thread::{Job, Watch, Watching},
};
