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

/// What [`Replay::profile`], [`Replay::set_checking`] and [`Replay::compare_with_plain`] take and give.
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
