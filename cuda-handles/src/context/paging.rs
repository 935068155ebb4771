//! Keeps ordinary memory from being both pinned in place and read by a graph's node.
//!
//! The driver looks at a node's memory when it makes or updates an executable. If it is pinned then
//! and unpinned later, the launches fault. Shared memory, such as an `Arc<[T]>`, could be given to
//! both.

use std::{
    ops::Range,
    sync::{LazyLock, Mutex},
};

use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        sync::lock,
        this_thread,
    },
    bytes::{footprint::Footprint, footprint_set::FootprintSet},
};

/// What is pageable, and what is pinned. They are the process's, since a registration holds in
/// every context.
static CLAIMS: LazyLock<Mutex<[FootprintSet<()>; 2]>> = LazyLock::new(Mutex::default);

/// While it lives, the library neither pins nor unpins these addresses.
#[doc(hidden)]
#[derive(Debug)]
pub struct PagingClaim {
    addresses: Footprint,
    is_pinned: bool,
}

impl PagingClaim {
    /// For memory that a node reads. It is refused if the library has pinned any of it.
    pub fn pageable(addresses: Range<usize>) -> Result<Self> {
        Self::new(addresses, false).ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, "the memory that is to be pageable is pinned")
                .advising("declare its `PinnedBuffer` instead, or drop that and trim the context")
        })
    }

    pub(super) fn pinned(addresses: Range<usize>) -> Result<Self> {
        Self::new(addresses, true).ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, "a graph reads some of it as pageable memory")
                .advising("pin a copy of it, or drop that graph and its executables first")
        })
    }

    fn new(addresses: Range<usize>, is_pinned: bool) -> Option<Self> {
        let (addresses, claims) = (addresses.into(), &mut *lock(&CLAIMS));
        if claims[usize::from(!is_pinned)].overlapping(&addresses).next().is_some() {
            return None;
        }
        claims[usize::from(is_pinned)].insert(&addresses, ());
        Some(Self { addresses, is_pinned })
    }
}

impl Drop for PagingClaim {
    fn drop(&mut self) {
        if !this_thread::is_forked() {
            lock(&CLAIMS)[usize::from(self.is_pinned)].remove(&self.addresses, ());
        }
    }
}
