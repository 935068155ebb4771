//! What the library keeps in each context for its own operations: the kernels of
//! `kernels/builtin.cu`, and scratch memory.

use std::sync::OnceLock;

use cuda_handles::{
    Context, DeviceMemory, Function, MemoryUse, Module, PinnedMemory, Result, unwitnessed,
};

#[derive(Debug)]
pub(crate) struct Kernels {
    pub(crate) fill64: Function,
    pub(crate) copy: Function,
}

#[derive(Debug, Default)]
pub(crate) struct Builtins {
    kernels: OnceLock<Kernels>,
    device_scratch: OnceLock<DeviceMemory>,
    pinned_scratch: OnceLock<PinnedMemory>,
}

pub(crate) const SCRATCH_BYTES: usize = 8;

/// Fills `cell` unless `make` fails. Of two threads that race, one's value is dropped.
fn get_or_make<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}

impl Builtins {
    /// Later, loading would wait for the program's work. What fails here is tried again when it
    /// is needed.
    pub(crate) fn prepare(&self, context: &Context) {
        let _ = unwitnessed(|| {
            let scratch = self.device_scratch(context).and(self.pinned_scratch(context));
            self.kernels(context).and(scratch)
        });
    }

    /// Takes the scratch memory out of `all`.
    pub(crate) fn discount(&self, mut all: MemoryUse) -> MemoryUse {
        all.device =
            all.device.saturating_sub(self.device_scratch.get().map_or(0, DeviceMemory::len));
        all.pinned =
            all.pinned.saturating_sub(self.pinned_scratch.get().map_or(0, PinnedMemory::len));
        all
    }

    pub(crate) fn device_scratch(&self, context: &Context) -> Result<&DeviceMemory> {
        get_or_make(&self.device_scratch, || DeviceMemory::zeroed(context, SCRATCH_BYTES))
    }

    pub(crate) fn pinned_scratch(&self, context: &Context) -> Result<&PinnedMemory> {
        get_or_make(&self.pinned_scratch, || PinnedMemory::zeroed(context, SCRATCH_BYTES))
    }

    pub(crate) fn kernels(&self, context: &Context) -> Result<&Kernels> {
        get_or_make(&self.kernels, || {
            let module = Module::from_ptx(context, include_str!("../kernels/builtin.ptx"))?;
            let fill64 = module.function("cuda_graph_fill64")?;
            Ok(Kernels { fill64, copy: module.function("cuda_graph_copy")? })
        })
    }
}
