//! What the library keeps in each context for its own operations: the kernels of
//! `kernels/`, and scratch memory.

use std::sync::{Mutex, OnceLock};

use cuda_handles::{
    Context, DeviceMemory, Function, MemoryUse, Module, PinnedMemory, Result, recoverably,
    sys::CUdevice_attribute as Attribute,
};

use crate::{
    base::sync::{get_or_make, lock},
    strided::plan::CopyKernel,
};

#[derive(Clone, Debug)]
pub(crate) struct Kernels {
    pub(crate) fill: Function,
    pub(crate) copy: Function,
    pub(crate) copy_blocks: Function,
}

#[derive(Debug, Default)]
pub(crate) struct Builtins {
    prepared: OnceLock<()>,
    /// Held while a module is loaded.
    loading: Mutex<()>,
    kernels: OnceLock<Kernels>,
    programs: [OnceLock<Function>; CopyKernel::ALL.len()],
    flow: OnceLock<Module>,
    probes: OnceLock<Module>,
    device_scratch: OnceLock<DeviceMemory>,
    pinned_scratch: OnceLock<PinnedMemory>,
}

pub(crate) const SCRATCH_BYTES: usize = 8;

/// A transfer kernel's name, and its PTX for every GPU and for those with conversion instructions.
fn source(program: CopyKernel) -> (&'static str, [&'static str; 2]) {
    macro_rules! source {
        ($name:literal, $newer:literal) => {
            (
                concat!("cuda_graph_", $name),
                [
                    include_str!(concat!("../../kernels/", $name, ".ptx")),
                    include_str!(concat!("../../kernels/", $name, $newer, ".ptx")),
                ],
            )
        };
    }
    match program {
        CopyKernel::Move => source!("move", ""),
        CopyKernel::Transpose => source!("transpose", ""),
        CopyKernel::TransposeWide => source!("transpose_wide", ""),
        CopyKernel::ConvertGroups => source!("convert_groups", ".sm_89"),
        CopyKernel::ConvertElements => source!("convert_elements", ".sm_89"),
        CopyKernel::ConvertTiles => source!("convert_tiles", ".sm_89"),
        CopyKernel::Deep => source!("deep", ""),
    }
}

/// The device's compute capability as a target names it, such as 89 for 8.9.
pub(crate) fn capability(context: &Context) -> Result<u32> {
    let major = context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok((major * 10 + minor).unsigned_abs())
}

impl Builtins {
    /// Every way to load a kernel waits for the device's running work, which may be waiting for the
    /// caller. So all are loaded before the program can have queued any, and a second thread that
    /// opens the context waits for that. What fails here is tried again when it is needed.
    pub(crate) fn prepare(&self, context: &Context) {
        self.prepared.get_or_init(|| {
            let _ = recoverably(|| {
                let scratch = self.device_scratch(context).and(self.pinned_scratch(context));
                self.load_all(context).and(scratch)
            });
        });
    }

    pub(crate) fn load_all(&self, context: &Context) -> Result<()> {
        self.kernels(context)?;
        CopyKernel::ALL
            .into_iter()
            .try_for_each(|program| self.program(context, program).map(drop))?;
        self.flow(context).map(drop)
    }

    /// Fills `cell` unless `load` fails. Each load waits for the device, so of several threads that
    /// miss the same module, only one loads it.
    fn load_once<'a, T>(
        &self,
        context: &Context,
        cell: &'a OnceLock<T>,
        load: impl FnOnce() -> Result<T>,
    ) -> Result<&'a T> {
        if let Some(loaded) = cell.get() {
            return Ok(loaded);
        }
        // `enter` keeps a forked child from the lock, and a host callback, for which the load may
        // be waiting.
        context.enter(|_| {
            let _loading = lock(&self.loading);
            get_or_make(cell, load)
        })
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

    pub(crate) fn program(&self, context: &Context, program: CopyKernel) -> Result<&Function> {
        self.load_once(context, &self.programs[program as usize], || {
            let (name, builds) = source(program);
            Module::from_ptx_with_waits(context, builds[usize::from(capability(context)? >= 89)])?
                .function(name)
        })
    }

    /// The helper kernels of programs.
    pub(crate) fn flow(&self, context: &Context) -> Result<&Module> {
        self.load_once(context, &self.flow, || {
            Module::from_ptx_with_waits(context, include_str!("../../kernels/flow.ptx"))
        })
    }

    /// They are not loaded with the others, since all that uses them waits for the device anyway.
    pub(crate) fn probes(&self, context: &Context) -> Result<&Module> {
        self.load_once(context, &self.probes, || {
            Module::from_ptx_with_waits(context, include_str!("../../kernels/probe.ptx"))
        })
    }

    pub(crate) fn kernels(&self, context: &Context) -> Result<&Kernels> {
        self.load_once(context, &self.kernels, || {
            let module =
                Module::from_ptx_with_waits(context, include_str!("../../kernels/builtin.ptx"))?;
            let fill = module.function("cuda_graph_fill")?;
            let copy = module.function("cuda_graph_copy")?;
            Ok(Kernels { fill, copy, copy_blocks: module.function("cuda_graph_copy_blocks")? })
        })
    }
}
