//! Another library's work as a step of a [`Replay`].
//!
//! A library such as cuBLAS, NCCL or a tensor library puts its work on a stream, and often
//! allocates there. A *block* makes that work a step, with
//! [`Sequence::capture`](flow::Sequence::capture) or [`ReplayBuilder::capture`]. Its closure is
//! captured, and is recorded again whenever a parameter that it has asked for changes. With candle,
//! use the crate `cuda-graph-candle`, which does all of this for you.
//!
//! ```
//! # use cuda_graph::*;
//! # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
//! # let stream = Stream::new(&context)?;
//! let a = DeviceBuffer::from_slice(&context, &[1u8])?;
//! let b = DeviceBuffer::from_slice(&context, &[2u8])?;
//! let out = DeviceBuffer::<u8>::zeroed(&context, 1)?;
//! let (mut plan, to, library) = (Replay::builder(&context), out.clone(), context.clone());
//! let x = plan.parameter("x", a);
//! let mut replay = plan.program(|p| {
//!     p.capture("copy", move |capture, v| {
//!         // A call of the driver stands for the library here.
//!         let (from, driver) = (v.get(x)?, library.handle().driver());
//!         // SAFETY: the copy uses one byte of each of the two buffers that are declared.
//!         unsafe {
//!             capture.foreign(|work| {
//!                 work.reads(from).writes(&to);
//!                 Ok(driver.cuMemcpyAsync(to.address(), from.address(), 1, work.stream())?)
//!             })
//!         }?;
//!         Ok(())
//!     })
//! })?;
//! assert_eq!(replay.blocks()[0].not_imported, None);
//!
//! replay.rebind().swap(x, &b).apply()?; // records the block again
//! replay.launch(&stream)?;
//! assert_eq!(out.to_vec()?, [2]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A block cannot use an [`Input`] or an [`Output`], because those move at each launch and the
//! block would be recorded each time. Copy them in steps of their own. [`Replay::check_pointers`]
//! finds a block whose library has freed memory that the recording points into.
//!
//! # Importing
//!
//! A replay *imports* each block where it can: the block's nodes become the replay's own, with
//! their attributes. The captured graph stays alive as an owner, which NCCL needs.
//!
//! - What the block allocates becomes [scratch memory](flow::Scratch). So the block can run in
//!   loops and branches, can be skipped, and shares the arena of a [`ReplayCache`]. It must still
//!   free each allocation or give it to [`Foreign::returns`], whose buffer then has the result for
//!   as long as you hold it.
//! - The work of one stream keeps only the [edges](flow#edges) that its accesses need. A block with
//!   forks keeps the edges that it has. To the steps around it, a block is one step with the
//!   accesses of all its nodes.
//! - Copies, fills and this library's own operations show what they touch. Another library's kernel
//!   does not, so it is a barrier unless a [`KernelCatalog`] says more.
//! - Its kernels [start early and stand behind gates](ReplayBuilder::optimize) as other steps do. A
//!   programmatic edge that the library has made stays one.
//! - A new recording with the same nodes and edges is a patch, which releases the old recording.
//!   Any other is a rebuild, whose reason names the block and the first node that differs.
//!
//! Moving the block's allocations means finding the pointers to them, but a kernel's arguments have
//! no types. So a block that allocates is recorded at least twice for each change, and a word that
//! has moved with an allocation counts as a pointer into it. In scratch memory, those pointers keep
//! their alignment up to 1,024 bytes.
//!
//! # Blocks that are not imported
//!
//! [`NotImported`] lists what keeps a block from being imported, and
//! [`Replay::blocks`] says it of each block. Such a block runs as the graph that was captured
//! first. That graph is usually a child node, which the optimizer treats as one step.
//!
//! ## Blocks that are recorded for each graph
//!
//! Two kinds of block that is not imported cannot be copied from one graph to another:
//!
//! - **One that allocates** is moved into the replay's graph, which needs CUDA 12.9. The driver
//!   then lets no child of that graph be replaced. So a change to any of the replay's blocks that
//!   are not imported is a rebuild.
//! - **One with conditional nodes** is recorded straight into the replay's graph, so a change to it
//!   is a rebuild. It cannot have a [`HostCall`], and no other step may be able to run beside it.
//!
//! Such a block's closure runs again whenever the replay makes another graph: for a rebuild, for
//! each label that is resumed, and for [profiling and checking](debug). It must ask for the same
//! parameters each time. The replay's other steps are still patched as usual.
//!
//! Such a block cannot be skipped, be in a loop or a branch, or be in or after a checkpoint.
//! [`Replay::capture_into`] and [`Replay::compare_with_plain`] refuse a replay that has one.

#[cfg(doc)]
use crate::*;
pub use crate::{
    compile::NotImported,
    op::{KernelCatalog, KernelKind},
    replay::BlockReport,
};
