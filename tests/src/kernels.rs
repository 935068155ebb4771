//! Safe launches of the kernels in `kernels/suite.cu`.

use cuda_graph::{
    Buffer, Condition, ConstPtr, Context, DeviceBuffer, DevicePtr, Grid, Kernel, Launch, Memory,
    Module, Result,
};

/// The suite's kernels.
pub const PTX: &str = include_str!("../kernels/suite.ptx");

/// What [`Kernels::fold`] makes of `state`, given these values in order.
pub fn folded(state: u32, values: impl IntoIterator<Item = u32>) -> u32 {
    values.into_iter().fold(state, |state, value| state.wrapping_mul(3).wrapping_add(value))
}

/// What [`Kernels::mix`] makes of `out`.
pub fn mixed(out: &[u32], input: &[u32], weight: u32, seed: u32) -> Vec<u32> {
    let hash = input.iter().fold(seed, |hash, &word| hash.wrapping_mul(31).wrapping_add(word));
    let mix =
        |(index, old): (u32, &u32)| old.wrapping_mul(weight).wrapping_add(hash).wrapping_add(index);
    (0..).zip(out).map(mix).collect()
}

/// It is a closure, so that the simulator sees its accesses.
pub(crate) fn define_mix(sim: &cuda_sim::Sim) {
    sim.define_kernel("mix", |call| {
        let words = |at| match call.arg::<u32>(at + 1) {
            0 => Vec::new(),
            len => call.read(call.arg(at), len as usize),
        };
        let out = mixed(&words(0), &words(2), call.arg(4), call.arg(5));
        if !out.is_empty() {
            call.write(call.arg(0), &out);
        }
    });
}

/// See [`Kernels::mix`].
pub type MixKernel = Kernel<(DevicePtr<u32>, u32, ConstPtr<u32>, u32, u32, u32)>;
type Mark = (DevicePtr<u32>, u32, u32, DevicePtr<u32>, u32, DevicePtr<u32>);

/// The kernels that most tests use.
#[derive(Clone)]
pub struct Kernels {
    /// Has the other kernels too.
    pub module: Module,
    /// See [`fold`](Self::fold).
    pub fold: Kernel<(DevicePtr<u32>, u32)>,
    append: Kernel<(DevicePtr<u32>, ConstPtr<u32>)>,
    pub(crate) hold: Kernel<(u64,)>,
    set_condition: Kernel<(Condition, ConstPtr<u32>)>,
    count_down: Kernel<(DevicePtr<u32>,)>,
    mark: Kernel<Mark>,
    mix: MixKernel,
}

impl Kernels {
    /// Loads a module of their own.
    pub fn load(context: &Context) -> Result<Self> {
        let module = Module::from_ptx(context, PTX)?;
        let (fold, append) = (module.kernel("fold")?, module.kernel("append")?);
        let (hold, set_condition) = (module.kernel("hold")?, module.kernel("set_condition")?);
        let (count_down, mark) = (module.kernel("count_down")?, module.kernel("mark")?);
        let mix = module.kernel("mix")?;
        Ok(Self { module, fold, append, hold, set_condition, count_down, mark, mix })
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

    /// Adds a hash of `input` and `seed` to `weight` times each element of `out`. The two may overlap.
    pub fn mix(
        &self,
        out: &DeviceBuffer<u32>,
        input: &DeviceBuffer<u32>,
        weight: u32,
        seed: u32,
    ) -> Launch {
        let args = (out, out.len() as u32, input, input.len() as u32, weight, seed);
        // SAFETY: one thread touches the elements of both.
        unsafe { self.mix.launch(Grid::new(1, 1), args) }
    }

    /// Gives `condition` the first element of `value`.
    pub fn set_condition(&self, condition: &Condition, value: &DeviceBuffer<u32>) -> Launch {
        assert!(!value.is_empty());
        // SAFETY: one thread reads the first element.
        unsafe { self.set_condition.launch(Grid::new(1, 1), (condition, value)) }
    }

    /// Takes 1 from the first element, unless that is 0.
    pub fn count_down(&self, count: &DeviceBuffer<u32>) -> Launch {
        assert!(!count.is_empty());
        // SAFETY: one thread touches the first element.
        unsafe { self.count_down.launch(Grid::new(1, 1), (count,)) }
    }

    /// Appends `id` to a log that has room, and adds 1 to `runs`. If that makes it `trigger`, it sets
    /// `flag` to 1.
    pub fn mark(
        &self,
        (log, id): (&DeviceBuffer<u32>, u32),
        (runs, trigger): (&DeviceBuffer<u32>, u32),
        flag: &DeviceBuffer<u32>,
    ) -> Launch {
        assert!([log, runs, flag].iter().all(|buffer| !buffer.is_empty()));
        let args = (log, log.len() as u32 - 1, id, runs, trigger, flag);
        // SAFETY: one thread touches the first elements, and an entry that the log has room for.
        unsafe { self.mark.launch(Grid::new(1, 1), args) }
    }
}
