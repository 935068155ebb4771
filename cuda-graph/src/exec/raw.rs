//! Executables that are shared with another library.
#![allow(unsafe_code)]

use cuda_handles::{self as handles, Custody, Result, sys::CUgraphExec};

use super::{Executable, InstantiateOptions, nodes::Nodes, teardown::Fate};
use crate::device::{accumulator::Accumulator, context::Context};

impl Executable {
    /// Wraps another library's executable, so that you can launch it. Each launch through the
    /// result holds the custody's owner, so you can drop both in flight. If the call fails, the
    /// executable stays the caller's.
    ///
    /// Its nodes are unknown, so it takes no update, and
    /// [`update_or_rebuild`](Self::update_or_rebuild) replaces it. To change nodes, take its graph
    /// with [`Graph::from_raw`](crate::Graph::from_raw).
    ///
    /// # Safety
    /// As for [`handles::Executable::from_raw`]. Its work is sound each time that it runs.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUgraphExec,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        Ok(Self {
            // SAFETY: the caller's promise.
            handle: unsafe { handles::Executable::from_raw(context.handle(), raw, custody) }?,
            nodes: Nodes::default(),
            accumulator: Accumulator::new(context),
            options: InstantiateOptions::new(),
            fate: Fate::Kept(0),
            skeleton: None,
            idle: None,
            inherits_priorities: false,
            allocates: false,
            holding: None,
            exclusive: None,
        })
    }

    /// Lends the driver's handle, for another library or a
    /// [kernel](InstantiateOptions::device_launch) to launch. It is valid while this executable
    /// exists. The executable must not be changed through the handle, nor used by two threads at
    /// once.
    ///
    /// Another library's launch holds all that one of ours does. Reads and guards wait for it as
    /// they do for all work on [lent](crate::Buffer::address) memory, but the failures of its host
    /// callbacks are not reported with it.
    ///
    /// From this call on, the library no longer knows when the executable's launches end. So it
    /// holds [all that node updates have used](Self#what-node-updates-hold) until a whole
    /// [update](Self::update). Whenever that list has grown by the default
    /// [`Budget`](crate::Budget), the library counts the entries that the program has dropped. Past
    /// an eighth of the [budget](crate::Context::set_memory_budget), node updates give
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) until that whole update.
    pub fn as_raw(&self) -> CUgraphExec {
        if !self.handle.is_lent() {
            self.nodes.table.states().for_each(|(_, state)| state.current().uses.lend());
            self.accumulator.lend_owners();
        }
        self.handle.as_raw()
    }
}
