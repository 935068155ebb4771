//! Collects what an operation uses while it is being described.

use bytemuck::Pod;
use cuda_handles::{Access, AccessMode, ContextId, Error, ErrorKind, Owner};
use smallvec::SmallVec;

use crate::buffer::{Buffer, Memory};

pub(crate) type Owners = SmallVec<[Owner; 4]>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Uses {
    pub(crate) owners: Owners,
    pub(crate) accesses: Vec<Access>,
    /// That of all operands. The owners keep it alive.
    pub(crate) context: Option<ContextId>,
    /// The first thing wrong with the description. Every target refuses the operation with it.
    pub(crate) defect: Option<Error>,
}

impl Uses {
    #[inline(always)]
    pub(crate) fn operand(&mut self, context: ContextId, owner: Owner) {
        self.owners.push(owner);
        if *self.context.get_or_insert(context) != context {
            self.reject_mixed_contexts();
        }
    }

    #[inline]
    pub(crate) fn buffer<T: Pod, M: Memory>(&mut self, buffer: &Buffer<T, M>, mode: AccessMode) {
        self.operand(buffer.context().handle().id(), buffer.owner());
        match buffer.memory().access(buffer.bytes(), mode) {
            Some(Ok(access)) => self.accesses.push(access),
            Some(Err(error)) => self.reject(error),
            None => {}
        }
    }

    #[cold]
    fn reject_mixed_contexts(&mut self) {
        let cause = "its operands belong to different contexts";
        self.reject(Error::new(ErrorKind::WrongContext, cause));
    }

    #[cold]
    pub(crate) fn reject(&mut self, error: Error) {
        self.defect.get_or_insert(error);
    }
}
