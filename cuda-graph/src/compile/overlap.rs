//! Which edges of a program are programmatic, so that a kernel starts beside the one before it and
//! waits on the device.
//!
//! The later kernel must wait before it touches memory. Its wait then lasts until the earlier one
//! has ended, whenever that has released, so the edge orders all that an ordinary one does. Nothing
//! is asked of the earlier kernel.

use std::{borrow::Cow, fmt};

use cuda_handles::{
    GridWait, Result,
    sys::{CUdevice_attribute as Attribute, CUdeviceptr, Version},
};

use crate::{
    device::{builtin::Kernels, context::Context},
    op::{Action, KernelAction, Operation, Ungated},
};

/// Nothing says that an older driver takes programmatic edges in a body.
const FIRST_IN_BODIES: Version = Version::new(13, 0);

/// A longer copy or fill is left to the driver, since its edges are a smaller part of its time.
const MAX_KERNEL_BYTES: usize = 64 << 10;

/// In a grid that releases early.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 2;

/// Why an edge stays an ordinary one.
#[derive(Clone, Copy)]
pub(crate) enum Obstacle {
    NoKernel,
    BehindNoKernel,
    Wait(GridWait),
    Cooperative,
    /// Its blocks would take the whole device for as long as the earlier kernel runs.
    LargeBehindSmall,
    OldDriver,
}

/// What a device that can overlap kernels offers.
pub(crate) struct Overlap {
    /// The most blocks of a kernel that releases early.
    small_grid: u32,
    in_bodies: bool,
    kernels: Kernels,
    context: cuda_handles::Context,
}

impl Overlap {
    pub(crate) fn of(context: &Context) -> Result<Option<Self>> {
        if !context.handle().overlaps_kernels()? {
            return Ok(None);
        }
        let multiprocessors =
            context.handle().attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let small_grid = multiprocessors.unsigned_abs() * BLOCKS_PER_MULTIPROCESSOR;
        let in_bodies = context.handle().driver().version() >= FIRST_IN_BODIES;
        Ok(Some(Self {
            small_grid,
            in_bodies,
            kernels: context.kernels()?.clone(),
            context: context.handle().clone(),
        }))
    }

    /// Only the drivers that overlap kernels in bodies are given the twins that gates need.
    pub(super) fn has_gates(&self) -> bool {
        self.in_bodies
    }

    /// Whether a new node runs this copy or fill as a kernel, so that it breaks no chain.
    pub(super) fn prefers_kernel(action: &Action) -> bool {
        action.device_bytes().is_some_and(|bytes| bytes <= MAX_KERNEL_BYTES)
    }

    /// For a node that was made so. It stays a kernel at any size, or else a change of size would
    /// need a new graph.
    pub(super) fn as_kernel(&self, operation: &mut Operation) {
        operation.0.run_by(&self.kernels);
    }

    #[inline(always)]
    pub(super) fn as_twin(
        &self,
        operation: &Operation,
        gate: Option<CUdeviceptr>,
    ) -> Result<Option<KernelAction>> {
        operation.0.as_twin(gate, self.small_grid, &self.context)
    }

    /// How many small grids it has blocks for.
    fn cost(&self, launch: &KernelAction) -> u64 {
        launch.grid.block_count().div_ceil(self.small_grid.into()).max(1)
    }

    /// Whether its blocks leave room for others while they wait.
    pub(super) fn is_small(&self, launch: &KernelAction) -> bool {
        self.cost(launch) == 1
    }

    /// That of a step behind a gate, if it can stand there.
    pub(super) fn gated_cost(
        &self,
        operation: &Operation,
        is_made_kernel: bool,
    ) -> Result<u64, Ungated> {
        let mut operation = Cow::Borrowed(operation);
        if is_made_kernel {
            self.as_kernel(operation.to_mut());
        }
        match operation.0.action.launch() {
            Some(launch) => operation.0.twin(&launch).map(|_| self.cost(&launch)),
            None if operation.0.action == Action::Empty => Ok(1),
            None => Err(Ungated::NoKernel),
        }
    }

    /// Whether the driver takes a programmatic edge there, which is all that another library's own
    /// needs.
    pub(super) fn keeps(&self, is_in_body: bool) -> bool {
        self.in_bodies || !is_in_body
    }

    /// Whether the edge between two nodes can be programmatic. A large grid may start early if it
    /// `follows_probe`, because a probe is soon over and a later start would count as the step's
    /// time.
    pub(super) fn allows(
        &self,
        [before, after]: [&Action; 2],
        is_in_body: bool,
        follows_probe: bool,
    ) -> Result<(), Obstacle> {
        let after = after.launch().ok_or(Obstacle::NoKernel)?;
        // That of a launch of no blocks too, so that giving it some is a patch.
        let waits = [after.function.wait(), after.wait()];
        if let Some(wait) = waits.into_iter().find(|&wait| wait != GridWait::First) {
            return Err(Obstacle::Wait(wait));
        }
        let before = before.launch().ok_or(Obstacle::BehindNoKernel)?;
        if before.attributes.is_cooperative || after.attributes.is_cooperative {
            Err(Obstacle::Cooperative)
        } else if self.is_small(&before) && !self.is_small(&after) && !follows_probe {
            Err(Obstacle::LargeBehindSmall)
        } else if !self.keeps(is_in_body) {
            Err(Obstacle::OldDriver)
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoKernel => "it does not run as a kernel",
            Self::BehindNoKernel => "it follows a node that does not run as a kernel",
            Self::Wait(wait) => return write!(f, "its kernel {wait}"),
            Self::Cooperative => "it or the kernel before it is cooperative",
            Self::LargeBehindSmall => "its grid would fill the device while a small one runs",
            Self::OldDriver => {
                "it is in a loop or a branch, and the driver is for a CUDA before 13.0"
            }
        })
    }
}
