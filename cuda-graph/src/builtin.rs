//! What the library keeps in each context for its own operations: the kernels of
//! `kernels/builtin.cu`, and scratch memory.

use std::sync::OnceLock;

use cuda_handles::{Context, DeviceMemory, Function, Module, PinnedMemory, Result};

#[derive(Debug)]
pub(crate) struct Kernels {
    pub(crate) fill64: Function,
    pub(crate) copy: Function,
}

/// Outside this crate it has no name.
#[derive(Debug, Default)]
pub struct Builtins {
    kernels: OnceLock<Kernels>,
    pub(crate) device_scratch: OnceLock<DeviceMemory>,
    pub(crate) pinned_scratch: OnceLock<PinnedMemory>,
}

/// Fills `cell` unless `make` fails. Of two threads that race, one's value is dropped.
pub(crate) fn get_or_make<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}

impl Builtins {
    pub(crate) fn kernels(&self, context: &Context) -> Result<&Kernels> {
        get_or_make(&self.kernels, || {
            let module = Module::from_ptx(context, include_str!("../kernels/builtin.ptx"))?;
            let fill64 = module.function("cuda_graph_fill64")?;
            Ok(Kernels { fill64, copy: module.function("cuda_graph_copy")? })
        })
    }
}
