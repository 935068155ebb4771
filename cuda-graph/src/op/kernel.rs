//! Typed kernels and their launches.
#![allow(unsafe_code)]

use std::{
    fmt,
    marker::PhantomData,
    mem,
    sync::{Arc, OnceLock},
};

use bytemuck::Pod;
use cuda_handles::{
    AccessMode, Custody, Error, Function, ParamInfo, Result, readable_name, sys::CUfunction,
};

use super::{
    action::Action,
    args::{Args, Extent, Packer, Signature},
    data::OperationData,
    function::RawFunction,
    kernel_action::{Attributes, KernelAction, Priority, zeroed_args},
    operation::{Operation, operation_type},
    signature,
    uses::Field,
};
use crate::{
    base::{
        error::invalid,
        grid::{BlockLimits, Dim3, Grid},
        sync::get_or_make,
    },
    device::context::Context,
    memory::buffer::{Buffer, Memory},
};

/// A kernel whose parameters have the types in the [signature](Signature) `S`. It comes from
/// [`Module::kernel`](crate::Module::kernel), and keeps its module alive. [`Module`](crate::Module)
/// has an example.
pub struct Kernel<S> {
    function: Function,
    limits: BlockLimits,
    /// Once a launch has needed more shared memory than a kernel gets without asking.
    raised_limits: OnceLock<BlockLimits>,
    /// Once a launch has needed larger clusters than a kernel gets without asking.
    large_clusters: OnceLock<()>,
    /// Where the arguments are packed, if the kernel reads any of them elsewhere.
    displaced_from: Option<Arc<[ParamInfo]>>,
    required_block: Option<Dim3>,
    /// If so, it has neither of those two.
    is_ordinary: bool,
    signature: PhantomData<fn(S)>,
}

/// One run of a kernel with its grid and its arguments, from [`Kernel::launch`]. Like every
/// [`Operation`], it can be submitted to a stream, added to a graph or put in the place of a node.
#[derive(Clone, Debug)]
#[must_use = "an operation does nothing until it is submitted or put in a graph"]
pub struct Launch {
    operation: Operation,
}
operation_type!(Launch);

/// Where C's rules put each parameter of `S`, which is where it is packed.
fn c_layout<S: Signature>() -> Vec<ParamInfo> {
    let (mut params, mut all) = (Vec::new(), Extent::EMPTY);
    S::extents(|extent| params.push(ParamInfo { offset: all.append(extent), size: extent.size }));
    params
}

/// Moves each argument, with what it uses, from where it was packed to where the kernel reads it.
fn displace(parts: &mut OperationData, from: &[ParamInfo], to: &[ParamInfo]) {
    let Action::Kernel(kernel) = &mut parts.action else { return };
    let mut args = zeroed_args(to.last().map_or(0, |last| last.offset + last.size));
    for (from, to) in from.iter().zip(to) {
        args[to.offset..][..to.size].copy_from_slice(&kernel.args[from.offset..][..from.size]);
    }
    kernel.args = args;
    let packed = mem::take(&mut parts.uses);
    parts.uses.merge(&packed, |field| match field {
        Field::Arg(at) => {
            let at = usize::from(at);
            let index = from.partition_point(|param| param.offset <= at) - 1;
            Field::arg(at - from[index].offset + to[index].offset)
        }
        other => other,
    });
}

/// A launch whose signature and grid the caller checks.
#[inline]
fn lower<S: Signature>(function: &Function, grid: Grid, args: impl Args<S>) -> Operation {
    let module = function.module();
    let size = Extent::of_all::<S>().size;
    let mut operation = Operation::new(|| {
        Action::Kernel(KernelAction {
            function: RawFunction::of(function),
            grid,
            attributes: Attributes::default(),
            is_builtin: false,
            leaves_gaps: false,
            inherited: Priority::default(),
            idle: None,
            args: zeroed_args(size),
        })
    });
    if let OperationData { action: Action::Kernel(kernel), uses, .. } = &mut *operation.0 {
        uses.operand(Field::Function, module.context().id(), module.owner());
        args.pack_all(&mut Packer::new(&mut kernel.args, uses));
    }
    operation
}

