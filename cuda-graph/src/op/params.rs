//! A node's parameters, for reading.
#![allow(unsafe_code)]

use std::fmt;

use cuda_handles::{Context, Result, sys::CUdeviceptr};

use super::{
    action::Action,
    condition::ConditionalKind,
    copy::{CopyAction, OperandKind, Pitched},
    data::OperationData,
    kernel_action::{KernelAction, Priority},
};
use crate::{base::grid::Grid, device::event::EventId, memory::buffer::MemoryKind};

/// What a node does, from [`Graph::params`](crate::Graph::params) or
/// [`Executable::params`](crate::Executable::params). Its addresses keep nothing alive.
///
/// It prints in one line, such as `copy 64 B from U 0x7f0000000000 to U 0x7f0000000200`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeParams {
    /// Runs a kernel.
    Kernel(KernelParams),
    /// Copies memory.
    Copy(CopyParams),
    /// Fills memory.
    Fill(FillParams),
    /// Calls a function on the host.
    HostCall,
    /// Records this event.
    EventRecord(EventId),
    /// Waits for this event.
    EventWait(EventId),
    /// Does nothing.
    Empty,
    /// Runs an embedded graph.
    Child,
    /// Chooses on the device which of its bodies runs, and how often.
    Conditional(ConditionalKind),
    /// A body of a conditional node.
    Body,
    /// Allocates device memory.
    #[non_exhaustive]
    Allocation {
        /// The same at each launch.
        address: CUdeviceptr,
        /// The size.
        bytes: usize,
    },
    /// Frees the allocation at this address.
    Free(CUdeviceptr),
    /// Another library's node, of a type that this one does not read.
    Other,
}

/// See [`NodeParams`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelParams {
    /// The kernel's name, mangled unless it is `extern "C"`.
    pub name: String,
    /// Its blocks, threads, shared memory and clusters.
    pub grid: Grid,
    /// Whether its blocks can synchronize with each other.
    pub is_cooperative: bool,
    /// Its priority.
    pub priority: Priority,
    /// The bytes of each argument.
    pub args: Vec<Vec<u8>>,
}

/// See [`NodeParams`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyParams {
    /// What is read.
    pub source: CopyOperand,
    /// What is written.
    pub destination: CopyOperand,
    /// The size of a row.
    pub bytes: usize,
    /// The rows in a layer: 1 unless the copy is pitched.
    pub rows: usize,
    /// 1 unless the copy has three dimensions.
    pub layers: usize,
}

/// One side of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyOperand {
    /// How the node has recorded it.
    pub kind: OperandKind,
    /// How it was allocated.
    pub memory: MemoryKind,
    /// The first byte that is copied, or 0 for an array.
    pub address: CUdeviceptr,
    /// The bytes from one row to the next, or 0 if there is one row.
    pub pitch: usize,
    /// The rows from one layer to the next, if there are several layers.
    pub layer_rows: usize,
}

/// See [`NodeParams`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FillParams {
    /// The first byte that is written.
    pub address: CUdeviceptr,
    /// The bits of each element.
    pub value: u64,
    /// The size of an element.
    pub element_bytes: usize,
    /// The size of a row.
    pub bytes: usize,
    /// How many rows there are.
    pub rows: usize,
    /// The bytes from one row to the next, or 0 if there is one row.
    pub pitch: usize,
}

impl KernelAction {
    /// # Safety
    /// The kernel is alive and of `context`.
    unsafe fn describe(&self, context: &Context) -> Result<KernelParams> {
        // SAFETY: the caller's promise.
        let (name, params) = unsafe {
            (self.function.name(context)?, self.function.params(context, self.args.len())?)
        };
        let args = params.iter().filter_map(|p| self.args.get(p.offset..p.offset + p.size));
        Ok(KernelParams {
            name,
            grid: self.grid,
            is_cooperative: self.attributes.is_cooperative,
            priority: self.attributes.priority,
            args: args.map(<[u8]>::to_vec).collect(),
        })
    }
}

