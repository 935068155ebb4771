//! What the caller knows of another library's kernels.
#![allow(unsafe_code)]

use std::{
    borrow::Cow,
    fmt,
    ops::Range,
    sync::{Arc, Mutex},
};

use cuda_handles::{
    self as handles, Context, ContextId, ErrorKind, Function, GridWait, ParamInfo, Result,
    recoverably, sys::CUfunction,
};
use rustc_hash::FxHashMap;

use super::{function::RawFunction, kernel_action::KernelAction};
use crate::base::{error::invalid, sync::lock};

/// What you vouch for about one of another library's kernels, in a [`KernelCatalog`].
///
/// Each kind but `Unknown` says that the kernel is *direct*:
///
/// - It touches only memory that its arguments point into, so it follows no pointer that it finds
///   in memory. A pointer into a declared buffer or a scratch buffer lets it touch just that
///   buffer, and any other pointer its whole allocation.
/// - Those are plain pointers, aligned to 8 bytes among the arguments, and none marks the end of a
///   temporary.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum KernelKind {
    /// It may touch anything, so it is a [barrier](crate::flow#barriers).
    Unknown,
    /// It is direct, and may write whatever it is given, except for buffers that are declared only
    /// as [read](crate::Foreign::reads).
    ///
    /// It gets edges only from the work that uses the same memory.
    Direct,
    /// It is direct, polls for no other kernel, and writes only its results. Those are the buffers
    /// that are declared as [written](crate::Foreign::writes), and the temporaries of its block
    /// that no `Ptx` kernel has written before.
    ///
    /// It runs beside other readers of its inputs and weights, and a small kernel after it that has
    /// a [wait](crate::Module::from_ptx) starts as soon as it has started.
    ///
    /// cuBLAS's products are of this kind, unless they add to their result or are batched through a
    /// table of pointers. In a capture, cuBLAS allocates its workspace on the stream. If you give
    /// it one with `cublasSetWorkspace`, declare that as written.
    Results,
    /// It is direct, and its module was loaded from this text. The text says which of its arguments
    /// it only reads. A kernel that may write a variable of its module counts as `Unknown`.
    ///
    /// From compute capability 9.0 on, a replay runs its own copy of the kernel, which has a
    /// [wait](crate::Module::from_ptx) and so can start early. The kernel is copied by itself, so
    /// the rest of its module is not compiled again. One that names a variable of its module is not
    /// copied.
    ///
    /// The copy also warms the cache, since a kernel that takes a row with one warp would otherwise
    /// miss it in each pass of its loop. After its wait, it loads up to two of its inputs all at
    /// once. Each of those has at least 8 bytes for each thread of the grid, and at most 256 for
    /// each thread of a block and 32 KiB in all. The results stay the same, but each buffer or
    /// allocation that the kernel is given must exist, even if the kernel does not use it.
    Ptx(Cow<'static, str>),
}

type LookUp = dyn Fn(CUfunction, &str) -> KernelKind + Send + Sync;

/// Tells a replay what another library's kernels touch, so that they can overlap with other work.
///
/// Without one, each such kernel of a [block](crate::blocks) is a barrier. Give the catalog to
/// [`Foreign::kernels`](crate::Foreign::kernels). The caller of
/// [`Capture::foreign`](crate::Capture::foreign) vouches that it is right.
///
/// It keeps each answer, and the copies of kernels that it has loaded. So make one catalog for a
/// library, and clone that.
///
/// ```
/// use cuda_graph::blocks::{KernelCatalog, KernelKind};
/// # const MODEL_PTX: &str = "";
///
/// let catalog = KernelCatalog::new(|_, name| match name {
///     "norm" | "rope" => KernelKind::Ptx(MODEL_PTX.into()),
///     _ if name.starts_with("nvjet") => KernelKind::Results, // cuBLAS's products
///     _ => KernelKind::Unknown,
/// });
/// ```
#[derive(Clone)]
pub struct KernelCatalog(Arc<Entries>);

struct Entries {
    look_up: Box<LookUp>,
    /// By context too, since a copy serves only the context that it was loaded in.
    known: Mutex<FxHashMap<(ContextId, RawFunction), Arc<KnownKernel>>>,
}

