//! Stands in for a tensor library, which allocates on its stream and launches its own load of the suite's kernels.

use std::{ffi::c_void, ptr};

use cuda_graph::{
    CallbackResult, Capture, Context, Foreign, Module, Result,
    blocks::{KernelCatalog, KernelKind},
    handles::Function,
    sys::{self, CUdeviceptr, CUstream},
};

use crate::PTX;

/// Its kernels, which have no waits.
#[derive(Clone)]
pub struct Library {
    mix: Function,
    follow: Function,
}

/// The library at work on a capturing stream.
pub struct Calls<'a> {
    library: &'a Library,
    stream: CUstream,
}

/// Words on the device: their address, and how many.
pub type Tensor = (CUdeviceptr, u32);

impl Library {
    /// Loads a module of its own.
    pub fn load(context: &Context) -> Result<Self> {
        let module = Module::from_ptx_unchanged(context, PTX)?;
        Ok(Self {
            mix: module.handle().function("mix")?,
            follow: module.handle().function("follow")?,
        })
    }

    /// Says this of `mix`, and nothing of `follow`.
    pub fn catalog(code: KernelKind) -> KernelCatalog {
        KernelCatalog::new(
            move |_, name| if name == "mix" { code.clone() } else { KernelKind::Unknown },
        )
    }

    /// Gives the PTX of `mix`.
    pub fn ptx() -> KernelCatalog {
        Self::catalog(KernelKind::Ptx(PTX.into()))
    }

    /// Captures the calls of `work`.
    ///
    /// # Safety
    /// Each tensor that they are given is there whenever the work runs, and the catalog is right.
    pub unsafe fn record(
        &self,
        capture: &Capture,
        catalog: Option<&KernelCatalog>,
        work: impl FnOnce(&Calls<'_>, &mut Foreign) -> CallbackResult,
    ) -> CallbackResult {
        // SAFETY: the caller's promise, and the module is kept.
        unsafe {
            capture.foreign(|foreign| {
                catalog.into_iter().for_each(|catalog| _ = foreign.kernels(catalog));
                let stream = foreign.keep(self.mix.module().owner()).stream();
                work(&Calls { library: self, stream }, foreign)
            })
        }?;
        Ok(())
    }
}

impl Calls<'_> {
    fn driver(&self) -> &sys::Driver {
        self.library.mix.module().context().driver()
    }

    /// A temporary of any contents.
    pub fn allocate(&self, len: u32) -> Result<Tensor> {
        let mut address = 0;
        // SAFETY: the stream is capturing, and the place is valid.
        unsafe { self.driver().cuMemAllocAsync(&mut address, 4 * len as usize, self.stream) }?;
        Ok((address, len))
    }

    /// Of a temporary.
    pub fn free(&self, (address, _): Tensor) -> Result<()> {
        // SAFETY: the caller of `record` vouches for the tensor.
        Ok(unsafe { self.driver().cuMemFreeAsync(address, self.stream) }?)
    }

    /// Sets each word.
    pub fn fill(&self, (address, len): Tensor, value: u32) -> Result<()> {
        // SAFETY: as above.
        Ok(unsafe { self.driver().cuMemsetD32Async(address, value, len as usize, self.stream) }?)
    }

    /// Copies as many words as both have.
    pub fn copy(&self, to: Tensor, from: Tensor) -> Result<()> {
        let bytes = 4 * to.1.min(from.1) as usize;
        // SAFETY: as above.
        Ok(unsafe { self.driver().cuMemcpyAsync(to.0, from.0, bytes, self.stream) }?)
    }

    fn launch(&self, kernel: &Function, args: &mut [*mut c_void]) -> Result<()> {
        let (kernel, args) = (kernel.as_raw(), args.as_mut_ptr());
        // SAFETY: as above, and each caller gives its kernel's arguments.
        Ok(unsafe {
            self.driver().cuLaunchKernel(
                kernel,
                1,
                1,
                1,
                1,
                1,
                1,
                0,
                self.stream,
                args,
                ptr::null_mut(),
            )
        }?)
    }

    /// As [`Kernels::mix`](crate::Kernels::mix).
    pub fn mix(
        &self,
        mut out: Tensor,
        mut input: Tensor,
        mut weight: u32,
        mut seed: u32,
    ) -> Result<()> {
        let args = &mut [
            (&raw mut out.0).cast(),
            (&raw mut out.1).cast(),
            (&raw mut input.0).cast(),
            (&raw mut input.1).cast(),
            (&raw mut weight).cast(),
            (&raw mut seed).cast(),
        ];
        self.launch(&self.library.mix, args)
    }

    /// A new temporary of `len` words, mixed from `input`.
    pub fn mixed(&self, len: u32, input: Tensor, seed: u32) -> Result<Tensor> {
        let out = self.allocate(len)?;
        self.mix(out, input, 0, seed).map(|()| out)
    }

    /// Copies to `out` the word whose address is in `table`.
    pub fn follow(&self, mut table: CUdeviceptr, mut out: Tensor) -> Result<()> {
        self.launch(&self.library.follow, &mut [(&raw mut table).cast(), (&raw mut out.0).cast()])
    }
}

/// A buffer as the library sees it.
pub fn tensor(buffer: &cuda_graph::DeviceBuffer<u32>) -> Tensor {
    (buffer.address(), buffer.len() as u32)
}
