//! Runs a kernel from its PTX.
//!
//! A module's text is [outlined](outline) when the first of its kernels is needed, and each kernel is
//! [decoded](decode) once into [code](code) that [runs](run) a warp at a time. Decoding never fails: a statement
//! that is not understood in full becomes an instruction that reports it, should a thread get there.

mod code;
mod declaration;
mod decode;
mod number;
mod outline;
mod run;
#[cfg(test)]
mod tests;
mod tokens;
mod variables;

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex, OnceLock, PoisonError},
    time::Duration,
};

pub(crate) use self::{code::Kernel, run::run};
use self::{outline::Outline, variables::Variables};
use crate::{
    Options,
    memory::{Allocation, Heap},
};

/// The PTX of a loaded module, and what has been made of it so far.
pub(crate) struct Program {
    text: Arc<str>,
    timeout: Duration,
    device_memory: usize,
    linked: OnceLock<(Outline, Variables)>,
    kernels: Mutex<HashMap<String, Arc<Kernel>>>,
}

impl Program {
    pub(crate) fn new(text: &str, options: &Options) -> Self {
        let (timeout, device_memory) = (options.kernel_timeout, options.device_memory);
        let (linked, kernels) = Default::default();
        Self { text: text.into(), timeout, device_memory, linked, kernels }
    }

    /// The code of the entry `symbol`, which is the kernel `name` or its twin. A mere outline has none. The first
    /// call allocates the module's variables.
    pub(crate) fn kernel(
        &self,
        (symbol, name): (&str, &str),
        params: &[Range<usize>],
        heap: &mut Heap,
        device: usize,
    ) -> Option<Arc<Kernel>> {
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernel) = kernels.get(symbol) {
            return Some(kernel.clone());
        }
        let (outline, variables) = self.linked.get_or_init(|| {
            let outline = Outline::of(&self.text);
            let variables =
                Variables::allocate(&self.text, &outline, heap, device, self.device_memory);
            (outline, variables)
        });
        outline.entries.get(name).filter(|entry| entry.has_code(&self.text))?;
        let entry = outline.entries.get(symbol)?;
        let kernel = Arc::new(decode::kernel(self, (outline, variables), entry, params));
        kernels.insert(symbol.into(), kernel.clone());
        Some(kernel)
    }

    /// The memory of its variables, which is freed with the module.
    pub(crate) fn allocations(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.linked.get().into_iter().flat_map(|(_, variables)| variables.allocations())
    }
}