impl<S: Signature> Kernel<S> {
    pub(crate) fn new(function: Function) -> Result<Self> {
        let blame = |error: Error| {
            error.reporting(format_args!("use kernel `{}`", readable_name(function.name())))
        };
        let packed = c_layout::<S>();
        signature::check(&function, packed.iter().map(|it| it.size), &S::all_given())
            .map_err(blame)?;
        // SAFETY: the handle keeps the function alive.
        let limits = unsafe { RawFunction::of(&function).limits(function.module().context()) };
        let displaced_from = (packed != function.params()).then(|| packed.into());
        let required_block = function.required_block().map(|[x, y, z]| Dim3 { x, y, z });
        Ok(Self {
            limits: limits.map_err(blame)?,
            raised_limits: OnceLock::new(),
            large_clusters: OnceLock::new(),
            is_ordinary: displaced_from.is_none() && required_block.is_none(),
            displaced_from,
            required_block,
            function,
            signature: PhantomData,
        })
    }

    /// Wraps another library's kernel. The number and the sizes of its parameters are checked
    /// against `S`, but not their types. The [`Custody`] is that of the kernel's module, so
    /// adopting a kernel adopts its module. If the call fails, the module stays the caller's.
    ///
    /// # Safety
    /// `raw` is a function of `context`. If it is borrowed, it lives as long as the owner. If it is
    /// adopted, nothing else unloads its module, or uses that once the result is gone.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUfunction,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise. The check uses it only while the custody is here.
        unsafe {
            let lent = Function::from_raw(context.handle(), raw, Custody::Borrowed(()));
            match lent.and_then(Self::new) {
                Ok(checked) => Ok(Self {
                    function: Function::from_raw(context.handle(), raw, custody)?,
                    ..checked
                }),
                Err(error) => {
                    drop(context.foreign_owner(custody));
                    Err(error)
                }
            }
        }
    }

    /// It takes the grid from `parts`, so that a caller's constant one is checked when that is
    /// compiled.
    #[inline(never)]
    fn finish_unusual(&self, parts: &mut OperationData) {
        let Action::Kernel(KernelAction { grid, .. }) = parts.action else { return };
        if let Some(packed) = &self.displaced_from {
            displace(parts, packed, self.function.params());
        }
        let context = self.function.module().context();
        if let Err(error) = self.admit(&grid).and_then(|()| parts.settle_grid(context)) {
            parts.uses.reject(error);
        }
    }

    /// Checks a grid, and raises the limits that it needs raised.
    fn admit(&self, grid: &Grid) -> Result<()> {
        let (raw, context) = (RawFunction::of(&self.function), self.function.module().context());
        let limits = if grid.shared_bytes > self.limits.shared_bytes {
            // SAFETY: the handle keeps the function alive.
            get_or_make(&self.raised_limits, || unsafe { raw.raise_limits(context) })?
        } else {
            &self.limits
        };
        (grid.check_block(self.required_block).and_then(|()| grid.check(limits))).map_err(
            |cause| invalid(format!("for kernel `{}`, {cause}", readable_name(self.name()))),
        )?;
        if grid.has_large_clusters() {
            // SAFETY: `self.function` keeps the kernel alive, and the context is that of its
            // module.
            get_or_make(&self.large_clusters, || unsafe { raw.allow_large_clusters(context) })?;
        }
        Ok(())
    }

    /// Describes a launch of the kernel, and runs nothing yet. The result holds the module and the
    /// buffers among `args`, so you can drop them at any time.
    ///
    /// This call cannot fail. A grid past the kernel's limits, or a buffer of another context,
    /// gives an error where the launch is submitted or added to a graph.
    ///
    /// # Safety
    /// The library cannot see what a kernel does, so you vouch for all of these:
    ///
    /// - The kernel's parameters have the types `S`.
    /// - With this grid and these arguments the kernel has no undefined behaviour, whatever
    ///   contents the program gives its buffers and in whatever order it runs its work.
    /// - The kernel touches only the buffers that it is given or that are
    ///   [declared](Launch::reads).
    /// - It does not write through a [`ConstPtr`](crate::ConstPtr).
    #[inline]
    pub unsafe fn launch(&self, grid: Grid, args: impl Args<S>) -> Launch {
        let grid = grid.or_cluster(self.limits.cluster);
        let mut operation = lower(&self.function, grid, args);
        if !(grid.is_plain(&self.limits) & self.is_ordinary) {
            self.finish_unusual(&mut operation.0);
        }
        Launch { operation }
    }
}

