//! The shape of a kernel launch, and its limits.

use std::fmt;

const MAX_BLOCKS: Dim3 = Dim3 { x: i32::MAX as u32, y: 65_535, z: 65_535 };
/// What every GPU that has clusters allows.
const PORTABLE_CLUSTER_BLOCKS: u32 = 8;
/// What any GPU allows, for a kernel that has asked.
const MAX_CLUSTER_BLOCKS: u32 = 16;
const MAX_THREADS: Dim3 = Dim3 { x: 1024, y: 1024, z: 64 };

/// A count in three dimensions, made from `x`, `(x, y)` or `(x, y, z)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dim3 {
    /// The dimension that varies fastest.
    pub x: u32,
    /// The second dimension.
    pub y: u32,
    /// The third dimension.
    pub z: u32,
}

impl From<u32> for Dim3 {
    #[inline]
    fn from(x: u32) -> Self {
        Self { x, y: 1, z: 1 }
    }
}

impl From<(u32, u32)> for Dim3 {
    fn from((x, y): (u32, u32)) -> Self {
        Self { x, y, z: 1 }
    }
}

impl From<(u32, u32, u32)> for Dim3 {
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self { x, y, z }
    }
}

impl fmt::Display for Dim3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({}, {}, {})", self.x, self.y, self.z)
    }
}

impl Dim3 {
    /// As a cluster's size, this says that there are no clusters.
    pub(crate) const NONE: Self = Self { x: 0, y: 0, z: 0 };

    #[inline]
    fn is_none(self) -> bool {
        self.x | self.y | self.z == 0
    }

    #[inline]
    fn fits(self, max: Self) -> bool {
        let fits = |count: u32, max| count.wrapping_sub(1) < max;
        fits(self.x, max.x) & fits(self.y, max.y) & fits(self.z, max.z)
    }
}

/// How many blocks of how many threads a kernel runs with, their dynamic shared memory, and how
/// the blocks form clusters.
///
/// ```
/// use cuda_graph::{Dim3, Grid};
///
/// let one_thread_each = Grid::covering(1000, 256);
/// assert_eq!(one_thread_each.blocks(), Dim3::from(4));
/// let tiles = Grid::new((8, 8), (16, 16)).with_shared_bytes(1024);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    pub(crate) blocks: Dim3,
    pub(crate) threads: Dim3,
    pub(crate) shared_bytes: u32,
    pub(crate) cluster: Dim3,
}

/// What one kernel allows a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockLimits {
    pub(crate) threads: u32,
    /// Without asking for more.
    pub(crate) shared_bytes: u32,
    /// The size that it was compiled for.
    pub(crate) cluster: Dim3,
}

impl Grid {
    /// This many blocks, each of this many threads. A launch of no blocks runs nothing.
    #[inline]
    pub fn new(blocks: impl Into<Dim3>, threads: impl Into<Dim3>) -> Self {
        Self {
            blocks: blocks.into(),
            threads: threads.into(),
            shared_bytes: 0,
            cluster: Dim3::NONE,
        }
    }

    /// The fewest blocks of `threads` threads, at least one, that give each of `items` a thread.
    #[inline]
    pub fn covering(items: usize, threads: u32) -> Self {
        let blocks = items.div_ceil(threads.max(1) as usize).max(1);
        Self::new(u32::try_from(blocks).unwrap_or(u32::MAX), threads)
    }

    /// Gives each block this much dynamic shared memory, up to all that the device allows a block.
    /// The library raises the kernel's limit where that is needed.
    #[must_use]
    pub fn with_shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Groups the blocks in clusters of this size, which must divide the grid.
    ///
    /// Clusters need compute capability 9.0. Every such GPU takes 8 blocks in a cluster, and some,
    /// such as the H100, take 16. The library asks the driver for the larger size where that is
    /// needed.
    #[must_use]
    pub fn with_cluster(self, blocks: impl Into<Dim3>) -> Self {
        Self { cluster: blocks.into(), ..self }
    }

    /// The number of blocks.
    pub fn blocks(&self) -> Dim3 {
        self.blocks
    }

    /// The number of threads in a block.
    pub fn threads(&self) -> Dim3 {
        self.threads
    }

    /// Each block's dynamic shared memory.
    pub fn shared_bytes(&self) -> u32 {
        self.shared_bytes
    }

