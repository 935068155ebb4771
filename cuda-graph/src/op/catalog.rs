//! What the caller knows of another library's kernels.
#![allow(unsafe_code)]

use std::{
    borrow::Cow,
    fmt,
    ops::Range,
    sync::{Arc, Mutex},
};

use cuda_handles::{
    self as handles, Context, ErrorKind, Function, GridWait, ParamInfo, Result, recoverably,
    sys::CUfunction,
};
use rustc_hash::FxHashMap;

use super::{function::RawFunction, kernel_action::KernelAction};
use crate::base::{error::invalid, sync::lock};

/// What is known of one of another library's kernels.
///
/// Each kind but `Unknown` says that the kernel is *direct*:
/// - It touches only memory that its arguments point into: the buffer, where one is declared or is a scratch buffer, and
///   else the allocation. So it follows no pointer that it finds in memory.
/// - Those are plain pointers, aligned to 8 bytes among the arguments, and none marks the end of a temporary.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum KernelKind {
    /// It may touch anything.
    Unknown,
    /// It may write whatever it is given, except for buffers that are declared only as [read](crate::Foreign::reads).
    Direct,
    /// It polls for no other kernel, and writes only buffers that are declared as [written](crate::Foreign::writes), and those temporaries of its block
    /// that no kernel with `Ptx` has written before. cuBLAS's products are such, unless they add to their result or
    /// are batched through a table of pointers. A workspace from `cublasSetWorkspace` must be declared.
    Results,
    /// This is the text that its module was loaded from, which says what it only reads. Where it can, a replay runs its
    /// own copy of the kernel, which has a [wait](crate::Module::from_ptx) and loads small inputs ahead. So each buffer
    /// or allocation that it is given must exist, even if it does not use that.
    Ptx(Cow<'static, str>),
}

type LookUp = dyn Fn(CUfunction, &str) -> KernelKind + Send + Sync;

/// Says what is known of another library's kernels, for [`Foreign::kernels`](crate::Foreign::kernels).
///
/// It keeps each answer, and the copies of kernels that it has loaded. So make one for a library and clone that.
#[derive(Clone)]
pub struct KernelCatalog(Arc<Entries>);

struct Entries {
    look_up: Box<LookUp>,
    known: Mutex<FxHashMap<RawFunction, Arc<KnownKernel>>>,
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
    /// The same code with a wait, and with further parameters for the inputs that it [warms](handles::WARMED_INPUTS).
    pub(crate) copy: Option<Function>,
}

impl KernelCatalog {
    /// `look_up` is given a kernel and its name, when a replay first meets it. The capture has ended by then.
    ///
    /// An answer holds for each later kernel with the same handle and name, so keep the library's modules loaded for as
    /// long as the catalog is used.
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
        if let Some(known) = lock(&self.0.known).get(&function).filter(|it| it.name == name) {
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
        let _earlier = lock(&self.0.known).insert(function, known.clone());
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
