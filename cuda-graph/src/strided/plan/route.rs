//! Chooses who does a copy. The documentation of [`transfer`](crate::transfer) has the same table.

use smallvec::SmallVec;

use super::walk::{DESTINATION, SOURCE, Side, Walk};
use crate::strided::layout::Layout;

/// Up to this size the driver's own staging of ordinary memory is faster than the ring.
const SMALL_BYTES: usize = 64 << 10;

/// Each write of fewer bytes takes a packet of its own on the link.
const SECTOR_BYTES: usize = 32;

/// From this size on, host threads beat the device at writing such short runs.
const SCATTER_BYTES: usize = 256 << 10;

/// With rows of this length the driver's pitched copy is as fast as a kernel, and needs no processor.
const PITCHED_BYTES: usize = 256;

/// Where one side of a copy lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    Device,
    Pinned,
    /// Ordinary host memory, which the call must be done with when it returns.
    Borrowed,
    /// Ordinary host memory that has been handed over.
    Taken,
    File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// The host's threads.
    Host,
    /// One copy or kernel of the device.
    Direct,
    /// One small copy that the driver stages itself.
    Small,
    /// Through the ring, with threads that serve this side.
    Staged(Side),
    /// The same, with threads that the stream starts when it gets there.
    Deferred(Side),
}

impl Route {
    #[cfg(feature = "tracing")]
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Host => "host threads",
            Self::Direct => "the device",
            Self::Small => "the driver's staging",
            Self::Staged(_) => "the ring",
            Self::Deferred(_) => "the ring, queued whole",
        }
    }

    pub(crate) fn of(walk: &Walk, sites: [Site; 2], has_stream: bool) -> Self {
        use Site::*;
        let is_small = || walk.is_linear() && walk.bytes(SOURCE) <= SMALL_BYTES;
        let staged = |side| if has_stream { Self::Deferred(side) } else { Self::Staged(side) };
        match sites {
            [Device, Pinned] if scatters(walk) => staged(DESTINATION),
            [Device, Device | Pinned] | [Pinned, Device] => Self::Direct,
            [Pinned, Pinned] if has_stream => Self::Direct,
            [Borrowed | Taken, Device] if is_small() => Self::Small,
            [Device, Borrowed | Taken] if is_small() && !has_stream => Self::Small,
            [Taken, Device] => staged(SOURCE),
            [Device, Taken] => staged(DESTINATION),
            [Taken, Pinned] if has_stream => staged(SOURCE),
            [Pinned, Taken] if has_stream => staged(DESTINATION),
            [_, Device] => Self::Staged(SOURCE),
            [Device, _] => Self::Staged(DESTINATION),
            _ => Self::Host,
        }
    }
}

/// Whether the destination is many runs that are shorter than a sector.
fn scatters(walk: &Walk) -> bool {
    walk.run_bytes(DESTINATION) < SECTOR_BYTES && walk.bytes(DESTINATION) >= SCATTER_BYTES
}

/// Whether the driver's pitched copy can do this, and does it well across the link.
pub(crate) fn has_long_rows(walk: &Walk) -> bool {
    let (width, [rows]) = walk.runs() else { return false };
    let fits = |pitch| (width as isize..=i32::MAX as isize).contains(&pitch);
    walk.conversion.is_none() && width >= PITCHED_BYTES && rows.strides.into_iter().all(fits)
}

/// Whether a copy is one run of elements, and would be with more along an axis that has one or none. So
/// a node is of one kind for any number of rows of a wider matrix, and can be updated among them.
pub(crate) fn stays_linear([from, to]: [&Layout; 2]) -> bool {
    let mut axes: SmallVec<[_; 4]> = from.axes().zip(to.axes()).collect();
    axes.sort_unstable_by_key(|((_, stride), _)| stride.unsigned_abs());
    let run = axes.into_iter().try_fold(1, |run: usize, ((len, ours), (_, theirs))| {
        (ours == theirs && ours.unsigned_abs() == run).then_some(run * len)
    });
    run.is_some_and(|run| {
        from.strides.iter().chain(&to.strides).all(|stride| stride.unsigned_abs() <= run)
    })
}
