//! Borrowed memory that is pinned for a while.
//!
//! Handles and owners of the memory can outlast the borrow, as a stream's do. So the end of the pin
//! closes the ledger, through which all work and all guards come, and waits for what that has let
//! in.
#![allow(unsafe_code)]

use std::ffi::c_void;

use super::{PinnedMemory, pinned::Backing};
use crate::{
    base::{error::Result, this_thread},
    bytes::span::AccessMode,
    context::{Context, Registered, insist},
    ownership::handle::Raw,
};

/// Keeps borrowed memory pinned until its [`end`](Self::end).
#[doc(hidden)]
#[expect(missing_debug_implementations)]
pub struct ScopedPin {
    memory: PinnedMemory,
    /// Empty memory has none.
    registered: Option<Registered>,
    mode: AccessMode,
}

impl ScopedPin {
    /// Pins `len` bytes, of which work and guards can use those that they declare, in this `mode`
    /// at most.
    ///
    /// # Safety
    /// - The pin is given to [`end`](Self::end), on a thread that
    ///   [may wait](crate::HostAccess::expect_allowed). Dropping it neither waits nor unpins.
    /// - Until `end` has returned, the bytes stay where they are, and the caller has those that
    ///   work and guards declare borrowed in that mode.
    /// - No guard is in use afterwards, and the memory's address is not given out.
    pub unsafe fn new(
        context: &Context,
        start: *mut c_void,
        len: usize,
        mode: AccessMode,
    ) -> Result<Self> {
        if len == 0 {
            return Ok(Self {
                memory: PinnedMemory::allocate(context, 0)?,
                registered: None,
                mode,
            });
        }
        // SAFETY: the caller keeps the bytes in place until `end`, which releases this.
        let registered = Some(unsafe { Registered::new(context, start, len, mode) }?);
        let backing = Backing::Borrowed { start: Raw(start), owner: None };
        Ok(Self { memory: PinnedMemory::of(context, backing, len, mode), registered, mode })
    }

    /// After the end, all work and guards on it are refused.
    pub fn memory(&self) -> &PinnedMemory {
        &self.memory
    }

    /// Waits for the work that uses any of `pins`, and then unpins them, which waits for the
    /// device. All have ended even if this fails.
    ///
    /// # Errors
    /// A device fault, or a failure of a host callback before a write to them that no wait has
    /// reported yet.
    pub fn end(pins: Vec<Self>) -> Result<()> {
        // Its locks may be held by threads that are gone, and no work reaches its copy of the
        // memory.
        if this_thread::is_forked() {
            return this_thread::may_call_driver();
        }
        // The driver stops other threads' launches while it waits to unpin, so the library's waits
        // come first.
        let waited = pins.iter().map(Self::close).fold(Ok(()), Result::and);
        pins.into_iter().map(Self::unpin).fold(waited, Result::and)
    }

    fn close(&self) -> Result<()> {
        let Self { memory, mode, .. } = self;
        let waited = insist(|| memory.ledger().close());
        memory.ledger().keep_callbacks_out();
        waited.and_then(|()| memory.context().health())?;
        if *mode == AccessMode::Write { memory.report_failures(0..memory.len()) } else { Ok(()) }
    }

    fn unpin(self) -> Result<()> {
        let Self { memory, mut registered, .. } = self;
        insist(|| {
            // SAFETY: the ledger is closed, and the driver waits for any work that it failed to.
            let released = registered.take().map(|it| unsafe { it.release(memory.context()) });
            released.transpose().map(drop).map_err(|(kept, error)| {
                registered = Some(kept);
                error
            })
        })
    }
}
