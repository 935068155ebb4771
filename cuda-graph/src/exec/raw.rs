//! Executables that are shared with another library.
#![allow(unsafe_code)]

use cuda_handles::{self as handles, Custody, Result, sys::CUgraphExec};

use super::{Executable, InstantiateOptions, nodes::Nodes, teardown::Fate};
use crate::device::{accumulator::Accumulator, context::Context};

impl Executable {
    /// Another library's executable. Each launch through the result holds the owner, so that can be
    /// dropped in flight.
    ///
    /// Its nodes are unknown, so it takes no update, and [`update_or_rebuild`](Self::update_or_rebuild)
    /// replaces it. To change nodes, take its graph with [`Graph::from_raw`](crate::Graph::from_raw).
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

    /// The driver's handle, valid while this exists, for another library or a
    /// [kernel](InstantiateOptions::device_launch) to launch. It must not be changed through that, nor used
    /// by two threads at once.
    ///
    /// Another library's launch holds all that one of ours does. Reads and guards follow it as they do all work on
    /// [lent](crate::Buffer::address) memory, but the failures of its host callbacks are not reported with it. Since its
    /// end is unknown, all that node updates have used is held from here on until a whole [update](Self::update).
    /// Once the dropped part of that passes its share of the budget, node updates give
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    pub fn as_raw(&self) -> CUgraphExec {
        if !self.handle.is_lent() {
            self.nodes.table.states().for_each(|(_, state)| state.current().uses.lend());
            self.accumulator.lend_owners();
        }
        self.handle.as_raw()
    }
}
