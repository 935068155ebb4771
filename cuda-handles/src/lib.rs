//! Owned handles to the CUDA driver's objects: who owns each, in which order and on which thread
//! it dies.
//!
//! `cuda-sys`, below, makes the calls. `cuda-graph`, above, describes work in safe types. This
//! layer stands alone for programs that make their own driver calls and want the lifetimes kept:
//! see `examples/raw_graph.rs`, and `tests/users/handles` in the repository for pinned memory and callbacks.
//!
//! - Handles are cheap clones, `Send + Sync`, and hold what they depend on: a [`Function`] its
//!   [`Module`], and everything its [`Context`].
//! - Dropping a handle calls no driver function and waits for nothing. The last clone queues the
//!   object for the cleanup thread; [`flush`] waits for that queue. `close` destroys the object on
//!   the calling thread instead, and reports the driver's error.
//! - Queued work holds its [`Owner`]s until it has finished: through [`Stream::submit`] on a
//!   stream, and through [`GraphEditor::attach`] in a graph.
//! - `from_raw` takes another library's handle, in the [`Custody`] of either, and `as_raw` lends one.
//! - Calls work on any thread, and leave its current context as it was.
//!
//! `docs/ownership.md` in the repository has the whole model. Items that these pages do not show serve
//! `cuda-graph` alone, and can change in any release.

mod access;
mod attachable;
mod callback;
mod cleanup;
mod context;
mod custody;
mod effects;
mod error;
mod event;
mod exec;
mod failure;
mod footprint;
mod footprint_set;
mod graph;
mod handle;
mod launches;
mod memory;
mod module;
mod owner;
mod role;
mod span;
mod stream;
mod stream_id;
mod sync;
mod tenure;
mod trace;
mod unwind;
mod user_object;

pub use cuda_sys as sys;

pub use crate::{
    access::{Access, AccessMode},
    attachable::Attachable,
    callback::{Callback, CallbackResult, CallbackScope},
    cleanup::flush,
    context::{Context, ContextId, MemoryUse, Reclaim},
    custody::Custody,
    effects::{Check, EventUse, HostEffects},
    error::{Error, ErrorKind, Result, unwitnessed},
    event::Event,
    exec::{Executable, ExecutableEditor, Refusal, Remains, Shape, Spare, Teardown},
    failure::Failure,
    footprint::{Footprint, Repeat},
    footprint_set::FootprintSet,
    graph::{Attachment, Graph, GraphEditor},
    handle::Closed,
    launches::{LaunchLog, Launches},
    memory::{ALIGNMENT, DeviceMemory, PinnedMemory, ReadGuard, Reservation, WriteGuard},
    module::{Function, Module, ParamInfo},
    owner::{Owner, OwnerId},
    span::{Reach, Span, Spans},
    stream::{ActiveCapture, CaptureId, CaptureMode, CapturePoint, Completion, HostAccess, Stream},
    stream_id::StreamId,
    user_object::UserObject,
};
