//! The kernels of `kernels/probe.cu`.

use cuda_handles::Result;

use crate::{
    base::grid::Grid,
    device::context::Context,
    op::{ConstPtr, DevicePtr, Kernel, Signature, Struct},
};

/// Memory that is given as a number. The launch keeps its owner, or is in a graph whose steps do.
pub(super) type Address = u64;

pub(super) type RawLog = Struct<(DevicePtr<u64>, DevicePtr<Entry>, u64)>;
pub(super) type Total = [u64; 2];

pub(super) type Stamp = Kernel<(RawLog, DevicePtr<Total>, DevicePtr<Total>, u32, u32)>;
pub(super) type Scan =
    Kernel<(Struct<(Address, u64, u64, u64, u32)>, DevicePtr<u32>, DevicePtr<u64>, u64)>;
pub(super) type Note = Kernel<(Address, Address, u32, u32, ConstPtr<u64>, Address)>;
pub(super) type Digest = Kernel<(Address, u64, u32, DevicePtr<u64>)>;
pub(super) type LogDigest = Kernel<(RawLog, DevicePtr<u64>, u32)>;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    pub(super) values: [u64; 2],
    pub(super) sites: [u32; 2],
}

pub(super) fn load<S: Signature>(context: &Context, name: &str) -> Result<Kernel<S>> {
    Kernel::new(context.builtins().probes(context.handle())?.function(name)?)
}

/// For a kernel whose threads stride over this many items.
pub(crate) fn striding(items: u64) -> Grid {
    const THREADS: u32 = 256;
    const MOST_BLOCKS: u64 = 1024;
    Grid::new(items.div_ceil(THREADS.into()).clamp(1, MOST_BLOCKS) as u32, THREADS)
}
