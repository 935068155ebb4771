//! Copies between buffers.

use bytemuck::Pod;
use cuda_handles::{AccessMode, Error, ErrorKind, Result};

use super::{
    action::{Action, Operand, Purpose},
    args::{ConstPtr, DevicePtr},
    kernel,
    operation::{Operation, operation_type},
};
use crate::{
    buffer::{Buffer, Memory, PinnedBuffer, Place, check_lengths},
    context::Context,
    grid::Grid,
};

/// The bytes that a thread of the copy kernel moves at a time.
const VECTOR_BYTES: usize = 16;

/// A copy from one buffer to another, in any direction.
///
/// A copy between two pinned buffers runs as a kernel, because the driver's own would block the
/// submitting thread.
#[derive(Clone, Debug)]
#[must_use = "an operation does nothing until it is submitted or put in a graph"]
pub struct Transfer {
    operation: Operation,
}
operation_type!(Transfer);

/// A copy in this direction that changes nothing.
pub(super) fn empty<A: Memory, B: Memory>(context: &Context) -> Result<Operation> {
    let (from, to) = (Buffer::<u8, A>::scratch(context)?, Buffer::<u8, B>::scratch(context)?);
    lower(&from.slice(..1)?, &to.slice(1..2)?)
}

fn lower<T: Pod, A: Memory, B: Memory>(
    from: &Buffer<T, A>,
    to: &Buffer<T, B>,
) -> Result<Operation> {
    check_lengths(from.len(), to.len())?;
    from.context().handle().expect_same(to.context().handle().id(), "the destination")?;
    let bytes = from.bytes().len();
    if bytes == 0 {
        return empty::<A, B>(to.context());
    }
    if from.address().abs_diff(to.address()) < bytes as u64 {
        let cause = "the source and the destination overlap; copy through a third buffer";
        return Err(Error::new(ErrorKind::InvalidArgument, cause));
    }
    if (A::PLACE, B::PLACE) == (Place::Pinned, Place::Pinned) {
        let (copy, grid) = (&to.context().kernels()?.copy, Grid::striding(bytes / VECTOR_BYTES));
        let args = (to, from, bytes as u64);
        return Ok(kernel::lower::<(DevicePtr<T>, ConstPtr<T>, u64)>(
            copy,
            Purpose::Copy,
            grid,
            args,
        ));
    }
    let mut operation = Operation::new(|| Action::Copy {
        from: Operand { place: A::PLACE, address: from.address() },
        to: Operand { place: B::PLACE, address: to.address() },
        bytes,
    });
    operation.0.uses.buffer(from, AccessMode::Read);
    operation.0.uses.buffer(to, AccessMode::Write);
    Ok(operation)
}

impl Transfer {
    /// Copies what `source` holds when the transfer runs. The buffers must have the same length
    /// and context, and not overlap. They may be empty.
    pub fn new<T: Pod>(
        source: &Buffer<T, impl Memory>,
        destination: &Buffer<T, impl Memory>,
    ) -> Result<Self> {
        Self::described(lower(source, destination))
    }

    /// Copies what `source` holds now, each time the transfer runs. It keeps those bytes in pinned
    /// memory of its own.
    pub fn snapshot<T: Pod>(source: &[T], destination: &Buffer<T, impl Memory>) -> Result<Self> {
        let snapshot = check_lengths(source.len(), destination.len())
            .and_then(|()| PinnedBuffer::from_slice(destination.context(), source));
        Self::described(snapshot.and_then(|snapshot| lower(&snapshot, destination)))
    }

    fn described(operation: Result<Operation>) -> Result<Self> {
        Ok(Self { operation: operation.map_err(|error| error.attempting("describe a transfer"))? })
    }
}
