//! Brings the scratch buffers that a resume can need to the lengths and places that they have now.

use std::{collections::BTreeMap, sync::Arc};

use cuda_handles::Result;

use super::{Replay, arena::ScratchMemory};
use crate::{
    base::error::invalid,
    memory::buffer::DeviceBuffer,
    op::{Fill, Operation, Transfer},
    program::ScratchId,
    stream::Stream,
};

/// What has happened to those buffers since the last launch.
#[derive(Default)]
pub(super) struct KeptScratch {
    /// Of each that has moved or has had another length, the bytes that still have a meaning.
    changed: BTreeMap<ScratchId, DeviceBuffer<u8>>,
    /// One that was in the arena, where others may have overwritten it.
    pub(super) lost: Option<ScratchId>,
}

impl KeptScratch {
    /// The most operations that the next launch queues for them.
    pub(super) fn due(&self) -> usize {
        self.changed.len()
    }

    pub(super) fn note(&mut self, old: &ScratchMemory, new: &ScratchMemory) {
        if Arc::ptr_eq(&old.sizes, &new.sizes) && Arc::ptr_eq(&old.placement, &new.placement) {
            return;
        }
        for id in (0..new.sizes.len()).map(ScratchId) {
            let Some(now) = new.kept(id) else { continue };
            match old.kept(id) {
                Some(before) if before != now => {
                    let left = self.changed.entry(id).or_insert(before);
                    left.slice(..now.len()).into_iter().for_each(|shorter| *left = shorter);
                }
                None if old.placement.ranges[id.0].is_some() => self.lost = Some(id),
                _ => {}
            }
        }
    }
}

impl Replay {
    pub(super) fn expect_nothing_lost(&self) -> Result<()> {
        let Some(id) = self.kept.lost else { return Ok(()) };
        let name = self.description.parameters.name(self.description.scratch[id.0].parameter);
        let cause = format!(
            "scratch `{name}` was not kept, since no step needed it across a label until a later rebind"
        );
        Err(invalid(cause).with_label(Some(name)).advising("`restart` the program"))
    }

    /// Even a launch from the top may not reach a buffer's declaration.
    #[inline]
    pub(super) fn carry_scratch(&mut self, stream: &Stream) -> Result<()> {
        if self.kept.changed.is_empty() { Ok(()) } else { self.carry_changed(stream) }
    }

    #[cold]
    fn carry_changed(&mut self, stream: &Stream) -> Result<()> {
        while let Some((&id, left)) = self.kept.changed.first_key_value() {
            if let Some(now) = self.scratch.kept(id) {
                let (head, tail) = (now.slice(..left.len())?, now.slice(left.len()..)?);
                // A new allocation is zero.
                let operation: Option<Operation> = match head == *left {
                    false => Some(Transfer::new(left, &head)?.into()),
                    true => {
                        (!tail.is_empty()).then(|| Fill::new(&tail, 0)).transpose()?.map(Into::into)
                    }
                };
                if let Some(operation) = operation {
                    self.follow_launches(stream)?;
                    self.submit_before_launch(operation, stream)?;
                }
            }
            self.kept.changed.remove(&id);
        }
        Ok(())
    }
}
