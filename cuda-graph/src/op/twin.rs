//! Kernels, copies and fills that a replay runs as the twins of their kernels, which release early
//! or stand behind a gate.
#![allow(unsafe_code)]

use std::fmt;

use cuda_handles::{Context, Error, ErrorKind, GridWait, Module, Result, Twin, sys::CUdeviceptr};

use super::{
    action::Action,
    data::OperationData,
    function::RawFunction,
    kernel_action::{KernelAction, zeroed_args},
    uses::Field,
};
use crate::base::grid::Grid;

/// Why a step cannot run as a twin, and so cannot stand behind a gate.
#[derive(Clone, Copy)]
pub(crate) enum Ungated {
    NoKernel,
    NoTwin,
    Cooperative,
}

impl OperationData {
    /// The twin that can run `launch`, which is its own or its stand-in.
    #[inline(always)]
    pub(crate) fn twin(&self, launch: &KernelAction) -> Result<&Twin, Ungated> {
        let RawFunction(kernel, _, Some(id)) = launch.function else { return Err(Ungated::NoTwin) };
        let mut modules = self.uses.owners_for(Field::Function);
        match modules
            .find_map(|module| Module::twin_of(module, kernel, id))
            .ok_or(Ungated::NoTwin)?
        {
            // Whether the driver admits it can depend on preferences that only the original has.
            _ if launch.attributes.is_cooperative => Err(Ungated::Cooperative),
            twin => Ok(twin),
        }
    }

    /// The launch to run in the place of its kernel, if a twin gains anything. That does nothing
    /// while the word at `gate` is zero, whose owner the caller holds. It releases early if it has
    /// at most `small_grid` blocks: those of the next kernel would take the places of more.
    #[inline(always)]
    pub(crate) fn as_twin(
        &self,
        gate: Option<CUdeviceptr>,
        small_grid: u32,
        context: &Context,
    ) -> Result<Option<KernelAction>> {
        let found = self
            .action
            .as_kernel()
            .ok_or(Ungated::NoKernel)
            .and_then(|it| Ok((it, self.twin(it)?)));
        let (launch, twin) = match found {
            Ok(found) => found,
            Err(why) if gate.is_some() && self.action != Action::Empty => return Err(refusal(why)),
            Err(_) => return Ok(None),
        };
        let (grid, wait) = (&launch.grid, launch.function.wait());
        let releases = wait == GridWait::First && grid.block_count() <= small_grid.into();
        if !releases && gate.is_none() {
            return Ok(None);
        }
        let function = RawFunction(twin.as_raw(), wait, None);
        if !twin.has_settings()
            || grid.shared_bytes > twin.shared_bytes
            || grid.has_large_clusters()
        {
            self.prepare((twin, function), grid, context)?;
        }
        let mut args = zeroed_args(twin.gate_offset + size_of::<u64>() + size_of::<u32>());
        let (own, further) = args.split_at_mut(twin.gate_offset);
        own[..launch.args.len()].copy_from_slice(&launch.args);
        let (gate_bytes, release_bytes) = further.split_at_mut(size_of::<u64>());
        gate_bytes.copy_from_slice(&gate.unwrap_or(0).to_ne_bytes());
        release_bytes.copy_from_slice(&u32::from(releases).to_ne_bytes());
        Ok(Some(KernelAction { function, args, ..*launch }))
    }

    /// Gives the twin of its kernel what the user and [`Kernel::launch`](super::Kernel::launch)
    /// have given the kernel.
    #[cold]
    fn prepare(
        &self,
        (twin, function): (&Twin, RawFunction),
        grid: &Grid,
        context: &Context,
    ) -> Result<()> {
        self.check(context)?;
        // SAFETY: this holds the twin's module, and the check has shown that it is of `context`.
        unsafe {
            if !twin.has_settings() {
                context.enter(|driver| twin.take_settings(driver))?;
            }
            if grid.has_large_clusters() {
                function.allow_large_clusters(context)?;
            }
            if grid.shared_bytes > twin.shared_bytes {
                function.raise_limits(context)?;
            }
        }
        Ok(())
    }
}

#[cold]
fn refusal(why: Ungated) -> Error {
    Error::new(ErrorKind::UpdateRefused, format!("a step stands behind a gate, and now {why}"))
}

impl fmt::Display for Ungated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoKernel => "it does not run as a kernel",
            Self::NoTwin => "its kernel has no twin",
            Self::Cooperative => "it is cooperative",
        })
    }
}
