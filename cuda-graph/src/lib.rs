//! CUDA graphs for inference engines and solvers.
//!
//! Write your GPU steps in order, as a *program*. The library finds which steps depend on each
//! other, and compiles them to a graph, which a [`Replay`] launches with one call. Whatever queued
//! work uses stays alive until that work has finished, so anything here can be dropped at any time.
//!
//! ```
//! use cuda_graph::{Context, DeviceBuffer, Fill, Replay, Stream, Transfer};
//!
//! # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
//! # #[cfg(any())]
//! let context = Context::new(0)?;
//! let stream = Stream::new(&context)?;
//! let x = DeviceBuffer::<f32>::zeroed(&context, 4)?;
//! let y = DeviceBuffer::<f32>::zeroed(&context, 4)?;
//!
//! let mut replay = Replay::builder(&context).program(|p| {
//!     p.run(Fill::new(&x.slice(..2)?, 1.0)?)?; // These two steps run side by side,
//!     p.run(Fill::new(&x.slice(2..)?, 2.0)?)?;
//!     p.run(Transfer::new(&x, &y)?) // and this one waits for both.
//! })?;
//! replay.launch(&stream)?;
//! drop((x, replay)); // The launch owns what it uses.
//! assert_eq!(y.to_vec()?, [1.0, 1.0, 2.0, 2.0]); // The read waits for the launch.
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Where to look
//!
//! Each step is an *operation*: a kernel's [`Launch`], a [`Transfer`], a [`Fill`], a [`HostCall`],
//! an [`EventRecord`] or an [`EventWait`]. The same value can go in a program, on a [`Stream`] or in
//! a [`Graph`].
//!
//! | To | Start at |
//! |---|---|
//! | compile and launch kernels | [`Module`], [`Kernel`] |
//! | allocate memory | [`Buffer`] |
//! | write a program, with loops and checkpoints on the device | [`flow`] |
//! | change its inputs, or serve many shapes | [`Replay`], [`ReplayCache`] |
//! | make another library's work a step | [`blocks`] |
//! | see what was optimized, where the time goes, or which step fails | [`ReplayBuilder::optimize`], [`debug`] |
//! | copy any layout and element type, or load a model | [`transfer`] |
//! | wire, capture or update a graph node by node | [`Graph`], [`Capture`], [`Executable`] |
//! | learn what a drop does, and how much memory stays held | [`flush`], [`Context::set_memory_budget`] |
//!
//! This crate stands on [`handles`], which owns the driver's objects, and on [`sys`], which calls
//! the driver. Changing a graph or an executable takes `&mut self`, and the rest takes `&self`.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | What it adds |
//! |---|---|
//! | `ndarray` | That crate's arrays and views are operands of copies. |
//! | `safetensors` | `transfer::safetensors` loads models in that format. |
//! | `tracing` | Instantiations, rebuilds, the routes of copies and pauses for cleanup are events. |

mod base;
pub mod blocks;
mod compile;
pub mod debug;
mod device;
mod exec;
pub mod flow;
mod graph;
mod memory;
pub mod nvrtc;
mod op;
mod passes;
mod probe;
mod program;
mod replay;
mod stream;
mod strided;
pub mod transfer;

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
