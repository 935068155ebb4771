//! Operations that only fill a node's place.

use cuda_handles::{DeviceMemory, PinnedMemory, Result};

use super::{
    action::{Purpose, Shape},
    fill::Fill,
    host::HostCall,
    kernel,
    operation::Operation,
    transfer,
};
use crate::{
    buffer::{DeviceBuffer, Place},
    context::Context,
    grid::Grid,
};

/// An operation that a node of this shape can be updated to, and that uses only what the context
/// keeps anyway.
pub(crate) fn blank(context: &Context, shape: Shape) -> Result<Operation> {
    match shape {
        Shape::Kernel(_) => {
            let (fill, nothing) = (&context.kernels()?.fill64, [0u64; 3]);
            Ok(kernel::lower::<[u64; 3]>(fill, Purpose::Fill, Grid::new(1, 1), nothing))
        }
        Shape::Copy { from: Place::Pinned, .. } => {
            transfer::empty::<PinnedMemory, DeviceMemory>(context)
        }
        Shape::Copy { to: Place::Pinned, .. } => {
            transfer::empty::<DeviceMemory, PinnedMemory>(context)
        }
        Shape::Copy { .. } => transfer::empty::<DeviceMemory, DeviceMemory>(context),
        Shape::Fill => Ok(Fill::new(&DeviceBuffer::<u8>::scratch(context)?, 0)?.into()),
        Shape::Host => Ok(HostCall::new(|_| Ok(())).into()),
    }
}
