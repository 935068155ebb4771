//! Deferred cleanup: owners and driver objects are released off the threads that drop them.

pub(crate) mod attachable;
mod helper;
#[cfg(all(loom, test))]
mod models;
mod process;
mod queue;
mod thread;

pub use self::process::flush;
pub(crate) use self::{
    helper::{SLOW_DROP, await_slow_drops, delegate},
    process::{
        FLUSH_PATIENCE, ReleaseThread, catches_up, defer, is_exiting, on_exit, push, retry, start,
        try_flush, unless_exiting, watch, watch_closely,
    },
    thread::{Job, JobSpace, Watch, Watching},
};
