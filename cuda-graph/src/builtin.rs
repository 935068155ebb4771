//! The library's own kernels, from `kernels/builtin.cu`.

use std::sync::OnceLock;

use cuda_handles::{Context, Function, Module, Result};

#[derive(Debug)]
pub(crate) struct Builtins {
    pub(crate) fill64: Function,
    pub(crate) copy: Function,
}

/// Loads the kernels when they are first needed.
#[derive(Debug, Default)]
pub(crate) struct BuiltinCache(OnceLock<Builtins>);

impl BuiltinCache {
    pub(crate) fn get(&self, context: &Context) -> Result<&Builtins> {
        if let Some(builtins) = self.0.get() {
            return Ok(builtins);
        }
        let module = Module::from_ptx(context, include_str!("../kernels/builtin.ptx"))?;
        let (fill64, copy) =
            (module.function("cuda_graph_fill64")?, module.function("cuda_graph_copy")?);
        Ok(self.0.get_or_init(|| Builtins { fill64, copy }))
    }
}
