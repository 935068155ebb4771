//! Operations that do nothing, in nodes that can be patched to and from real work.
#![allow(unsafe_code)]

use bytemuck::Pod;
use cuda_handles::{self as handles, AccessMode, Error, ErrorKind, Result};

use super::{
    action::Action,
    copy::Operand,
    data::OperationData,
    function::RawFunction,
    kernel_action::KernelAction,
    operation::Operation,
    pattern::FillAction,
    transfer::lower_empty,
    uses::{Field, Uses},
};
use crate::{
    base::grid::{Dim3, Grid},
    device::{builtin::SCRATCH_BYTES, context::Context},
    memory::buffer::{AnyBuffer, AnyMemory},
};

impl KernelAction {
    /// What the driver gets for a launch of no blocks: one cluster, with the same attributes, of a
    /// fill of no rows.
    #[cold]
    pub(super) fn idling(&self, fill: RawFunction) -> Box<Self> {
        let grid = Grid::new(self.grid.cluster().unwrap_or(Dim3::from(1)), 1);
        Box::new(Self { attributes: self.attributes, ..Self::builtin(fill, grid, &[0; 6]) })
    }

    /// What can take its node and names nothing of it. `fill` is the library's kernel, which the
    /// caller keeps.
    pub(crate) fn replaced_by(&self, fill: &handles::Function) -> Result<Self> {
        let idle = *self.idling(RawFunction::of(fill));
        // SAFETY: `fill` keeps the function alive, and the context is that of its module.
        unsafe { idle.function.admit(fill.module().context(), &idle.grid) }.map(|()| idle)
    }
}

impl FillAction {
    /// A fill of no bytes, in whose place the driver writes to `scratch`. That is added to `uses`.
    pub(super) fn emptied<T: Pod>(self, scratch: &AnyBuffer<T>, uses: &mut Uses) -> Self {
        uses.buffer(Field::Destination, scratch, AccessMode::Write);
        let to = Operand { room: 0, ..Operand::of(scratch) };
        Self { to, bytes: 0, rows: 1, pitch: 0, ..self }
    }
}

impl OperationData {
    /// Gives a kernel whose grid has been set the stand-in that it needs, if any.
    pub(super) fn settle_grid(&mut self, context: &handles::Context) -> Result<()> {
        let Action::Kernel(kernel) = &mut self.action else { return Ok(()) };
        kernel.idle = None;
        if !kernel.grid.is_empty() {
            return Ok(());
        }
        let fill = Context::of(context.clone()).kernels()?.fill.clone();
        if kernel.grid.has_large_clusters() {
            // SAFETY: `fill` keeps the function alive, and was loaded in `context`.
            unsafe { RawFunction::of(&fill).allow_large_clusters(context) }?;
        }
        kernel.idle = Some(RawFunction::of(&fill));
        let module = fill.module().owner();
        if !self.uses.owners_for(Field::Function).any(|held| *held == module) {
            self.uses.keep(Field::Function, module);
        }
        Ok(())
    }

    /// What does nothing in this one's node, and holds none of its buffers.
    pub(crate) fn skipped(&self, context: &Context) -> Result<Operation> {
        self.check(context.handle())?;
        let mut uses = Uses::default();
        self.uses.owners_for(Field::Function).for_each(|it| uses.keep(Field::Function, it.clone()));
        let action = match &self.action {
            Action::Kernel(kernel) => {
                let grid = Grid { blocks: Dim3::NONE, ..kernel.grid };
                Action::Kernel(KernelAction { grid, ..kernel.clone() })
            }
            Action::Copy(copy) => {
                let OperationData { action, uses: scratch, .. } =
                    &*lower_empty(context, copy.operands.map(|operand| operand.memory))?.0;
                uses.clone_from(scratch);
                action.clone()
            }
            Action::Fill(fill) => {
                let memory = AnyMemory::scratch(context, fill.to.memory)?;
                let scratch = AnyBuffer::<u8>::of(memory, 0..SCRATCH_BYTES, context);
                Action::Fill(fill.emptied(&scratch, &mut uses))
            }
            Action::Empty => Action::Empty,
            other => {
                let cause =
                    format!("only kernels, copies and fills can be skipped, and not {other}");
                return Err(Error::new(ErrorKind::Unsupported, cause)
                    .advising("give it a step of its own that always runs"));
            }
        };
        let mut skipped = OperationData { action, uses, label: self.label.clone() };
        skipped.settle_grid(context.handle()).map(|()| Operation(skipped.into()))
    }
}
