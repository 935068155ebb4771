//! Fills of a buffer with one value.

use bytemuck::Pod;
use cuda_handles::{AccessMode, Result, sys::Version};

use super::{
    action::Action,
    copy::Operand,
    function::RawFunction,
    operation::{Operation, operation_type},
    pattern::{FillAction, Pattern},
    uses::Field,
};
use crate::memory::buffer::{AnyBuffer, Buffer, Memory};

/// The first driver whose executables take a change of a fill of several rows.
const UPDATES_ROWS: Version = Version::new(12, 6);

/// Sets the elements of a buffer to one value, which must have 1, 2, 4 or 8 bytes.
///
/// A fill of 8-byte elements runs as a kernel, because the driver has no such fill. So does a fill
/// of several rows before CUDA 12.6, where an executable cannot update the driver's own. The node
/// then has the type of a kernel, which matters for updates.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let x = DeviceBuffer::<u32>::zeroed(&context, 6)?;
/// stream.submit(Fill::new(&x, 1)?)?;
/// stream.submit(Fill::rows(&x, 7, Rows { count: 2, width: 2, stride: 3 })?)?;
/// assert_eq!(x.to_vec()?, [7, 7, 1, 7, 7, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "an operation does nothing until it is submitted or put in a graph"]
pub struct Fill {
    operation: Operation,
}
operation_type!(Fill);

/// Evenly spaced rows from the start of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// How many rows there are.
    pub count: usize,
    /// The elements in each.
    pub width: usize,
    /// The elements from the start of one to that of the next.
    pub stride: usize,
}

fn lower<T: Pod>(buffer: &Buffer<T, impl Memory>, value: T, rows: Rows) -> Result<Operation> {
    let pattern = Pattern::of(value)?;
    let [bytes, pitch] = [rows.width, rows.stride].map(|count| count.saturating_mul(pattern.size));
    let context = buffer.context();
    let may_need_kernel = pattern.size == 8 || context.handle().driver().version() < UPDATES_ROWS;
    let kernel = may_need_kernel.then(|| context.kernels()).transpose()?.map(|all| &all.fill);
    let mut fill = FillAction {
        to: Operand::of(buffer),
        pattern,
        bytes,
        rows: rows.count,
        pitch: if rows.count > 1 { pitch } else { 0 },
        kernel: kernel.filter(|_| pattern.size == 8 || rows.count > 1).map(RawFunction::of),
        zeroes_allocation: false,
    };
    let mut operation = Operation::empty();
    let uses = &mut operation.0.uses;
    if bytes == 0 || rows.count == 0 {
        fill = fill.emptied(&AnyBuffer::<T>::scratch_for(buffer)?, uses);
        uses.note_empty(Field::Destination, buffer.start(), AccessMode::Write);
    } else {
        fill.check()?;
        uses.buffer(Field::Destination, buffer, AccessMode::Write);
    }
    kernel.inspect(|kernel| uses.keep(Field::Function, kernel.module().owner()));
    operation.0.action = Action::Fill(fill);
    Ok(operation)
}

impl Fill {
    /// Fills all of `buffer`, which may be empty.
    pub fn new<T: Pod>(buffer: &Buffer<T, impl Memory>, value: T) -> Result<Self> {
        Self::rows(buffer, value, Rows { count: 1, width: buffer.len(), stride: buffer.len() })
    }

    /// Fills `rows`, and leaves the elements between them.
    pub fn rows<T: Pod>(buffer: &Buffer<T, impl Memory>, value: T, rows: Rows) -> Result<Self> {
        let operation = lower(buffer, value, rows);
        Ok(Self { operation: operation.map_err(|error| error.reporting("describe a fill"))? })
    }
}
