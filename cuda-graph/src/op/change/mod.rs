//! Partial updates: the fields that a caller names.
#![allow(unsafe_code)]

mod apply;

use std::sync::Arc;

use bytemuck::Pod;
use cuda_handles::{AccessMode, Function, Owner, Result, Span, sys::CUdeviceptr};

use super::{
    Signature,
    args::{Arg, Packer, ParamType},
    kernel::Kernel,
    kernel_action::Priority,
    pattern::Pattern,
    uses::{Field, Uses},
};
use crate::{
    base::grid::Grid,
    memory::buffer::{Buffer, Memory, MemoryKind},
    strided::plan::{DESTINATION, SOURCE},
};

/// New values for some fields of a copy, a fill or a kernel, for [`Graph::change_node`] or
/// [`Executable::change_node`].
///
/// `update_node` replaces a node's whole operation, which you must then be able to describe. A
/// change names only some fields, so it also serves the nodes that another library has captured.
/// The node keeps its other fields with what they use, and lets go of what the replaced ones used.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let (a, b) = (DeviceBuffer::from_slice(&context, &[1u8; 4])?, DeviceBuffer::zeroed(&context, 4)?);
/// let mut graph = Graph::new(&context)?;
/// let copy = graph.add(Transfer::new(&a, &b)?, &[])?;
/// let mut exec = graph.instantiate()?;
///
/// let other = DeviceBuffer::from_slice(&context, &[7u8, 8])?;
/// exec.change_node(&copy, Change::new().source(&other).bytes(2))?;
/// exec.launch(&stream)?;
/// assert_eq!(b.to_vec()?, [7, 8, 0, 0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Limits
/// A [`Transfer`](crate::Transfer) that is strided or converts runs as a kernel and has no such
/// fields, so give its node another transfer with `update_node`. A copy with an array cannot be
/// changed at all. No size can be changed to zero: [disable](crate::Executable::set_enabled) the
/// node instead.
///
/// [`Graph::change_node`]: crate::Graph::change_node
/// [`Executable::change_node`]: crate::Executable::change_node
#[derive(Clone, Debug, Default)]
#[must_use = "a change does nothing until it is applied to a node"]
pub struct Change {
    /// Of the source and the destination.
    operands: [Option<NewOperand>; 2],
    pitches: [Option<usize>; 2],
    bytes: Option<usize>,
    rows: Option<usize>,
    layers: Option<usize>,
    value: Option<Result<Pattern>>,
    function: Option<Function>,
    /// Whether that may write through each of its parameters.
    writes: Vec<bool>,
    grid: Option<Grid>,
    priority: Option<Priority>,
    args: Vec<NewArg>,
}

#[derive(Clone, Debug)]
struct NewOperand {
    /// `None` if the driver must be asked.
    memory: Option<MemoryKind>,
    address: CUdeviceptr,
    room: usize,
    uses: Uses,
}

impl NewOperand {
    fn of<T: Pod>(buffer: &Buffer<T, impl Memory>, mode: AccessMode) -> Self {
        let mut uses = Uses::default();
        uses.buffer(Field::Whole, buffer, mode);
        let (address, room) = (buffer.start(), buffer.bytes().len());
        Self { memory: Some(buffer.kind()), address, room, uses }
    }

    fn raw(address: CUdeviceptr, room: usize, owner: Owner, mode: AccessMode) -> Self {
        let mut uses = Uses::default();
        uses.access(Field::Whole, owner, Span::new(address, room, mode));
        Self { memory: None, address, room, uses }
    }
}

#[derive(Clone, Debug)]
struct NewArg {
    index: usize,
    bytes: Vec<u8>,
    /// By their offsets within the argument.
    uses: Uses,
}

