//! Copies of any layout and element type between the device, pinned memory, ordinary host memory
//! and files.
//!
//! Each operand is a [`View`], or a reference to a slice or a buffer. The library finds the
//! direction from the operands, and slices, transposes and converts the elements on their way.
//!
//! ```
//! use cuda_graph::{Context, DeviceBuffer, half::bf16, transfer::{convert, copy, view}};
//!
//! # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
//! let weights: Vec<f32> = (0..6).map(|n| n as f32).collect();
//! let on_device = view(&DeviceBuffer::<bf16>::zeroed(&context, 4)?)?.reshape(&[2, 2])?;
//!
//! // The last two of three columns, transposed and narrowed, in one pass.
//! let columns = view(&weights)?.reshape(&[2, 3])?.slice(1, 1..)?;
//! copy(convert(columns.transpose()), &on_device, None)?;
//!
//! let mut back = [0i32; 4];
//! copy(convert(on_device.reshape(&[4])?), &mut back, None)?;
//! assert_eq!(back, [1, 4, 2, 5]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | copy now, also between two devices | [`copy`] |
//! | run many copies as one pipeline, with progress | [`Batch`] |
//! | copy a run of elements between views of different shapes | [`copy_linear`] |
//! | change the elements' type on the way | [`convert`] |
//! | copy a `Vec` without waiting for the copy | [`hand_over`] |
//! | copy borrowed memory or a mapped file without waiting | [`pin_scope`], or a [`PinnedBuffer`](crate::PinnedBuffer) |
//! | put a copy between buffers in a graph or a replay | [`Transfer::new`](crate::Transfer::new) |
//! | do that with what host memory or a file holds now | [`Transfer::snapshot`](crate::Transfer::snapshot) |
//! | load a model in the safetensors format | `safetensors::TensorFile`, with the feature `safetensors` |
//!
//! # Routes
//!
//! The library chooses who does a copy from where its operands lie and from their layouts. The route
//! decides how fast the copy is, and never changes its result.
//!
//! | Between | Layout | Route |
//! |---|---|---|
//! | buffers | one run of bytes | one linear copy |
//! | device and pinned | rows of 256 bytes or more, not in a graph | one pitched copy |
//! | device and pinned | a download of 256 KiB or more into runs of under 32 bytes, not in a graph | the ring, since each such write would take a packet of its own on the link |
//! | buffers | any other, or converting | one kernel, which uses pinned memory directly |
//! | device and ordinary memory | one run of up to 64 KiB | the driver's own staging, except for a download on a stream |
//! | device and ordinary memory or a file | any other | the ring |
//! | host and host | any | the host's threads. With a stream, two pinned buffers take a kernel, and one beside a handed-over `Vec` takes the ring. |
//!
//! # The staging ring
//!
//! The device can reach only pinned host memory, so ordinary memory and files pass through a ring of
//! pinned slots of 2 MiB. Up to 16 threads each take the next piece of the host's side, in the order
//! of its memory. A copy or a kernel moves that piece between its slot and its place on the device.
//! So the device does any transposing, and needs no staging memory of its own.
//!
//! In a conversion, the narrower of the two types crosses the link. The host converts with AVX2, or
//! with AVX-512 if it narrows, where the processor has those.
//!
//! The ring grows on demand to at most 128 MiB for each context. [`Context::staging_bytes`] gives
//! its size, and [`Context::trim`] frees it. In a copy of more than 16 MiB, the threads sleep while
//! they wait for the link. In a shorter one they spin, since it would otherwise end noticeably later.
//!
//! Memory that is copied often is best [pinned where it lies](pin_scope), which needs neither the
//! ring nor its threads.
//!
//! # In graphs
//!
//! One run of bytes becomes a copy node, unless both sides are pinned. Any other
//! [`Transfer`](crate::Transfer) becomes a kernel node, because no executable can update a pitched
//! copy. That includes a slice of one row, or of none, of a wider matrix, so that the kind of node
//! does not depend on the number of rows.
//!
//! A kernel node can be updated to any layout, type and memory that also takes a kernel. A change
//! from one kind of node to the other needs a new graph, which a [`Replay`](crate::Replay) builds by
//! itself. A view of a buffer can be a replay's [`Parameter`](crate::Parameter).

mod apart;
mod batch;
mod blocks;
mod deferred;
mod eager;
mod linear;
mod outbox;
mod peer;
mod pin;
mod pipeline;
mod progress;
mod reading;
#[cfg(feature = "safetensors")]
pub mod safetensors;
mod snapshot;
mod task;
mod whole;

use cuda_handles::Result;

pub use self::{
    batch::Batch,
    eager::copy,
    linear::copy_linear,
    pin::{PinScope, Pinnable, pin_scope},
    progress::Progress,
};
use crate::device::context::Context;
pub use crate::{
    memory::view::{
        Converted, DeviceView, Host, HostMut, InFile, IntoView, Pinned, PinnedMut, PinnedPlace,
        PinnedView, Place, Source, Taken, View, ViewGuard, ViewGuardMut, Writable, convert,
        hand_over, view,
    },
    strided::{
        element::{Dynamic, Element, ElementType, F8E4M3, F8E5M2, F8Overflow},
        layout::{MAX_RANK, Order},
    },
};

/// Checks that the library's own kernels are loaded, for a program that wants to learn otherwise at
/// start-up.
///
/// Opening a context loads them all, and succeeds even if that fails, as when memory is short. Then this
/// tries again, which waits for the device's running work, and gives the error. So does the first
/// operation that needs one.
pub fn load_kernels(context: &Context) -> Result<()> {
    context.builtins().load_all(context.handle())
}
