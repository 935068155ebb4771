//! Fills of a buffer with one value.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use cuda_handles::{AccessMode, Error, ErrorKind, Result};

use super::{
    action::{Action, Pattern, Purpose},
    args::DevicePtr,
    kernel,
    operation::{Operation, operation_type},
};
use crate::{
    buffer::{Buffer, Memory},
    grid::Grid,
};

/// Sets every element of a buffer to one value.
///
/// A fill of 8-byte elements runs as a kernel, because the driver has none.
#[derive(Clone, Debug)]
#[must_use = "an operation does nothing until it is submitted or put in a graph"]
pub struct Fill {
    operation: Operation,
}
operation_type!(Fill);

fn lower<T: Pod, M: Memory>(buffer: &Buffer<T, M>, value: &[u8]) -> Result<Operation> {
    if buffer.is_empty() && [1, 2, 4, 8].contains(&value.len()) {
        return lower(&Buffer::<T, M>::scratch(buffer.context())?, value);
    }
    let count = buffer.len();
    let pattern = match value.len() {
        1 => Pattern::U8(pod_read_unaligned(value)),
        2 => Pattern::U16(pod_read_unaligned(value)),
        4 => Pattern::U32(pod_read_unaligned(value)),
        8 => {
            let (fill, grid) = (&buffer.context().kernels()?.fill64, Grid::striding(count));
            let args = (buffer, pod_read_unaligned::<u64>(value), count as u64);
            return Ok(kernel::lower::<(DevicePtr<T>, u64, u64)>(fill, Purpose::Fill, grid, args));
        }
        size => {
            let cause = format!("its elements have {size} bytes, and must have 1, 2, 4 or 8");
            return Err(Error::new(ErrorKind::InvalidArgument, cause));
        }
    };
    let mut operation =
        Operation::new(|| Action::Fill { address: buffer.address(), pattern, count });
    operation.0.uses.buffer(buffer, AccessMode::Write);
    Ok(operation)
}

impl Fill {
    /// Fills `buffer`, which may be empty, with `value`, which must have 1, 2, 4 or 8 bytes.
    pub fn new<T: Pod>(buffer: &Buffer<T, impl Memory>, value: T) -> Result<Self> {
        let operation = lower(buffer, bytes_of(&value));
        Ok(Self { operation: operation.map_err(|error| error.attempting("describe a fill"))? })
    }
}