    /// The number of blocks in a cluster, if there are clusters.
    #[inline]
    pub fn cluster(&self) -> Option<Dim3> {
        Some(self.cluster).filter(|cluster| !cluster.is_none())
    }

    #[inline]
    pub(crate) fn block_count(&self) -> u64 {
        let Dim3 { x, y, z } = self.blocks;
        (u64::from(x) * u64::from(y)).saturating_mul(z.into())
    }

    pub(crate) fn is_empty(&self) -> bool {
        [self.blocks.x, self.blocks.y, self.blocks.z].contains(&0)
    }

    /// Takes this size of cluster unless it has one.
    #[inline]
    pub(crate) fn or_cluster(self, cluster: Dim3) -> Self {
        Self { cluster: self.cluster().unwrap_or(cluster), ..self }
    }

    /// Whether the kernel must ask for its clusters. The product can wrap only for a grid that
    /// fails [`check`](Self::check), whose launch is refused whatever this says.
    pub(crate) fn has_large_clusters(&self) -> bool {
        let Dim3 { x, y, z } = self.cluster;
        x.wrapping_mul(y).wrapping_mul(z) > PORTABLE_CLUSTER_BLOCKS
    }

    /// For a kernel that strides over its items: enough blocks to fill a large GPU, and no more.
    pub(crate) fn striding(items: usize) -> Self {
        Self::covering(items.min(1 << 19), 256)
    }

    /// Whether [`check`](Self::check) would pass, for the grids that most launches have.
    #[inline]
    pub(crate) fn is_plain(&self, limits: &BlockLimits) -> bool {
        let Self { blocks, threads, shared_bytes, cluster } = *self;
        // The product can wrap only if the threads do not fit.
        blocks.fits(MAX_BLOCKS)
            & threads.fits(MAX_THREADS)
            & (threads.x.wrapping_mul(threads.y).wrapping_mul(threads.z) <= limits.threads)
            & (shared_bytes <= limits.shared_bytes)
            & cluster.is_none()
    }

    /// The driver would refuse these with a bare code, and an executable would take a cluster that
    /// does not divide its grid.
    pub(crate) fn check(&self, limits: &BlockLimits) -> Result<(), String> {
        let Self { blocks, threads, shared_bytes, .. } = *self;
        Err(if !blocks.fits(MAX_BLOCKS) && !self.is_empty() {
            format!("{blocks} blocks are outside the range from (0, 0, 0) to {MAX_BLOCKS}")
        } else if !threads.fits(MAX_THREADS) {
            format!("{threads} threads are outside the range from (1, 1, 1) to {MAX_THREADS}")
        } else if threads.x * threads.y * threads.z > limits.threads {
            format!("{threads} threads are more than the {} that a block can have", limits.threads)
        } else if shared_bytes > limits.shared_bytes {
            let limit = limits.shared_bytes;
            format!(
                "{shared_bytes} bytes of dynamic shared memory are more than the limit, {limit}"
            )
        } else {
            return self.cluster().map_or(Ok(()), |cluster| self.check_cluster(cluster, limits));
        })
    }

    /// For a kernel that may have been compiled for one shape of block. The driver also takes a
    /// block of one thread for it.
    pub(crate) fn check_block(&self, required: Option<Dim3>) -> Result<(), String> {
        let threads = self.threads;
        required.filter(|&required| ![required, Dim3::from(1)].contains(&threads)).map_or(
            Ok(()),
            |required| {
                Err(format!("it was compiled for blocks of {required} threads, not {threads}"))
            },
        )
    }

    fn check_cluster(&self, cluster: Dim3, limits: &BlockLimits) -> Result<(), String> {
        let (blocks, Dim3 { x, y, z }) = (self.blocks, cluster);
        let size = x.saturating_mul(y).saturating_mul(z);
        Err(if ![Dim3::NONE, cluster].contains(&limits.cluster) {
            format!("it was compiled for clusters of {}, not {cluster}", limits.cluster)
        } else if !(1..=MAX_CLUSTER_BLOCKS).contains(&size) {
            format!("a cluster of {cluster} does not have 1 to {MAX_CLUSTER_BLOCKS} blocks")
        } else if (blocks.x % x, blocks.y % y, blocks.z % z) != (0, 0, 0) {
            format!("clusters of {cluster} do not divide {blocks} blocks")
        } else {
            return Ok(());
        })
    }
}
