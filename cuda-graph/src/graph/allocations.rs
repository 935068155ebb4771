//! What a graph knows of the memory that its launches allocate.

use std::{
    collections::BTreeMap,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cuda_handles::{Error, ErrorKind, Result, sys::CUdeviceptr};
use rustc_hash::FxHashSet;

use super::ancestry::Ancestry;
use crate::{
    base::id::{Serial, Slot},
    op::Action,
};

pub(super) struct Allocation {
    pub(super) address: CUdeviceptr,
    pub(super) bytes: usize,
    /// The node from which on it can be used.
    pub(super) ready: Slot,
    /// That node, and the later ones that have used it.
    pub(super) users: FxHashSet<Slot>,
    /// Written under the graph's lock.
    pub(super) is_freed: AtomicBool,
    /// Whether the library that made it has forgotten it, and left the free to the graph.
    pub(super) is_returned: bool,
}

#[derive(Default)]
pub(crate) struct Allocations {
    pub(super) all: Vec<Allocation>,
    /// From each of these addresses up to the next, the position of the latest allocation there. An
    /// address is used again only after it was freed.
    latest: BTreeMap<CUdeviceptr, Option<usize>>,
    pub(super) ancestry: Mutex<Ancestry>,
    /// Another library's capture can free what an earlier graph allocated, and a child that was
    /// moved in can have frees of its own.
    has_frees: bool,
    /// The next node's number at the time when frees were first added behind all others.
    pub(super) sealed_at: OnceLock<Serial>,
}

impl Allocations {
    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty() && !self.has_frees
    }

    pub(super) fn expect_none(&self, consequence: &str) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Unsupported,
            format!("the graph has allocations, so {consequence}"),
        ))
    }

    /// Notes a node that the driver has, if it allocates or frees.
    pub(super) fn note(&mut self, slot: Slot, action: &Action) {
        match *action {
            Action::Allocation { address, bytes } => {
                self.cover(address, address + bytes.max(1) as u64);
                let (users, is_freed) = (FxHashSet::from_iter([slot]), false.into());
                self.all.push(Allocation {
                    address,
                    bytes,
                    ready: slot,
                    users,
                    is_freed,
                    is_returned: false,
                });
            }
            Action::Free { address } => {
                self.has_frees = true;
                let freed = self.position_of(address).map(|position| &self.all[position]);
                freed.inspect(|allocation| allocation.is_freed.store(true, Relaxed));
            }
            _ => {}
        }
    }

    /// Gives these addresses to the next allocation.
    fn cover(&mut self, start: CUdeviceptr, end: CUdeviceptr) {
        self.latest.insert(end, self.position_of(end));
        while let Some((&within, _)) = self.latest.range(start..end).next() {
            self.latest.remove(&within);
        }
        self.latest.insert(start, Some(self.all.len()));
    }

    pub(crate) fn note_returned(&mut self, address: CUdeviceptr) {
        self.position_of(address).inspect(|&position| self.all[position].is_returned = true);
    }

    pub(super) fn note_child(&mut self) {
        self.has_frees = true;
    }

    /// The latest allocation that has this byte.
    pub(super) fn position_of(&self, address: CUdeviceptr) -> Option<usize> {
        *self.latest.range(..=address).next_back()?.1
    }

    pub(crate) fn contains(&self, address: CUdeviceptr) -> bool {
        self.position_of(address).is_some()
    }
}
