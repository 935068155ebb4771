//! Typed kernels and their launches.
#![allow(unsafe_code)]

use std::{fmt, marker::PhantomData};

use bytemuck::Pod;
use cuda_handles::{AccessMode, Error, ErrorKind, Function, Result, sys::CUfunction_attribute};
use smallvec::smallvec;

use super::{
    action::{Action, ArgBytes, INLINE_ARGS, Purpose, RawFunction},
    args::{Args, Extent, Packer, Signature},
    operation::{Operation, operation_type},
    parts::Parts,
};
use crate::{
    buffer::{Buffer, Memory},
    grid::{BlockLimits, Grid},
};

/// A kernel whose parameters have the types `S`, from [`Module::kernel`](crate::Module::kernel).
/// It holds its module.
pub struct Kernel<S> {
    function: Function,
    limits: BlockLimits,
    signature: PhantomData<fn(S)>,
}

/// One run of a kernel, from [`Kernel::launch`].
#[derive(Clone, Debug)]
#[must_use = "an operation does nothing until it is submitted or put in a graph"]
pub struct Launch {
    operation: Operation,
}
operation_type!(Launch);

/// Compares `S` with what the driver knows of the kernel: sizes and offsets, but not types.
fn check_signature<S: Signature>(function: &Function) -> Result<(), String> {
    let (mut given, mut all) = (Vec::new(), Extent::EMPTY);
    S::extents(|extent| given.push((all.append(extent), extent.size)));
    let params = function.params();
    if given.len() != params.len() {
        return Err(format!(
            "it has {} parameters and the signature has {}",
            params.len(),
            given.len()
        ));
    }
    for (index, (param, (offset, size))) in params.iter().zip(given).enumerate() {
        if (param.offset, param.size) != (offset, size) {
            return Err(format!(
                "its parameter {index} has {} bytes at offset {}, and the signature's has {size} \
                 at offset {offset}",
                param.size, param.offset
            ));
        }
    }
    Ok(())
}

/// A launch whose signature and grid the caller has checked.
#[inline]
pub(super) fn lower<S: Signature>(
    function: &Function,
    purpose: Purpose,
    grid: Grid,
    args: impl Args<S>,
) -> Operation {
    let module = function.module();
    let size = Extent::of_all::<S>().size;
    let mut operation = Operation::new(|| Action::Kernel {
        function: RawFunction(function.as_raw()),
        purpose,
        grid,
        args: if size <= INLINE_ARGS {
            ArgBytes::from_buf_and_len([0; INLINE_ARGS], size)
        } else {
            smallvec![0; size]
        },
    });
    if let Parts { action: Action::Kernel { args: bytes, .. }, uses, .. } = &mut *operation.0 {
        uses.operand(module.context().id(), module.owner());
        args.pack_all(&mut Packer::new(bytes, uses));
    }
    operation
}

impl<S: Signature> Kernel<S> {
    pub(crate) fn new(function: Function) -> Result<Self> {
        check_signature::<S>(&function).map_err(|cause| {
            Error::new(ErrorKind::InvalidArgument, cause)
                .attempting(format_args!("use kernel `{}`", function.name()))
        })?;
        let limit = |attribute| function.attribute(attribute).map(i32::unsigned_abs);
        let limits = BlockLimits {
            threads: limit(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            shared_bytes: limit(
                CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            )?,
        };
        Ok(Self { function, limits, signature: PhantomData })
    }

    /// Describes a launch, which holds the module and the buffers among `args`.
    ///
    /// A grid past the kernel's limits, or a buffer of another context, is refused where the
    /// launch is used.
    ///
    /// # Safety
    /// The parameters have the types `S`. With this grid and these arguments, and with whatever
    /// contents and ordering the program gives its buffers, the kernel has no undefined behaviour,
    /// touches only the buffers that it is given or declares, and does not write through a
    /// [`ConstPtr`](crate::ConstPtr).
    #[inline]
    pub unsafe fn launch(&self, grid: Grid, args: impl Args<S>) -> Launch {
        let mut operation = lower(&self.function, Purpose::User, grid, args);
        if let Err(cause) = grid.check(self.limits) {
            let cause = format!("for kernel `{}`, {cause}", self.name());
            operation.0.uses.reject(Error::new(ErrorKind::InvalidArgument, cause));
        }
        Launch { operation }
    }

    /// The kernel's name.
    pub fn name(&self) -> &str {
        self.function.name()
    }

    /// The kernel in the layer below.
    pub fn handle(&self) -> &Function {
        &self.function
    }
}

impl<S> Clone for Kernel<S> {
    fn clone(&self) -> Self {
        Self { function: self.function.clone(), ..*self }
    }
}

impl<S> fmt::Debug for Kernel<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({})", self.function.name())
    }
}

impl Launch {
    /// Declares a buffer that the kernel reads other than through an argument, as through a table
    /// of addresses. It is held and guarded like an argument.
    pub fn reads<T: Pod, M: Memory>(mut self, buffer: &Buffer<T, M>) -> Self {
        self.operation.0.uses.buffer(buffer, AccessMode::Read);
        self
    }

    /// As [`reads`](Self::reads), for a buffer that the kernel also writes.
    pub fn writes<T: Pod, M: Memory>(mut self, buffer: &Buffer<T, M>) -> Self {
        self.operation.0.uses.buffer(buffer, AccessMode::Write);
        self
    }
}