/// Which of the memory that a kernel is given it may write.
pub(crate) enum Writes {
    /// And other memory too.
    Anything,
    Arguments,
    Results,
    /// By the places of its parameters, each with whether it may be written through.
    Parameters(Vec<(Range<usize>, bool)>),
}

pub(crate) struct KnownKernel {
    pub(crate) name: String,
    pub(crate) writes: Writes,
    /// The same code with a wait, and with further parameters for the inputs that it
    /// [warms](handles::WARMED_INPUTS).
    pub(crate) copy: Option<Function>,
}

impl KernelCatalog {
    /// Makes a catalog that asks `look_up` about each kernel, with its handle and its name. That
    /// happens when a replay first meets the kernel, after the capture has ended.
    ///
    /// An answer holds for each later kernel with the same handle and name, so keep the library's
    /// modules loaded for as long as the catalog is used.
    pub fn new(look_up: impl Fn(CUfunction, &str) -> KernelKind + Send + Sync + 'static) -> Self {
        Self(Arc::new(Entries { look_up: Box::new(look_up), known: Mutex::default() }))
    }

    /// # Safety
    /// The kernel of `launch` is alive and of `context`.
    pub(crate) unsafe fn find(
        &self,
        context: &Context,
        launch: &KernelAction,
    ) -> Result<Arc<KnownKernel>> {
        let function = RawFunction(launch.function.0, GridWait::MachineCode, None);
        // SAFETY: the caller's promise.
        let name = unsafe { function.name(context) }?;
        let key = (context.id(), function);
        if let Some(known) = lock(&self.0.known).get(&key).filter(|it| it.name == name) {
            return Ok(known.clone());
        }
        let (writes, copy) = match (self.0.look_up)(function.0, &name) {
            KernelKind::Unknown => (Writes::Anything, None),
            KernelKind::Direct => (Writes::Arguments, None),
            KernelKind::Results => (Writes::Results, None),
            KernelKind::Ptx(text) => {
                // SAFETY: the caller's promise.
                let params = unsafe { function.params(context, launch.args.len()) }?;
                read(context, &text, &name, &params)
                    .map_err(|error| error.reporting(format_args!("read the PTX of `{name}`")))?
            }
        };
        let known = Arc::new(KnownKernel { name, writes, copy });
        let _earlier = lock(&self.0.known).insert(key, known.clone());
        Ok(known)
    }
}

/// `params` are those of the library's own kernel.
fn read(
    context: &Context,
    ptx: &str,
    name: &str,
    params: &[ParamInfo],
) -> Result<(Writes, Option<Function>)> {
    let kernel = handles::isolate(ptx, name).ok_or_else(|| {
        invalid("the text has no such kernel, or cannot be read in full")
            .advising("give the text of its module, or another `KernelKind`")
    })?;
    if kernel.writes_variables {
        return Ok((Writes::Anything, None));
    }
    let place = |(index, it): (usize, &ParamInfo)| {
        (it.offset..it.offset + it.size, !kernel.unwritten.contains(&index))
    };
    let writes = Writes::Parameters(params.iter().enumerate().map(place).collect());
    let overlaps = context.overlaps_kernels()?;
    let Some(text) = kernel.copy.as_ref().filter(|_| overlaps) else { return Ok((writes, None)) };
    match recoverably(|| handles::Module::from_ptx_with_waits(context, text)?.function(name)) {
        Ok(copy) => {
            let can_stand_in = copy.grid_wait() == GridWait::First
                && copy
                    .params()
                    .split_last_chunk::<{ 2 * handles::WARMED_INPUTS }>()
                    .is_some_and(|it| it.0 == params);
            Ok((writes, can_stand_in.then_some(copy)))
        }
        // It may name a kernel that was left out.
        Err(error) if error.kind() == ErrorKind::InvalidModule => Ok((writes, None)),
        Err(error) => Err(error),
    }
}

impl fmt::Debug for KernelCatalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KernelCatalog({} kernels)", lock(&self.0.known).len())
    }
}