impl CopyAction {
    fn describe(&self) -> CopyParams {
        let Pitched { rows, layers, steps } = self.layout();
        let [source, destination] = [0, 1].map(|side| {
            let (operand, steps) = (self.operands[side], steps[side]);
            let offset = if operand.kind == OperandKind::Array { 0 } else { steps.offset([0; 3]) };
            CopyOperand {
                kind: operand.kind,
                memory: operand.memory,
                address: operand.address.wrapping_add(offset as u64),
                pitch: steps.pitch,
                layer_rows: steps.layer_rows,
            }
        });
        CopyParams { source, destination, bytes: self.bytes, rows, layers }
    }
}

impl OperationData {
    /// These are the parts of a node in `context`.
    pub(crate) fn describe(&self, context: &Context) -> Result<NodeParams> {
        Ok(match self.action {
            // SAFETY: the parts hold what their action uses.
            Action::Kernel(ref kernel) => NodeParams::Kernel(unsafe { kernel.describe(context) }?),
            Action::Copy(ref copy) => NodeParams::Copy(copy.describe()),
            Action::Fill(fill) => NodeParams::Fill(FillParams {
                address: fill.to.address,
                value: fill.pattern.bits,
                element_bytes: fill.pattern.size,
                bytes: fill.bytes,
                rows: fill.rows,
                pitch: fill.pitch,
            }),
            Action::Host(_) | Action::ForeignHost(_) => NodeParams::HostCall,
            Action::Record(event) => NodeParams::EventRecord(EventId::of(event.0)),
            Action::Wait(event) => NodeParams::EventWait(EventId::of(event.0)),
            Action::Empty => NodeParams::Empty,
            Action::Child => NodeParams::Child,
            Action::Conditional(kind, _) => NodeParams::Conditional(kind),
            Action::Body => NodeParams::Body,
            Action::Allocation { address, bytes } => NodeParams::Allocation { address, bytes },
            Action::Free { address } => NodeParams::Free(address),
            Action::Other(_) => NodeParams::Other,
        })
    }
}

/// A size such as `2 x 3 x 16 B`, without its leading ones.
fn size(counts: &[usize], bytes: usize) -> String {
    let counts = counts.iter().skip_while(|&&count| count == 1);
    counts.map(|count| format!("{count} x ")).chain([format!("{bytes} B")]).collect()
}

impl fmt::Display for CopyOperand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            OperandKind::Array => self.kind.fmt(f),
            kind => write!(f, "{kind} {:#x}", self.address),
        }
    }
}

impl fmt::Display for NodeParams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel(KernelParams { name, grid, .. }) => {
                let name = cuda_handles::readable_name(name);
                write!(f, "kernel {name}, {} x {}", grid.blocks, grid.threads)
            }
            Self::Copy(CopyParams { source, destination, bytes, rows, layers }) => {
                write!(f, "copy {} from {source} to {destination}", size(&[*layers, *rows], *bytes))
            }
            Self::Fill(FillParams { address, value, bytes, rows, .. }) => {
                write!(f, "fill {} at {address:#x} with {value:#x}", size(&[*rows], *bytes))
            }
            Self::HostCall => f.write_str("host callback"),
            Self::EventRecord(event) => write!(f, "record event {:#x}", event.0),
            Self::EventWait(event) => write!(f, "wait for event {:#x}", event.0),
            Self::Empty => f.write_str("empty"),
            Self::Child => f.write_str("child graph"),
            Self::Conditional(kind) => kind.fmt(f),
            Self::Body => f.write_str("body"),
            Self::Allocation { address, bytes } => write!(f, "allocate {bytes} B at {address:#x}"),
            Self::Free(address) => write!(f, "free {address:#x}"),
            Self::Other => f.write_str("other"),
        }
    }
}
