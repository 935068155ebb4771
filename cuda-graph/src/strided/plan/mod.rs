//! Plans a copy from its two layouts. Nothing here calls the driver or touches memory.

mod boxes;
mod chunks;
mod launch;
mod route;
mod walk;

pub(crate) use self::{
    boxes::boxes,
    chunks::{Chunks, SLOT_BYTES, chunk_bytes},
    launch::{CopyKernel, KernelPlan},
    route::{Route, Site, has_long_rows, stays_linear},
    walk::{Axis, BLOCK_BYTES, DESTINATION, MODES, SOURCE, Side, Walk},
};
