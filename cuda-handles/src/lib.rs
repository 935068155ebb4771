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

mod base;
mod bytes;
mod cleanup;
mod context;
mod effects;
mod event;
mod exec;
mod graph;
mod memory;
mod module;
#[doc(hidden)]
pub mod nvrtc;
mod ownership;
mod ptx;
mod stream;

pub use cuda_sys as sys;

pub use crate::{
    base::{
        custody::Custody,
        error::{Error, ErrorKind, Result, recoverably},
        stream_id::StreamId,
    },
    bytes::{
        footprint::{Footprint, Repeat},
        footprint_set::FootprintSet,
        span::{AccessMode, Reach, Span, Spans},
    },
    cleanup::{attachable::Attachable, flush},
    context::{ALIGNMENT, Context, ContextId, MemoryUse, PagingClaim, Reclaim},
    effects::{
        Check, EventUse, HostEffects,
        access::Access,
        callback::{Callback, CallbackResult, CallbackScope},
        failure::Failure,
    },
    event::Event,
    exec::{
        Executable, ExecutableEditor, Refusal, Remains, Shape, Spare, Teardown,
        launches::{LaunchLog, Launches},
    },
    graph::{Attachment, Graph, GraphEditor, user_object::UserObject},
    memory::{DeviceMemory, PinnedMemory, ReadGuard, Reservation, ScopedPin, WriteGuard},
    module::{Function, Module, ParamInfo, Twin, TwinId, readable_name},
    ownership::{
        handle::Closed,
        owner::{Owner, OwnerId},
    },
    ptx::{GridWait, Isolated, ParamKind, WARMED_BYTES, WARMED_INPUTS, isolate, with_waits},
    stream::{
        ActiveCapture, CaptureId, CaptureMode, CapturePoint, Completion, HostAccess, Rounds,
        Stream, Tickets,
    },
};
