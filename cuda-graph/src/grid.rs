//! The shape of a kernel launch, and its limits.

use std::fmt;

const MAX_BLOCKS: Dim3 = Dim3 { x: i32::MAX as u32, y: 65_535, z: 65_535 };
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
    #[inline]
    fn fits(self, max: Self) -> bool {
        (1..=max.x).contains(&self.x)
            && (1..=max.y).contains(&self.y)
            && (1..=max.z).contains(&self.z)
    }
}

/// How many blocks of how many threads a kernel runs with, and their dynamic shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    pub(crate) blocks: Dim3,
    pub(crate) threads: Dim3,
    pub(crate) shared_bytes: u32,
}

/// What one kernel allows a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockLimits {
    pub(crate) threads: u32,
    pub(crate) shared_bytes: u32,
}

impl Grid {
    /// This many blocks, each of this many threads.
    pub fn new(blocks: impl Into<Dim3>, threads: impl Into<Dim3>) -> Self {
        Self { blocks: blocks.into(), threads: threads.into(), shared_bytes: 0 }
    }

    /// The fewest blocks of `threads` threads, at least one, that give each of `items` a thread.
    pub fn covering(items: usize, threads: u32) -> Self {
        let blocks = items.div_ceil(threads.max(1) as usize).max(1);
        Self::new(u32::try_from(blocks).unwrap_or(u32::MAX), threads)
    }

    /// Gives each block this much dynamic shared memory.
    #[must_use]
    pub fn with_shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    /// For a kernel that strides over its items: enough blocks to fill a large GPU, and no more.
    pub(crate) fn striding(items: usize) -> Self {
        Self::covering(items.min(1 << 19), 256)
    }

    /// The driver would refuse all of these with a bare "invalid value".
    #[inline]
    pub(crate) fn check(&self, limits: BlockLimits) -> Result<(), String> {
        let Self { blocks, threads, shared_bytes } = *self;
        Err(if !blocks.fits(MAX_BLOCKS) {
            format!("{blocks} blocks are outside the range from (1, 1, 1) to {MAX_BLOCKS}")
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
            return Ok(());
        })
    }
}
