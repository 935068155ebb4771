//! CUDA graphs that own what they use.
//!
//! Whatever queued GPU work uses stays alive until that work has finished, and is released soon
//! after on a cleanup thread. So anything here can be dropped at any time, and nodes can be changed
//! while launches are in flight.
//!
//! Work is described by operations: a kernel's [`Launch`], a [`Transfer`], a [`Fill`], a
//! [`HostCall`], an [`EventRecord`] or an [`EventWait`]. The same value can be submitted to a
//! [`Stream`], added to a [`Graph`], [captured](Capture), or replace a node of a graph or of an
//! [`Executable`]. Most programs want a [`Replay`], which keeps a graph in step with named parameters.
//! [`flow`] writes one as steps in order, whose edges are inferred, with loops, branches and checkpoints that run on
//! the device.
//! [`transfer::copy`] moves elements of any layout and type between any two kinds of memory.
//! Other libraries' handles come in through `from_raw`, and their calls through [`Capture::foreign`].
//!
//! ```
//! use cuda_graph::{Context, DeviceBuffer, Fill, Graph, PinnedBuffer, Stream, Transfer};
//!
//! # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
//! # #[cfg(any())]
//! let context = Context::new(0)?;
//! let stream = Stream::new(&context)?;
//! let x = DeviceBuffer::<f32>::zeroed(&context, 4)?;
//! let output = PinnedBuffer::<f32>::zeroed(&context, 4)?;
//!
//! let mut graph = Graph::new(&context)?;
//! let fill = graph.add(Fill::new(&x, 1.0)?.label("fill"), &[])?;
//! graph.add(Transfer::new(&x, &output)?, &[&fill])?;
//!
//! let mut exec = graph.instantiate()?;
//! exec.launch(&stream)?;
//! exec.update_node(&fill, Fill::new(&x, 2.0)?)?; // while the first launch runs
//! exec.launch(&stream)?;
//! drop((x, graph, exec));
//! assert_eq!(*output.read()?, [2.0; 4]); // waits for the launches that write it
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! This crate stands on [`handles`], which owns the driver's objects, and on [`sys`], which calls
//! the driver. Changing a graph or an executable takes `&mut self`, and the rest takes `&self`.

mod base;
mod compile;
mod device;
mod exec;
pub mod flow;
mod graph;
mod memory;
mod op;
mod passes;
mod probe;
mod program;
mod replay;
mod stream;
mod strided;
pub mod transfer;

/// Another library's work as a step of a [`Replay`].
///
/// A library such as cuBLAS, NCCL or a tensor library puts its work on a stream, and often
/// allocates there. A *block* makes that work a step, with
/// [`Sequence::capture`](flow::Sequence::capture) or [`ReplayBuilder::capture`]. Its closure is
/// captured, and is recorded again whenever a parameter that it has asked for changes. With candle,
/// use the crate `cuda-graph-candle`, which does all of this for you.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let a = DeviceBuffer::from_slice(&context, &[1u8])?;
/// let b = DeviceBuffer::from_slice(&context, &[2u8])?;
/// let out = DeviceBuffer::<u8>::zeroed(&context, 1)?;
/// let (mut plan, to, library) = (Replay::builder(&context), out.clone(), context.clone());
/// let x = plan.parameter("x", a);
/// let mut replay = plan.program(|p| {
///     p.capture("copy", move |capture, v| {
///         // A call of the driver stands for the library here.
///         let (from, driver) = (v.get(x)?, library.handle().driver());
///         // SAFETY: the copy uses one byte of each of the two buffers that are declared.
///         unsafe {
///             capture.foreign(|work| {
///                 work.reads(from).writes(&to);
///                 Ok(driver.cuMemcpyAsync(to.address(), from.address(), 1, work.stream())?)
///             })
///         }?;
///         Ok(())
///     })
/// })?;
/// assert_eq!(replay.blocks()[0].not_imported, None);
///
/// replay.rebind().swap(x, &b).apply()?; // records the block again
/// replay.launch(&stream)?;
/// assert_eq!(out.to_vec()?, [2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A block cannot use an [`Input`] or an [`Output`], because those move at each launch and the
/// block would be recorded each time. Copy them in steps of their own. [`Replay::check_pointers`]
/// finds a block whose library has freed memory that the recording points into.
///
/// # Importing
///
/// A replay *imports* each block where it can: the block's nodes become the replay's own, with
/// their attributes. The captured graph stays alive as an owner, which NCCL needs.
///
/// - What the block allocates becomes [scratch memory](flow::Scratch). So the block can run in
///   loops and branches, can be skipped, and shares the arena of a [`ReplayCache`]. It must still
///   free each allocation or give it to [`Foreign::returns`], whose buffer then has the result for
///   as long as you hold it.
/// - The work of one stream keeps only the [edges](flow#edges) that its accesses need. A block with
///   forks keeps the edges that it has. To the steps around it, a block is one step with the
///   accesses of all its nodes.
/// - Copies, fills and this library's own operations show what they touch. Another library's kernel
///   does not, so it is a barrier unless a [`KernelCatalog`](blocks::KernelCatalog) says more.
/// - Its kernels [start early and stand behind gates](ReplayBuilder::optimize) as other steps do. A
///   programmatic edge that the library has made stays one.
/// - A new recording with the same nodes and edges is a patch, which releases the old recording.
///   Any other is a rebuild, whose reason names the block and the first node that differs.
///
/// Moving the block's allocations means finding the pointers to them, but a kernel's arguments have
/// no types. So a block that allocates is recorded at least twice for each change, and a word that
/// has moved with an allocation counts as a pointer into it. In scratch memory, those pointers keep
/// their alignment up to 1,024 bytes.
///
/// # Blocks that are not imported
///
/// [`NotImported`](blocks::NotImported) lists what keeps a block from being imported, and
/// [`Replay::blocks`] says it of each block. Such a block runs as the graph that was captured
/// first. That graph is usually a child node, which the optimizer treats as one step.
///
/// ## Blocks that are recorded for each graph
///
/// Two kinds of block that is not imported cannot be copied from one graph to another:
///
/// - **One that allocates** is moved into the replay's graph, which needs CUDA 12.9. The driver
///   then lets no child of that graph be replaced. So a change to any of the replay's blocks that
///   are not imported is a rebuild.
/// - **One with conditional nodes** is recorded straight into the replay's graph, so a change to it
///   is a rebuild. It cannot have a [`HostCall`], and no other step may be able to run beside it.
///
/// Such a block's closure runs again whenever the replay makes another graph: for a rebuild, for
/// each label that is resumed, and for [profiling and checking](debug). It must ask for the same
/// parameters each time. The replay's other steps are still patched as usual.
///
/// Such a block cannot be skipped, be in a loop or a branch, or be in or after a checkpoint.
/// [`Replay::capture_into`] and [`Replay::compare_with_plain`] refuse a replay that has one.
pub mod blocks {
    pub use crate::{
        compile::NotImported,
        op::{KernelCatalog, KernelKind},
        replay::BlockReport,
    };
}

