//! Safe launches of the kernels in `kernels/hopper.ptx`, and their bodies for the simulator.

use cuda_graph::{Context, DeviceBuffer, DevicePtr, Grid, Kernel, Launch, Module, Result};
use cuda_sim::Sim;

use crate::folded;

pub(crate) fn define(sim: &Sim) {
    for name in ["cluster_size", "in_pairs", "in_fours"] {
        sim.define_kernel(name, |call| {
            call.write(call.arg(0), &[call.cluster().iter().product::<u32>()])
        });
    }
    sim.define_kernel("shared_size", |call| call.write(call.arg(0), &[call.shared_bytes()]));
    sim.define_kernel("fold_early", |call| {
        call.write(call.arg(0), &[folded(call.read(call.arg(0), 1)[0], [call.arg(1)])]);
    });
}

/// The kernels that need compute capability 9.0.
pub struct Hopper(Module);

impl Hopper {
    /// Loads a module of their own.
    pub fn load(context: &Context) -> Result<Self> {
        Module::from_ptx(context, include_str!("../kernels/hopper.ptx")).map(Self)
    }

    /// One of the kernels that write a size to their one argument.
    pub fn kernel(&self, name: &str) -> Result<Kernel<(DevicePtr<u32>,)>> {
        self.0.kernel(name)
    }

    /// A launch of such a kernel. That of `shared_size` needs some shared memory.
    pub fn report(&self, name: &str, grid: Grid, out: &DeviceBuffer<u32>) -> Result<Launch> {
        assert!(!out.is_empty() && (name != "shared_size" || grid.shared_bytes() >= 4));
        // SAFETY: every thread writes the same value to the first element.
        Ok(unsafe { self.kernel(name)?.launch(grid, (out,)) })
    }

    /// As [`Kernels::fold`](crate::Kernels::fold), for either end of a programmatic edge.
    pub fn fold_early(&self, state: &DeviceBuffer<u32>, value: u32) -> Result<Launch> {
        assert!(!state.is_empty());
        let kernel = self.0.kernel::<(DevicePtr<u32>, u32)>("fold_early")?;
        // SAFETY: one thread touches the first element.
        Ok(unsafe { kernel.launch(Grid::new(1, 1), (state, value)) })
    }
}
