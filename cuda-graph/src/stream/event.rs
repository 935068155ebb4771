//! Waits for an event, which a capture may have recorded.

use cuda_handles::Result;

use super::recording;
use crate::device::event::Event;

impl Event {
    /// Whether the work before the last record has finished.
    pub fn is_done(&self) -> Result<bool> {
        recording::expect_not_captured(self.handle()).and_then(|()| self.handle().is_done())
    }

    /// Blocks until the work before the last record has finished.
    ///
    /// # Errors
    /// A device fault, or a failure of a host callback in that work that no wait has reported yet.
    pub fn wait(&self) -> Result<()> {
        recording::expect_not_captured(self.handle()).and_then(|()| self.handle().wait())
    }
}
