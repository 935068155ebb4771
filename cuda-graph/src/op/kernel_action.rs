//! A kernel's launch as the driver records it.

use cuda_handles::GridWait;
use smallvec::{SmallVec, smallvec};

use super::function::RawFunction;
use crate::base::grid::{Dim3, Grid};

/// Arguments of up to this many bytes take no allocation of their own.
pub(crate) const INLINE_ARGS: usize = 48;
pub(crate) type ArgBytes = SmallVec<[u8; INLINE_ARGS]>;

#[inline(always)]
pub(super) fn zeroed_args(len: usize) -> ArgBytes {
    if len <= INLINE_ARGS {
        ArgBytes::from_buf_and_len([0; INLINE_ARGS], len)
    } else {
        smallvec![0; len]
    }
}

/// A kernel's priority, in levels above the default. A level that the device lacks counts as its
/// highest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Priority(pub u8);

impl Priority {
    /// The driver counts downwards.
    pub(crate) fn from_raw(raw: i32) -> Self {
        Self(raw.saturating_neg().clamp(0, u8::MAX.into()) as u8)
    }

    pub(crate) fn as_raw(self) -> i32 {
        -i32::from(self.0)
    }
}

/// What the driver keeps apart from a kernel's parameters, as it does the size of a cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Attributes {
    pub(crate) is_cooperative: bool,
    pub(crate) priority: Priority,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct KernelAction {
    pub(crate) function: RawFunction,
    /// With the size of cluster that the kernel was compiled for, if any.
    pub(crate) grid: Grid,
    pub(crate) attributes: Attributes,
    pub(crate) args: ArgBytes,
    /// If so, it does a copy or a fill.
    pub(crate) is_builtin: bool,
    /// Whether it does a copy that passes over bytes of its destination.
    pub(crate) leaves_gaps: bool,
    /// The priority of the stream that captured it, which holds for each successor that has none of
    /// its own.
    pub(crate) inherited: Priority,
    /// If the grid has no blocks, which the driver refuses: the library's kernel that does nothing
    /// in its place.
    pub(crate) idle: Option<RawFunction>,
}

impl KernelAction {
    /// All that an executable does not take a change of as a matter of course, in a form that is
    /// compared without a branch for each field.
    #[inline(always)]
    pub(super) fn traits(&self) -> u128 {
        let (Dim3 { x, y, z }, Attributes { is_cooperative, priority }) =
            (self.grid.cluster, self.attributes);
        let flags = u32::from_le_bytes([
            is_cooperative.into(),
            priority.0,
            u8::from(self.is_builtin) | u8::from(self.idle.is_some()) << 1,
            self.function.wait() as u8,
        ]);
        bytemuck::cast([x, y, z, flags])
    }

    /// Whether dropping it would do nothing. It names each field, so that no new one is forgotten.
    #[inline(always)]
    pub(super) fn owns_nothing(&self) -> bool {
        let Self {
            args,
            function: _,
            grid: _,
            attributes: _,
            is_builtin: _,
            leaves_gaps: _,
            inherited: _,
            idle: _,
        } = self;
        !args.spilled()
    }

    /// That of the kernel which the driver is given.
    #[inline]
    pub(crate) fn wait(&self) -> GridWait {
        self.idle.unwrap_or(self.function).wait()
    }

    /// A launch of one of the library's kernels.
    pub(super) fn builtin(function: RawFunction, grid: Grid, args: &[u64]) -> Self {
        let args = ArgBytes::from_slice(bytemuck::cast_slice(args));
        let (attributes, inherited) = Default::default();
        Self {
            function,
            grid,
            attributes,
            args,
            is_builtin: true,
            leaves_gaps: false,
            inherited,
            idle: None,
        }
    }

    pub(crate) fn inherit(&mut self, priority: Priority) {
        self.inherited = priority;
        if self.attributes.priority == Priority::default() {
            self.attributes.priority = priority;
        }
    }
}
