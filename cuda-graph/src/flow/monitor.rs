//! Watching and cancelling a running program from the host.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use cuda_handles::Result;

use super::{Description, Values};
use crate::{compile::CANCEL, memory::buffer::SharedWords};

/// Watches and cancels the launches of one replay, from [`Replay::monitor`](crate::Replay::monitor). Any thread can have a
/// clone. Its calls only touch the host's memory, so they never wait, whatever the device is doing.
#[derive(Clone, Debug)]
pub struct Monitor(SharedWords);

impl Monitor {
    /// Stops the launch that is under way, and each later one until [`reset`](Self::reset), with
    /// [`Cancelled`](super::Status::Cancelled). That happens at the next entry of a loop, end of a pass, or test point of a
    /// checkpoint. A launch that has none of those left runs to its end.
    pub fn cancel(&self) {
        self.0.words()[CANCEL].store(1, Relaxed);
    }

    /// Lets launches run again. Wait for those that were to be cancelled first.
    pub fn reset(&self) {
        self.0.words()[CANCEL].store(0, Relaxed);
    }

    /// For each loop, in the order in which they begin in the program, how many passes it has finished since it was last entered.
    pub fn passes(&self) -> Vec<u32> {
        self.0.words()[CANCEL + 1..].iter().map(|count| count.load(Relaxed)).collect()
    }
}

impl Description {
    pub(super) fn monitor_words(&self, values: &Values<'_>) -> Result<Option<SharedWords>> {
        let Some(words) = self.monitor else { return Ok(None) };
        // SAFETY: the parameter is the library's own, and only this asks for it.
        values.get(words).map(|words| Some(unsafe { SharedWords::of(words.clone()) }))
    }

    pub(crate) fn monitor(&self, values: &Values<'_>) -> Result<Option<Monitor>> {
        Ok(self.monitor_words(values)?.map(Monitor))
    }
}
