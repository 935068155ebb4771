//! Safe launches of the kernels in `kernels/hopper.ptx`, and their bodies for the simulator.

use std::ptr;

use cuda_graph::{
    ConstPtr, Context, DeviceBuffer, DevicePtr, Grid, Kernel, Launch, Module, Result, TensorMap,
    sys::*,
};
use cuda_sim::Sim;

use crate::folded;

const PTX: &str = include_str!("../kernels/hopper.ptx");

pub(crate) fn define(sim: &Sim) {
    for name in ["cluster_size", "in_pairs", "in_fours", "in_sixteens", "in_warps"] {
        sim.define_kernel(name, |call| {
            call.write(call.arg(0), &[call.cluster().iter().product::<u32>()])
        });
    }
    sim.define_kernel("shared_size", |call| call.write(call.arg(0), &[call.shared_bytes()]));
    sim.define_kernel("sum_tile", |call| {
        let start = call.arg::<[u64; 16]>(0)[0] + 4 * u64::from(call.arg::<u32>(1));
        call.write(call.arg(2), &[call.read::<u32>(start, 4).iter().sum::<u32>()]);
    });
    sim.define_kernel("fold_early", |call| {
        call.write(call.arg(0), &[folded(call.read(call.arg(0), 1)[0], [call.arg(1)])]);
    });
}

type SumTile = Kernel<(TensorMap<ConstPtr<u32>>, u32, DevicePtr<u32>)>;

/// The kernels that need compute capability 9.0.
pub struct Hopper(Module);

impl Hopper {
    /// Loads a module of their own.
    pub fn load(context: &Context) -> Result<Self> {
        Module::from_ptx(context, PTX).map(Self)
    }

    /// As [`load`](Self::load), without the one wait that keeps the module from getting the library's, and twins.
    pub fn load_rewritten(context: &Context) -> Result<Self> {
        let lines = PTX.lines().filter(|line| !line.contains("griddepcontrol"));
        Module::from_ptx(context, &Vec::from_iter(lines).join("\n")).map(Self)
    }

    /// Their module.
    pub fn module(&self) -> &Module {
        &self.0
    }

    /// As [`load`](Self::load), from machine code for compute capability 9.0.
    pub fn load_cubin(context: &Context) -> Result<Self> {
        // SAFETY: it is as ptxas wrote it.
        unsafe { Module::from_binary(context, include_bytes!("../kernels/hopper.sm_90.cubin")) }
            .map(Self)
    }

    /// Writes the sum of four words, from an index that is a multiple of four. It runs on one thread.
    pub fn sum_tile(&self) -> Result<SumTile> {
        self.0.kernel("sum_tile")
    }

    /// A map of `words` for [`sum_tile`](Self::sum_tile).
    pub fn map_of(words: &DeviceBuffer<u32>) -> Result<CUtensorMap> {
        let mut map = CUtensorMap::default();
        // SAFETY: the place is valid, and each list has an entry for the one axis.
        words.context().handle().enter(|driver| unsafe {
            Ok(driver.cuTensorMapEncodeTiled(
                &mut map,
                CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
                1,
                ptr::without_provenance_mut(words.address() as usize),
                &(words.len() as u64),
                &0,
                &4,
                &1,
                CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
                CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
                CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )?)
        })?;
        Ok(map)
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

    /// That of [`fold_early`](Self::fold_early).
    pub fn fold_early_kernel(&self) -> Result<Kernel<(DevicePtr<u32>, u32)>> {
        self.0.kernel("fold_early")
    }

    /// As [`Kernels::fold`](crate::Kernels::fold), for either end of a programmatic edge.
    pub fn fold_early(&self, state: &DeviceBuffer<u32>, value: u32) -> Result<Launch> {
        assert!(!state.is_empty());
        let kernel = self.fold_early_kernel()?;
        // SAFETY: one thread touches the first element.
        Ok(unsafe { kernel.launch(Grid::new(1, 1), (state, value)) })
    }
}
