//! Copies between buffers.

use bytemuck::Pod;
use cuda_handles::{AccessMode, Result};

use super::{
    action::Action,
    copy::{CopyAction, Operand},
    function::RawFunction,
    operation::{Operation, operation_type},
    uses::Field,
};
use crate::buffer::{AnyBuffer, Buffer, Memory, PinnedBuffer, check_lengths};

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

fn lower<T: Pod>(from: &Buffer<T, impl Memory>, to: &Buffer<T, impl Memory>) -> Result<Operation> {
    check_lengths(from.len(), to.len())?;
    from.context().handle().expect_same(to.context().handle().id(), "the destination")?;
    if !from.is_empty() {
        return between(from, to, from.bytes().len());
    }
    let (from, to) = (AnyBuffer::<u8>::scratch_for(from)?, AnyBuffer::<u8>::scratch_for(to)?);
    between(&from.slice(..1)?, &to.slice(1..2)?, 0)
}

fn between<T: Pod>(
    from: &Buffer<T, impl Memory>,
    to: &Buffer<T, impl Memory>,
    bytes: usize,
) -> Result<Operation> {
    let operands = [Operand::of(from), Operand::of(to)].map(|all| Operand { room: bytes, ..all });
    let is_on_host = operands.iter().all(|operand| operand.memory.is_on_host());
    let kernel = is_on_host.then(|| to.context().kernels()).transpose()?.map(|all| &all.copy);
    let copy = CopyAction { operands, bytes, pitched: None, kernel: kernel.map(RawFunction::of) };
    copy.check_overlap()?;

    let mut operation = Operation::new(|| Action::Copy(copy));
    let uses = &mut operation.0.uses;
    uses.buffer(Field::Source, from, AccessMode::Read);
    uses.buffer(Field::Destination, to, AccessMode::Write);
    kernel.inspect(|kernel| uses.keep(Field::Function, kernel.module().owner()));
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
