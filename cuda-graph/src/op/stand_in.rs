//! Copies and fills that run as one of the library's kernels.

use std::borrow::Cow;

use super::{
    action::Action,
    copy::{CopyAction, Operand},
    data::OperationData,
    function::RawFunction,
    kernel_action::KernelAction,
    pattern::FillAction,
    uses::Field,
};
use crate::{device::builtin::Kernels, memory::buffer::MemoryKind};

fn is_on_device(operand: &Operand) -> bool {
    matches!(operand.memory, MemoryKind::Pool | MemoryKind::Device)
}

impl Action {
    /// The launch that stands in for a copy or a fill that the driver does not run.
    pub(crate) fn stand_in(&self) -> Option<KernelAction> {
        match self {
            Self::Copy(copy) => copy.stand_in(),
            Self::Fill(fill) => fill.stand_in(),
            _ => None,
        }
    }

    /// That of any kernel node.
    #[inline]
    pub(crate) fn launch(&self) -> Option<Cow<'_, KernelAction>> {
        self.as_kernel().map(Cow::Borrowed).or_else(|| self.stand_in().map(Cow::Owned))
    }

    /// The size of a fill of device memory, or of a copy of one row within it, which the driver
    /// runs.
    pub(crate) fn device_bytes(&self) -> Option<usize> {
        match self {
            Self::Copy(CopyAction { operands, bytes, pitched: None, kernel: None }) => {
                operands.iter().all(is_on_device).then_some(*bytes)
            }
            Self::Fill(FillAction { to, bytes, rows, kernel: None, .. }) => {
                is_on_device(to).then_some(bytes.saturating_mul(*rows))
            }
            _ => None,
        }
    }
}

impl OperationData {
    /// Has a kernel run any fill, or a copy of one row within the device. Other work stays as it
    /// is.
    pub(crate) fn run_by(&mut self, kernels: &Kernels) {
        let is_within_device = self.action.device_bytes().is_some();
        let (place, kernel) = match &mut self.action {
            Action::Copy(copy) if is_within_device => (&mut copy.kernel, &kernels.copy),
            Action::Fill(fill) => (&mut fill.kernel, &kernels.fill),
            _ => return,
        };
        *place = Some(RawFunction::of(kernel));
        self.uses.keep(Field::Function, kernel.module().owner());
    }
}
