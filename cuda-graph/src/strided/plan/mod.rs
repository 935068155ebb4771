//! Plans a copy from its two layouts. Nothing here calls the driver or touches memory.

mod chunks;
mod launch;
mod route;
mod walk;

pub(crate) use self::{
    chunks::{Chunks, SLOT_BYTES},
    launch::{CopyKernel, KernelPlan},
    route::{Route, Site, has_long_rows, stays_linear},
    walk::{Axis, DESTINATION, SOURCE, Side, Walk},
};