impl Change {
    /// Names no field yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn with_operand(mut self, side: usize, target: NewOperand) -> Self {
        self.operands[side] = Some(target);
        self
    }

    /// Makes a copy read from the start of `buffer`, which must be long enough.
    pub fn source<T: Pod>(self, buffer: &Buffer<T, impl Memory>) -> Self {
        self.with_operand(SOURCE, NewOperand::of(buffer, AccessMode::Read))
    }

    /// Makes a copy or a fill write from the start of `buffer`, which must be long enough.
    pub fn destination<T: Pod>(self, buffer: &Buffer<T, impl Memory>) -> Self {
        self.with_operand(DESTINATION, NewOperand::of(buffer, AccessMode::Write))
    }

    /// Makes a copy read ordinary host memory, anew at each launch. The node then owns that memory,
    /// which cannot be pinned meanwhile.
    pub fn pageable_source<T: Pod + Send + Sync>(self, elements: impl Into<Arc<[T]>>) -> Self {
        let (uses, address, room) = Uses::of_pageable(elements.into());
        self.with_operand(
            SOURCE,
            NewOperand { memory: Some(MemoryKind::Pageable), address, room, uses },
        )
    }

    /// Makes a copy read memory that is not a [`Buffer`]. The driver is asked what kind it is.
    ///
    /// # Safety
    /// `owner` keeps the `bytes` at `address` valid, and the host does not write them while a
    /// launch reads them.
    pub unsafe fn raw_source(self, address: CUdeviceptr, bytes: usize, owner: Owner) -> Self {
        self.with_operand(SOURCE, NewOperand::raw(address, bytes, owner, AccessMode::Read))
    }

    /// As [`raw_source`](Self::raw_source), for what a copy or a fill writes.
    ///
    /// # Safety
    /// `owner` keeps the `bytes` at `address` valid, and the host does not use them while a launch
    /// writes them.
    pub unsafe fn raw_destination(self, address: CUdeviceptr, bytes: usize, owner: Owner) -> Self {
        self.with_operand(DESTINATION, NewOperand::raw(address, bytes, owner, AccessMode::Write))
    }

    /// Sets the size of a copy or a fill, or of each of its rows.
    ///
    /// An operand that is kept must be known to be long enough. That of another library's node is
    /// as long as the buffer that was [declared](crate::Foreign::reads) for it, or else as what the
    /// node was recorded with.
    pub fn bytes(self, bytes: usize) -> Self {
        Self { bytes: Some(bytes), ..self }
    }

    /// Sets how many rows a fill, or each layer of a copy, has.
    pub fn rows(self, rows: usize) -> Self {
        Self { rows: Some(rows), ..self }
    }

    /// Sets how many layers a 3D copy has.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers: Some(layers), ..self }
    }

    /// Sets the bytes from one row of a copy's source to the next.
    pub fn source_pitch(mut self, bytes: usize) -> Self {
        self.pitches[SOURCE] = Some(bytes);
        self
    }

    /// Sets the bytes from one row of the destination to the next.
    pub fn destination_pitch(mut self, bytes: usize) -> Self {
        self.pitches[DESTINATION] = Some(bytes);
        self
    }

    /// Sets a fill's value, which must have the size of its elements.
    pub fn value<T: Pod>(self, value: T) -> Self {
        Self { value: Some(Pattern::of(value)), ..self }
    }

    /// Sets a kernel's priority.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// Sets a kernel's grid. If that has no clusters, the node keeps its own.
    ///
    /// # Safety
    /// As for [`Kernel::launch`], of each node that this is applied to.
    pub unsafe fn grid(self, grid: Grid) -> Self {
        Self { grid: Some(grid), ..self }
    }

    /// Sets the kernel, whose parameters must have the sizes and offsets of the one before.
    ///
    /// # Safety
    /// As for [`Kernel::launch`], of each node that this is applied to.
    pub unsafe fn kernel<S: Signature>(self, kernel: &Kernel<S>) -> Self {
        let mut writes = Vec::new();
        S::extents(|param| writes.push(param.writes));
        Self { function: Some(kernel.handle().clone()), writes, ..self }
    }

    /// Sets the argument at `index`, whose parameter has the type `P`:
    /// `arg::<DevicePtr<f32>>(0, &x)`.
    ///
    /// # Safety
    /// As for [`Kernel::launch`], of each node that this is applied to.
    pub unsafe fn arg<P: ParamType>(mut self, index: usize, value: impl Arg<P>) -> Self {
        let (mut bytes, mut uses) = (vec![0; P::extent().size], Uses::default());
        value.pack(&mut Packer::new(&mut bytes, &mut uses));
        self.args.push(NewArg { index, bytes, uses });
        self
    }
}
