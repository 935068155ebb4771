//! Kernels, copies and fills that run behind a gate, as the twins of their kernels.
#![allow(unsafe_code)]

use std::{borrow::Cow, fmt};

use cuda_handles::{Context, Error, ErrorKind, Module, Result, Twin, sys::CUdeviceptr};

use super::{
    action::Action, data::OperationData, function::RawFunction, kernel_action::KernelAction,
    uses::Field,
};

/// Why a step cannot stand behind a gate.
#[derive(Clone, Copy)]
pub(crate) enum Ungated {
    NoKernel,
    NoTwin,
    Cooperative,
    LargeBlock,
}

impl OperationData {
    /// Its launch with the twin of that kernel, or nothing if it does nothing.
    pub(crate) fn twin(&self) -> Result<Option<(Cow<'_, KernelAction>, Twin)>, Ungated> {
        if matches!(self.action, Action::Empty) {
            return Ok(None);
        }
        let launch = self.action.launch().ok_or(Ungated::NoKernel)?;
        let mut modules = self.uses.owners_for(Field::Function);
        let twin = modules.find_map(|module| Module::twin_of(module, launch.function.0));
        match twin.ok_or(Ungated::NoTwin)? {
            // Fewer of the twin's blocks may fit on the device at once.
            _ if launch.attributes.is_cooperative => Err(Ungated::Cooperative),
            twin if launch.grid.threads.volume() > twin.threads.into() => Err(Ungated::LargeBlock),
            twin => Ok(Some((launch, twin))),
        }
    }

    /// Has it do nothing while the word at `gate` is zero. The caller gives it the owner of that word.
    pub(crate) fn put_behind(&mut self, gate: CUdeviceptr, context: &Context) -> Result<()> {
        self.check(context)?;
        let Some((launch, twin)) = self.twin().map_err(refusal)? else { return Ok(()) };
        let mut launch = launch.into_owned();
        launch.function = RawFunction(twin.as_raw(), launch.function.wait());
        launch.args.resize(twin.gate_offset, 0);
        launch.args.extend_from_slice(&gate.to_ne_bytes());
        // SAFETY: this holds the twin's module, and the check has shown that it is of `context`.
        unsafe {
            if launch.grid.shared_bytes > twin.shared_bytes {
                launch.function.raise_limits(context)?;
            }
            if launch.grid.has_large_clusters() {
                launch.function.allow_large_clusters(context)?;
            }
        }
        self.action = Action::Kernel(launch);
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
            Self::NoTwin => "its kernel has no gated twin",
            Self::Cooperative => "it is cooperative",
            Self::LargeBlock => "its blocks are too large for the gated twin of its kernel",
        })
    }
}