/// Compiling CUDA C++ at run time, for [`Module::compile`].
pub mod nvrtc {
    pub use crate::op::{Compiled, Source};
}

/// Looking inside the launches of a [`Replay`]: profiling, checking and comparing.
///
/// A program is one graph launch, so the host sees nothing of what happens within it. A replay has
/// three ways to look inside, none of which needs CUPTI or any other tool:
///
/// | To | Use |
/// |---|---|
/// | see where the time goes | [`Replay::profile`] |
/// | find the step that traps, uses a bad address, or writes a NaN | [`Replay::set_checking`], or the environment variable [`CUDA_GRAPH_CHECK`](debug::Checking) |
/// | find the step whose result the optimizer changes | [`Replay::compare_with_plain`] |
///
/// Each launches a second graph, which has small kernels of the library's between the steps. The
/// replay's own graph never has those, so they cost nothing while they are off. The first use of
/// any of the three in a context loads those kernels, which waits for all work that is running on
/// the device.
///
/// To see the graph without running it, use [`Replay::explain`], [`Replay::to_text`] and
/// [`Replay::to_dot`].
///
/// # Other tools
///
/// The simulator, which is the crate `cuda-sim`, finds accesses past the end of a buffer. It also
/// finds races, such as those from a missing edge, even where the result happens to be right.
///
/// compute-sanitizer's memcheck follows a program through its loops and branches. Give it a GPU to
/// itself, because on a shared one it has reported faults in loops that stay in bounds. If a
/// program gives [`DeviceFault`](ErrorKind::DeviceFault) under memcheck and memcheck names no
/// access, check it with [`optimize(false)`](ReplayBuilder::optimize). Its racecheck crashes on
/// loops whose kernels use shared memory, so check those kernels on a stream.
pub mod debug {
    pub use crate::replay::{Checking, Difference, Profile, StepTime};
}

pub use bytemuck::{self, Pod};
pub use cuda_handles::{
    self as handles, CallbackResult, CaptureMode, Completion, Custody, DeviceMemory, Error,
    ErrorKind, MemoryUse, Owner, PinnedMemory, ReadGuard, Result, WriteGuard, flush, sys,
};
pub use half;

pub use crate::{
    base::{
        budget::Budget,
        grid::{Dim3, Grid},
    },
    device::{
        context::Context,
        event::{Event, EventId},
    },
    exec::{Applied, Executable, InstantiateOptions, Reason},
    flow::{
        builder::{ReplayBuilder, Step},
        parameter::{Parameter, Swappable, Value},
        ring::{Input, Output},
        values::Values,
    },
    graph::{Edge, EdgeKind, Graph, Node},
    memory::buffer::{
        Allocate, AnyBuffer, AnyMemory, Buffer, DeviceBuffer, GraphBuffer, GraphMemory, Memory,
        MemoryKind, PinnedBuffer,
    },
    op::{
        Arg, Args, Change, Condition, ConditionalKind, ConstPtr, CopyOperand, CopyParams,
        DevicePtr, EventRecord, EventWait, Fill, FillParams, HostCall, HostScope, Kernel,
        KernelParams, Launch, NodeParams, OperandKind, Operation, ParamType, Priority, Rows,
        Signature, Struct, TensorMap, Transfer, module::Module,
    },
    replay::{CacheBudget, CacheStats, Outputs, Rebind, Replay, ReplayCache},
    stream::{
        Stream,
        capture::{Capture, CaptureOptions, Foreign},
    },
};
