//! A host callback's way to pinned memory.
#![allow(unsafe_code)]

use super::PinnedMemory;
use crate::{
    base::error::Result,
    bytes::span::AccessMode,
    effects::{access::Access, callback::CallbackScope},
};

impl CallbackScope {
    /// Copies the bytes at `offset` into `out`.
    pub fn read(&self, memory: &PinnedMemory, offset: usize, out: &mut [u8]) -> Result<()> {
        let access = self.allow(memory, offset, out.len(), AccessMode::Read)?;
        let _turn = access.lock_for_copy()?;
        // SAFETY: the range is in bounds. It was declared, so no guard writes it and `out` is not
        // part of it, and other callbacks wait their turn.
        unsafe { memory.as_ptr().add(offset).copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&self, memory: &PinnedMemory, offset: usize, bytes: &[u8]) -> Result<()> {
        let access = self.allow(memory, offset, bytes.len(), AccessMode::Write)?;
        let _turn = access.lock_for_copy()?;
        // SAFETY: the range is in bounds. It was declared, so no guard covers it and `bytes` is
        // not part of it, and other callbacks wait their turn.
        unsafe {
            memory.as_ptr().add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(())
    }

    fn allow(
        &self,
        memory: &PinnedMemory,
        offset: usize,
        count: usize,
        mode: AccessMode,
    ) -> Result<Access> {
        let access = memory.access_at(offset, count, mode)?;
        self.expect_declared(&access).map(|()| access)
    }
}
