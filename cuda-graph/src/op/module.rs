//! Modules, which give typed kernels.
#![allow(unsafe_code)]

use cuda_handles::{self as handles, Result};

use crate::{
    device::context::Context,
    op::{Kernel, Signature, Source},
};

/// Loaded GPU code. Its kernels, and the work that runs them, keep it alive.
///
/// The driver waits for the device's running work before it loads a module, and holds up other
/// threads' launches meanwhile, so load them early. Taking a kernel from one waits for nothing.
///
/// ```
/// use cuda_graph::{DeviceBuffer, DevicePtr, Grid, Module};
/// # let sim = cuda_sim::Sim::new()?;
/// # let ptx = ".version 8.4 .entry scale(.param .u64 x, .param .f32 a, .param .u32 n) {}";
/// # sim.define_kernel("scale", |call| {
/// #     let x = call.read::<f32>(call.arg(0), call.arg::<u32>(2) as usize);
/// #     call.write(call.arg(0), &x.iter().map(|x| x * call.arg::<f32>(1)).collect::<Vec<_>>());
/// # });
/// # let context = cuda_graph::Context::with_driver(sim.driver(), 0)?;
/// # let stream = cuda_graph::Stream::new(&context)?;
///
/// // extern "C" __global__ void scale(float *x, float a, unsigned n)
/// let module = Module::from_ptx(&context, ptx)?;
/// let scale = module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
///
/// let x = DeviceBuffer::from_slice(&context, &[1.0, 2.0, 3.0])?;
/// // SAFETY: the kernel touches the first `n` elements of `x`, which has three.
/// stream.submit(unsafe { scale.launch(Grid::covering(3, 256), (&x, 2.0, 3)) })?;
/// assert_eq!(x.to_vec()?, [2.0, 4.0, 6.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Module(handles::Module);

impl Module {
    /// Compiles CUDA C++ with NVRTC, and loads the PTX as [`from_ptx`](Self::from_ptx) does. `source` is a string, or a
    /// [`Source`] with headers, defines, options and instances of templates.
    ///
    /// NVRTC is opened at run time, from a CUDA toolkit or from NVIDIA's Python wheel. `docs/kernels.md` says where the library
    /// looks for it, and how to do without it.
    ///
    /// ```
    /// use cuda_graph::{DevicePtr, Module};
    /// # let context = cuda_graph::Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    ///
    /// let module = Module::compile(&context, "__global__ void halve(float *x) { *x /= 2; }")?;
    /// let halve = module.kernel::<(DevicePtr<f32>,)>("halve")?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidModule`](crate::ErrorKind::InvalidModule), with the compiler's messages and their lines.
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if no NVRTC fits the driver and the device, with how to get one.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for an unknown option or a NUL within a text, and
    ///   [`File`](crate::ErrorKind::File) for a folder of headers that does not exist.
    pub fn compile(context: &Context, source: impl Into<Source>) -> Result<Self> {
        Self::from_ptx(context, &source.into().compile(context)?.ptx)
    }

    /// Compiles and loads PTX. From compute capability 9.0 on, each kernel first gets a wait for those before it,
    /// so that a [`Replay`](crate::Replay) can start it early, and a twin for the replay to run.
    /// `docs/overlap.md` says what changes.
    ///
    /// # Errors
    /// [`InvalidModule`](crate::ErrorKind::InvalidModule), with the JIT compiler's log.
    pub fn from_ptx(context: &Context, ptx: &str) -> Result<Self> {
        handles::Module::from_ptx_with_waits(context.handle(), ptx).map(Self)
    }

    /// As [`from_ptx`](Self::from_ptx), with the text as it is.
    pub fn from_ptx_unchanged(context: &Context, ptx: &str) -> Result<Self> {
        handles::Module::from_ptx(context.handle(), ptx).map(Self)
    }

    /// Loads a cubin or a fatbin. One that is cut short or in neither format is an error.
    ///
    /// # Safety
    /// The image's contents are as NVIDIA's tools wrote them: the driver trusts its offsets.
    pub unsafe fn from_binary(context: &Context, image: &[u8]) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { handles::Module::from_binary(context.handle(), image) }.map(Self)
    }

    /// The kernel of this name, with parameters of the types `S`.
    ///
    /// The name is the kernel's symbol or its C++ name, such as `blas::scale<float>`. One of several overloads is named with its
    /// parameters, as in `fill(int*, int)`. A fatbin's kernels have only their symbols.
    ///
    /// Each argument goes where the driver says, whatever its type's alignment.
    ///
    /// # Errors
    /// - [`NotFound`](crate::ErrorKind::NotFound), with the kernels that the module has.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the name fits several kernels, or the number or the sizes of
    ///   the parameters differ from the kernel's. With PTX, also if `S` has a float for an integer or a pointer, one of those
    ///   for a float, or a [`ConstPtr`](crate::ConstPtr) that the kernel has a store through.
    pub fn kernel<S: Signature>(&self, name: &str) -> Result<Kernel<S>> {
        Kernel::new(self.0.function(name)?)
    }

    /// The module in the layer below.
    pub fn handle(&self) -> &handles::Module {
        &self.0
    }
}
