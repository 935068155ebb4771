//! How memory was allocated.

use std::fmt;

/// How memory was allocated, which decides what an executable lets a copy change to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// On the device, from a stream-ordered pool, as every new [`DeviceBuffer`](crate::DeviceBuffer) is.
    Pool,
    /// On the device, and not from a pool.
    Device,
    /// On the device, from a graph's allocation node.
    Graph,
    /// On the host, page-locked.
    Pinned,
    /// Ordinary host memory.
    Pageable,
    /// Migrating between the host and devices.
    Managed,
    /// A CUDA array, which has no addresses.
    Array,
}

impl MemoryKind {
    pub(crate) fn is_on_host(self) -> bool {
        matches!(self, Self::Pinned | Self::Pageable)
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pool => "device pool memory",
            Self::Device => "unpooled device memory",
            Self::Graph => "graph memory",
            Self::Pinned => "pinned memory",
            Self::Pageable => "pageable memory",
            Self::Managed => "managed memory",
            Self::Array => "a CUDA array",
        })
    }
}
