//! Owned handles to the CUDA driver's objects, which are safe to drop at any time.
//!
//! GPU work runs after the call that queued it has returned, so Rust's scopes cannot tell when its
//! memory may be freed. Here queued work holds whatever it uses until it has finished, and a
//! background thread releases that afterwards.
//!
//! `cuda-sys`, below this crate, makes the driver calls. `cuda-graph`, above it, describes work in
//! safe types, and is what most programs want. Use this crate alone if you make your own driver
//! calls and want the lifetimes kept for you:
//!
//! ```
//! use cuda_handles::{Context, DeviceMemory, Stream};
//!
//! # let sim = cuda_sim::Sim::new()?;
//! # let driver = sim.driver();
//! // With a GPU, `driver` comes from `sys::Driver::load()`.
//! let context = Context::new(driver, 0)?;
//! let stream = Stream::new(&context)?;
//! let from = DeviceMemory::from_bytes(&context, &[7; 16])?;
//! let to = DeviceMemory::zeroed(&context, 16)?;
//! // SAFETY: the copy is on this stream, and uses only the 16 bytes of these two allocations.
//! unsafe {
//!     stream.submit([from.owner(), to.owner()], &[], |driver, stream| {
//!         driver.cuMemcpyAsync(to.address(), from.address(), 16, stream)
//!     })?;
//! }
//! drop(from); // The stream holds it until the copy has ended.
//!
//! let mut bytes = [0; 16];
//! to.copy_to(0, &mut bytes)?; // This waits for the copy.
//! assert_eq!(bytes, [7; 16]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The example `raw_graph` does the same with a graph.
//!
//! # Rules
//!
//! - Handles are cheap clones, `Send + Sync`, and hold what they depend on: a [`Function`] its
//!   [`Module`], and everything its [`Context`].
//! - Queued work holds its [`Owner`]s until it has finished: through [`Stream::submit`] on a
//!   stream, and through [`GraphEditor::attach`] in a graph.
//! - Dropping a handle calls no driver function and waits for nothing. The last clone queues the
//!   object for the cleanup thread, and [`flush`] tells what becomes of it there. `close` destroys
//!   the object on the calling thread instead, and reports the driver's error.
//! - `from_raw` takes another library's handle, with a [`Custody`] that says who destroys it, and
//!   `as_raw` lends one of ours.
//! - Calls work on any thread, and leave its current context as it was.
//!
//! Items that these pages do not show serve `cuda-graph` alone, and can change in any release.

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
        stream_id::{CaptureId, StreamId},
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
        ActiveCapture, CaptureMode, CapturePoint, Completion, HostAccess, Rounds, Stream, Tickets,
    },
};
