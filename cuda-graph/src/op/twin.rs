//! Kernels, copies and fills that a replay runs as the twins of their kernels, which release early or stand behind a gate.
#![allow(unsafe_code)]

use std::{borrow::Cow, fmt};

use cuda_handles::{Context, Error, ErrorKind, GridWait, Module, Result, Twin, sys::CUdeviceptr};

use super::{
    action::Action, data::OperationData, function::RawFunction, kernel_action::KernelAction,
    uses::Field,
};

/// Why a step cannot run as a twin, and so cannot stand behind a gate.
#[derive(Clone, Copy)]
pub(crate) enum Ungated {
    NoKernel,
    NoTwin,
    Cooperative,
    LargeBlock,
}

impl OperationData {
    /// Its launch with the twin of that kernel, or nothing if it does nothing.
    #[inline]
    pub(crate) fn twin(&self) -> Result<Option<(Cow<'_, KernelAction>, &Twin)>, Ungated> {
        if matches!(self.action, Action::Empty) {
            return Ok(None);
        }
        let launch = self.action.launch().ok_or(Ungated::NoKernel)?;
        let RawFunction(kernel, _, Some(id)) = launch.function else { return Err(Ungated::NoTwin) };
        let mut modules = self.uses.owners_for(Field::Function);
        match modules
            .find_map(|module| Module::twin_of(module, kernel, id))
            .ok_or(Ungated::NoTwin)?
        {
            // Fewer of the twin's blocks may fit on the device at once.
            _ if launch.attributes.is_cooperative => Err(Ungated::Cooperative),
            twin if launch.grid.threads.volume() > twin.threads.into() => Err(Ungated::LargeBlock),
            twin => Ok(Some((launch, twin))),
        }
    }

    /// The launch to run in its place, if a twin gains anything. That does nothing while the word at `gate` is zero,
    /// whose owner the caller holds. It releases early if it has at most `small_grid` blocks: those of the next kernel
    /// would take the places of more.
    #[inline]
    pub(crate) fn as_twin(
        &self,
        gate: Option<CUdeviceptr>,
        small_grid: u32,
        context: &Context,
    ) -> Result<Option<KernelAction>> {
        let (launch, twin) = match self.twin() {
            Ok(Some(found)) => found,
            Err(why) if gate.is_some() => return Err(refusal(why)),
            Ok(None) | Err(_) => return Ok(None),
        };
        let wait = launch.function.wait();
        let releases = wait == GridWait::First && launch.grid.block_count() <= small_grid.into();
        if !releases && gate.is_none() {
            return Ok(None);
        }
        let mut launch = launch.into_owned();
        launch.function = RawFunction(twin.as_raw(), wait, None);
        launch.args.resize(twin.gate_offset, 0);
        launch.args.extend_from_slice(&gate.unwrap_or(0).to_ne_bytes());
        launch.args.extend_from_slice(&u32::from(releases).to_ne_bytes());
        if launch.grid.shared_bytes > twin.shared_bytes || launch.grid.has_large_clusters() {
            self.raise_limits(&launch, context)?;
        }
        Ok(Some(launch))
    }

    /// Gives the twin of its kernel what [`Kernel::launch`](super::Kernel::launch) has given the kernel.
    #[cold]
    fn raise_limits(&self, twin: &KernelAction, context: &Context) -> Result<()> {
        self.check(context)?;
        // SAFETY: this holds the twin's module, and the check has shown that it is of `context`.
        unsafe {
            if twin.grid.has_large_clusters() {
                twin.function.allow_large_clusters(context)?;
            }
            twin.function.raise_limits(context).map(drop)
        }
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
            Self::LargeBlock => "its blocks are too large for the twin of its kernel",
        })
    }
}
