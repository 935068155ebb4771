//! Watching and cancelling a running program from the host.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use cuda_handles::Result;

use super::{Description, Values};
use crate::{compile::CANCEL, memory::buffer::SharedWords};

/// Watches the loops of one replay and cancels its launches, from any thread. Build the replay with
/// [`monitored`](crate::ReplayBuilder::monitored), and get this from
/// [`Replay::monitor`](crate::Replay::monitor).
///
/// Its words are in pinned memory, so its methods make no driver call and never wait, whatever the
/// device is doing.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// use std::time::Duration;
///
/// let forever = DeviceBuffer::from_slice(&context, &[1u32])?;
/// let x = DeviceBuffer::<f32>::zeroed(&context, 4)?;
/// let plan = Replay::builder(&context).monitored();
/// let mut replay = plan.program(|p| p.while_loop(&forever, |p| p.run(Fill::new(&x, 1.0)?)))?;
///
/// let monitor = replay.monitor()?;
/// # monitor.cancel();
/// let launch = replay.launch_with_outputs(&stream)?;
/// while !launch.wait_timeout(Duration::from_millis(10))? {
///     println!("giving up after {:?} passes", monitor.passes());
///     monitor.cancel();
/// }
/// assert_eq!(launch.wait()?.status()?, flow::Status::Cancelled);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Monitor(SharedWords);

impl Monitor {
    /// Stops the launch that is under way, and each later one until [`reset`](Self::reset), with
    /// the status [`Cancelled`](super::Status::Cancelled).
    ///
    /// A launch stops at its next loop entry, end of a pass, or test point of a checkpoint, and
    /// nothing else of it runs. One that has none of those left runs to its end.
    pub fn cancel(&self) {
        self.0.words()[CANCEL].store(1, Relaxed);
    }

    /// Lets launches run again. First wait for the launches that you meant to cancel, or they may
    /// go on too.
    pub fn reset(&self) {
        self.0.words()[CANCEL].store(0, Relaxed);
    }

    /// For each loop, in the order in which they begin in the program, how many passes it has
    /// finished since it was last entered.
    pub fn passes(&self) -> Vec<u32> {
        self.0.words()[CANCEL + 1..].iter().map(|count| count.load(Relaxed)).collect()
    }
}

impl Description {
    pub(super) fn monitor_words(&self, values: &Values<'_>) -> Result<Option<SharedWords>> {
        let Some(words) = self.monitor else { return Ok(None) };
        // SAFETY: the parameter's key never leaves the description, and only this asks for its
        // value. So the host has no other way to the buffer.
        values.get(words).map(|words| Some(unsafe { SharedWords::of(words.clone()) }))
    }

    pub(crate) fn monitor(&self, values: &Values<'_>) -> Result<Option<Monitor>> {
        Ok(self.monitor_words(values)?.map(Monitor))
    }
}