impl<S> Kernel<S> {
    /// The kernel's symbol, which is mangled unless it is declared `extern "C"`.
    pub fn name(&self) -> &str {
        self.function.name()
    }

    /// Declares that the kernel begins with a wait for the kernels before it. It can then start
    /// early behind a [programmatic edge](crate::EdgeKind::Programmatic), which a
    /// [`Replay`](crate::Replay) gives it.
    ///
    /// This is for machine code that has its own wait, which the library cannot see. Kernels from
    /// [`Module::from_ptx`](crate::Module::from_ptx) get a wait where that is safe, and do not need
    /// this. Never say it of cuBLAS's kernels.
    ///
    /// # Safety
    /// Wherever the kernel is launched, each of its threads runs `griddepcontrol.wait` before it
    /// ends, before it writes memory that other work uses, and before it reads memory that other
    /// work writes. It reads no such memory as constant, as a texture, or with `ld.global.nc`,
    /// which `const` with `__restrict__` can give.
    #[must_use]
    pub unsafe fn assume_waits(self) -> Self {
        Self { function: self.function.waiting_first(), ..self }
    }

    /// The kernel in the layer below. Its `as_raw` lends the raw handle, which is valid while this
    /// exists.
    pub fn handle(&self) -> &Function {
        &self.function
    }
}

impl<S> Clone for Kernel<S> {
    fn clone(&self) -> Self {
        Self {
            function: self.function.clone(),
            raised_limits: self.raised_limits.clone(),
            large_clusters: self.large_clusters.clone(),
            displaced_from: self.displaced_from.clone(),
            ..*self
        }
    }
}

impl<S> fmt::Debug for Kernel<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({})", readable_name(self.name()))
    }
}

impl Launch {
    /// Lets the blocks synchronize with each other. They must all fit on the device at once.
    pub fn cooperative(self) -> Self {
        self.with_attributes(|attributes| attributes.is_cooperative = true)
    }

    /// Has the device start this kernel's blocks before those of a lower priority.
    pub fn priority(self, priority: Priority) -> Self {
        self.with_attributes(|attributes| attributes.priority = priority)
    }

    fn with_attributes(mut self, change: impl FnOnce(&mut Attributes)) -> Self {
        if let Action::Kernel(kernel) = &mut self.operation.0.action {
            change(&mut kernel.attributes);
        }
        self
    }

    /// Declares a buffer that the kernel reads other than through an argument, as through a table
    /// of addresses. It is held and guarded like an argument.
    pub fn reads<T: Pod, M: Memory>(mut self, buffer: &Buffer<T, M>) -> Self {
        self.operation.0.uses.buffer(Field::Whole, buffer, AccessMode::Read);
        self
    }

    /// As [`reads`](Self::reads), for a buffer that the kernel also writes.
    pub fn writes<T: Pod, M: Memory>(mut self, buffer: &Buffer<T, M>) -> Self {
        self.operation.0.uses.buffer(Field::Whole, buffer, AccessMode::Write);
        self
    }
}
