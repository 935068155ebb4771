//! Modules, which give typed kernels.
#![allow(unsafe_code)]

use cuda_handles::{self as handles, Result};

use crate::{
    device::context::Context,
    op::{Kernel, Signature, Source},
};

/// GPU code that has been loaded, and from which you take [kernels](Self::kernel).
///
/// | You have | Load it with |
/// |---|---|
/// | CUDA C++ | [`compile`](Self::compile), which needs NVRTC where the program runs |
/// | PTX, such as from nvcc in a build script | [`from_ptx`](Self::from_ptx) |
/// | a cubin or a fatbin | [`from_binary`](Self::from_binary) |
///
/// Prefer the first two. The library can neither check the parameter types of machine code nor
/// start its kernels early.
///
/// A module's kernels, and the work that runs them, keep it alive. Load your modules and look up
/// their kernels early. The driver waits for the device's running work before it loads a module, and
/// holds up other threads' launches meanwhile. It can do the same for a kernel that it loads lazily.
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
    /// Compiles CUDA C++ to PTX with NVRTC, NVIDIA's compiler library, and loads that as
    /// [`from_ptx`](Self::from_ptx) does. `source` is a string, or a [`Source`] with headers,
    /// defines, options and instances of templates.
    ///
    /// NVRTC is opened at run time, from a CUDA toolkit or from NVIDIA's Python wheel, so building
    /// your program needs neither. [`Source`] says where the library looks for it, and what it can
    /// compile. If your program must run where there is no NVRTC, make the PTX when you build it,
    /// as `from_ptx` shows.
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
    /// - [`InvalidModule`](crate::ErrorKind::InvalidModule), with the compiler's messages and their
    ///   files and lines.
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if no NVRTC fits the driver and the device.
    ///   The error lists those that were found, says why each does not serve, and gives the `pip`
    ///   command for your driver.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for an unknown option, a malformed
    ///   define or a NUL within a text.
    /// - [`File`](crate::ErrorKind::File) for a folder of headers that does not exist.
    pub fn compile(context: &Context, source: impl Into<Source>) -> Result<Self> {
        Self::from_ptx(context, &source.into().compile(context)?.ptx)
    }

    /// Loads PTX, which the driver compiles for the device.
    ///
    /// Between two dependent kernels of a graph, the GPU is idle while it starts the second. From
    /// compute capability 9.0 on, the second can start beside the first, and wait on the device
    /// until that has ended. This call prepares your kernels for that, so that a
    /// [`Replay`](crate::Replay) can overlap them with no change to your source. Each kernel still
    /// sees all that the ones before it wrote.
    ///
    /// # PTX from a build script
    /// This needs a toolkit where you build, and only the driver where you run. Unlike with NVRTC,
    /// the source can have host code and the standard headers. Name the oldest GPU that you
    /// support, and use a toolkit that is no newer than the oldest driver that you support.
    ///
    /// ```no_run
    /// // build.rs
    /// use std::{env, path::Path, process::Command};
    ///
    /// println!("cargo::rerun-if-changed=kernels");
    /// let ptx = Path::new(&env::var_os("OUT_DIR").unwrap()).join("blas.ptx");
    /// let status = Command::new("nvcc")
    ///     .args(["--ptx", "--gpu-architecture=compute_75", "kernels/blas.cu", "-o"])
    ///     .arg(ptx)
    ///     .status()
    ///     .expect("nvcc is not on the PATH");
    /// assert!(status.success(), "nvcc failed");
    /// ```
    ///
    /// The program then passes `include_str!(concat!(env!("OUT_DIR"), "/blas.ptx"))` to this
    /// function.
    ///
    /// # What is done to your kernels
    /// The text is changed once, before the driver compiles it. On a GPU before compute capability
    /// 9.0 nothing is changed, and [`from_ptx_unchanged`](Self::from_ptx_unchanged) changes nothing
    /// on any.
    ///
    /// | Change | Why |
    /// |---|---|
    /// | Each kernel starts with `griddepcontrol.wait`. | It waits for the kernels that it has started beside. On a stream, or behind an ordinary edge, the wait does nothing and takes no time. |
    /// | Loads lose their `.nc`, and `ldu` becomes `ld`. | The compiler may move such a load above the wait. |
    /// | `.target` is raised to `sm_90`, and `.version` to 7.8. | Those are the first that have the wait. |
    /// | From CUDA 13.0 on, each kernel `k` gets a [twin](#twins) `k$twin` at the end of the text. | A replay runs the twin for small grids and behind gates. |
    ///
    /// The names, the parameters and the line numbers stay as they are, so the raw kernel can be
    /// launched as before.
    ///
    /// The following get no wait, and so start only when the kernels before them have ended. The
    /// device functions that a kernel can reach count as part of it, and a call through a pointer
    /// can reach all those of its module.
    ///
    /// | Left alone | Why |
    /// |---|---|
    /// | a cubin, a fatbin, or a kernel from [`Kernel::from_raw`] | It is machine code. If it has a wait of its own, say so with [`Kernel::assume_waits`]. |
    /// | a kernel that reads `__constant__` memory, a texture or a surface | The wait does not order those reads. |
    /// | a module that has a `griddepcontrol` of its own | Its author has placed the waits. A kernel of it starts early all the same if it waits before its first access and its first branch, and has no `.nc` load. |
    /// | a module for a target before `sm_70` that has volatile loads, `activemask`, or `shfl` or `vote` without `.sync` | It may rely on the threads of a warp to run in lockstep, which a newer target does not promise. |
    /// | a module that the library cannot read in full, or that does not compile with the waits | It is loaded as it is. |
    ///
    /// # Twins
    /// A twin is a copy of a kernel that does three more things. Together they take about 70 ns,
    /// which pays only in a replay. So streams, [`Graph`](crate::Graph)s and captures run the
    /// kernel itself.
    ///
    /// | What a twin does | Why |
    /// |---|---|
    /// | Before the wait, it loads its first and its last parameter. | The cache then has them when the wait ends. |
    /// | Behind the wait, a grid of up to two blocks for each multiprocessor runs `griddepcontrol.launch_dependents`. | That lets the next kernel start. Behind a larger grid, the next kernel would take places that the grid needs. |
    /// | It returns at once if it is given a gate that is closed. | A gate is a word on the device that says whether a short branch or a pass of a loop is to run. Such a body then needs no conditional node. |
    ///
    /// A kernel that may poll never lets the next one start early, because that could fill the GPU
    /// and keep out the kernel that is being polled for. Outside shared memory, an `atom` counts as
    /// polling, and so does a volatile, relaxed or acquiring load. So does a fence for the whole
    /// GPU.
    ///
    /// A replay runs the twin for a step that has a small grid or stands behind a gate, and a
    /// profiler shows the twin under its own name. A kernel that gets no wait, and a fill of 8-byte
    /// elements, run as twins only behind a gate.
    ///
    /// A twin shares its module's variables. When a replay first uses it, it takes the carve-out
    /// and the cluster settings that you have given the kernel with `cuFuncSetAttribute`. It does
    /// not follow later changes, or `cuFuncSetCacheConfig`.
    ///
    /// No twin runs for any of these, though they still start early if they have a wait:
    ///
    /// - A kernel of a module that is left alone, or that was compiled with `-G`.
    /// - A kernel that declares a global variable in its body.
    /// - A kernel of a module in which some kernel has no room for 16 more bytes of parameters.
    /// - A kernel whose twin needs so many more registers that fewer of its blocks would fit on the
    ///   device, or has its parameters at other offsets.
    /// - A kernel of a module that has names like those in a twin, such as `$gate`.
    /// - A cooperative launch, and the kernels within an embedded `Graph` or within a block that is
    ///   [not imported](crate::blocks::NotImported).
    ///
    /// Twins double the compiler's work, so the driver compiles such a module on up to 8 threads,
    /// which it can from CUDA 13.0 on. The load then takes about as long as without them,
    /// unless the host has few cores.
    ///
    /// # Errors
    /// [`InvalidModule`](crate::ErrorKind::InvalidModule), with the JIT compiler's log.
    pub fn from_ptx(context: &Context, ptx: &str) -> Result<Self> {
        handles::Module::from_ptx_with_waits(context.handle(), ptx).map(Self)
    }

    /// As [`from_ptx`](Self::from_ptx), but gives the driver the text as it is. The kernels get no
    /// wait and no twin, so a replay starts them early only if they have a wait of their own.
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

    /// The kernel of this name. The [signature](Signature) `S` lists the types of its parameters,
    /// as in `module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")`.
    ///
    /// # Names
    /// A kernel has the name that it has in C++, so it needs no `extern "C"`. That holds for PTX
    /// from any compiler, and for cubins. The kernels of a fatbin have only their mangled names.
    ///
    /// | Kernel | Name |
    /// |---|---|
    /// | in a namespace | `blas::scale`; leave out an anonymous namespace |
    /// | an instance of a template | `scale<float>`, `tile<unsigned, 32>` |
    /// | one of several overloads | `fill(int *, int)` |
    /// | any | its mangled name, which [`Kernel::name`] gives |
    ///
    /// A module has only those instances of a template that were [asked for](Source::template).
    ///
    /// # What is checked
    /// The number and the sizes of the parameters are always checked against `S`. Each argument
    /// then goes where the driver says that the kernel reads it, whatever the alignment of its Rust
    /// type. Where the module has PTX, these mistakes are refused too:
    ///
    /// | The kernel has | The signature has | Use instead |
    /// |---|---|---|
    /// | an integer or a pointer | `f32` or `f64` | an integer, a `DevicePtr` or a `ConstPtr` |
    /// | a `float` or a `double` | an integer, a pointer or a `Condition` | `f32` or `f64` |
    /// | a store or an atomic update through a pointer | a `ConstPtr`, also within a `Struct` | a `DevicePtr` |
    ///
    /// The last matters because a replay lets steps that only read a buffer run side by side. It is
    /// refused even if your arguments would keep the kernel from reaching that store.
    ///
    /// A mangled name also has the types that pointers point to. So unless the kernel is
    /// `extern "C"`, a pointer to `f32` is refused for a `double *`, and one to `f64` for a `float *`.
    ///
    /// # Limits
    /// The check refuses only what the PTX makes certain, which is why [`Kernel::launch`] is still
    /// `unsafe`.
    ///
    /// - PTX does not tell the sign of an integer, the type that a pointer points to, or the types
    ///   of a struct's fields. Some compilers declare all numbers as plain bits.
    /// - A [`Pod`](crate::Pod) type of your own passes for anything of its size, and a pointer to
    ///   any type but those two floats for any pointer.
    /// - A write is not seen if its pointer is chosen among several, is tested for equality with
    ///   another, is loaded from memory, goes to a function that is not inlined, or is in a
    ///   [`TensorMap`](crate::TensorMap).
    ///
    /// The driver does not say how many parameters a kernel has, and compute-sanitizer reports a
    /// query past the last one as an error. So the library counts them in the PTX or the cubin, or
    /// else reads them from a node. Before CUDA 13.0, one case may still make driver calls that
    /// fail and do no harm: a kernel that was compiled for one shape of block (`.reqntid`), and
    /// comes from a fatbin or through [`Kernel::from_raw`].
    ///
    /// # Errors
    /// - [`NotFound`](crate::ErrorKind::NotFound), with a list of the kernels that the module has.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the name fits several kernels,
    ///   which the error lists, or if `S` fails one of the checks above.
    pub fn kernel<S: Signature>(&self, name: &str) -> Result<Kernel<S>> {
        Kernel::new(self.0.function(name)?)
    }

    /// The module in the layer below.
    pub fn handle(&self) -> &handles::Module {
        &self.0
    }
}
