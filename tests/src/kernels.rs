//! Safe launches of the kernels in `kernels/suite.cu`.

use cuda_graph::{
    Buffer, ConstPtr, Context, DeviceBuffer, DevicePtr, Grid, Kernel, Launch, Memory, Module,
    Result,
};

/// The suite's kernels.
pub const PTX: &str = include_str!("../kernels/suite.ptx");

/// What [`Kernels::fold`] makes of `state`, given these values in order.
pub fn folded(state: u32, values: impl IntoIterator<Item = u32>) -> u32 {
    values.into_iter().fold(state, |state, value| state.wrapping_mul(3).wrapping_add(value))
}

/// The kernels that most tests use.
#[derive(Clone)]
pub struct Kernels {
    /// Has the other kernels too.
    pub module: Module,
    /// See [`fold`](Self::fold).
    pub fold: Kernel<(DevicePtr<u32>, u32)>,
    append: Kernel<(DevicePtr<u32>, ConstPtr<u32>)>,
    pub(crate) hold: Kernel<(u64,)>,
}

impl Kernels {
    /// Loads a module of their own.
    pub fn load(context: &Context) -> Result<Self> {
        let module = Module::from_ptx(context, PTX)?;
        let (fold, append) = (module.kernel("fold")?, module.kernel("append")?);
        Ok(Self { fold, append, hold: module.kernel("hold")?, module })
    }

    /// Multiplies the first element by 3 and adds `value`.
    #[inline]
    pub fn fold(&self, state: &Buffer<u32, impl Memory>, value: u32) -> Launch {
        assert!(!state.is_empty());
        // SAFETY: one thread touches the first element.
        unsafe { self.fold.launch(Grid::new(1, 1), (state, value)) }
    }

    /// Appends the first element of `value` to a log from [`Rig::log`](crate::Rig::log).
    pub fn append(&self, log: &DeviceBuffer<u32>, value: &Buffer<u32, impl Memory>) -> Launch {
        assert!(!value.is_empty());
        // SAFETY: one thread touches the next entry, and no test makes more than a log holds.
        unsafe { self.append.launch(Grid::new(1, 1), (log, value)) }
    }
}
