//! Chooses the kernel for a copy, and writes its argument: the `Walk` of `kernels/walk.cuh`.

use super::walk::{Axis, DESTINATION, Dims, SOURCE, Walk};
use crate::strided::{element::F8Overflow, layout::MAX_RANK};

const THREADS: usize = 256;
/// The items that a thread has in flight, and the elements in a group.
const DEPTH: usize = 4;
const GROUP: usize = 4;
/// The binary logarithms of the items in a tile that is transposed, and in one of groups.
const TILE_BITS: u32 = 12;
const GROUP_TILE_BITS: u32 = 10;
const WIDEST_UNIT: usize = 16;

/// Blocks stride over the work. A few fill the link, and leave the device to other kernels.
const MOST_BLOCKS: usize = 1 << 20;
const LINK_BLOCKS: usize = 64;

/// Half as many still fill any device.
const FULL_BLOCKS: usize = 8192;

/// A smaller matrix is transposed well enough by the cache.
const LEAST_TILED: usize = 1024;

/// The axes in the argument of [`CopyKernel::Deep`], where an element's bytes can be one, and in that of the others.
const DEEP_AXES: usize = MAX_RANK + 1;
const AXES: usize = 9;

/// The transfer kernels. Each has the file of its name in `kernels/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CopyKernel {
    Move,
    Transpose,
    TransposeWide,
    ConvertGroups,
    ConvertElements,
    ConvertTiles,
    Deep,
}

impl CopyKernel {
    pub(crate) const ALL: [Self; 7] = [
        Self::Move,
        Self::Transpose,
        Self::TransposeWide,
        Self::ConvertGroups,
        Self::ConvertElements,
        Self::ConvertTiles,
        Self::Deep,
    ];
}

pub(crate) struct KernelPlan {
    pub(crate) program: CopyKernel,
    pub(crate) blocks: u32,
    pub(crate) argument: Vec<u64>,
}

/// What a kernel steps through.
struct Items {
    program: CopyKernel,
    /// The fastest first.
    axes: Dims,
    sizes: [usize; 2],
    /// The two axes that tiles cover, and the binary logarithm of a tile's length along the first.
    tiling: Option<([Axis; 2], u32)>,
    tail: usize,
}

/// The largest power of two that divides one side's address and its `dims`' strides.
fn alignment(walk: &Walk, dims: &[Axis], side: usize) -> usize {
    let bits = dims.iter().fold(walk.starts[side], |bits, dim| bits | dim.strides[side] as u64);
    1 << bits.trailing_zeros().min(16)
}

/// `index / len` is the high word of `index` times the first, shifted by the second, for any index of
/// 63 bits and a length of 2 or more.
fn reciprocal(len: usize) -> [u64; 2] {
    let bits = len.max(2).next_power_of_two().ilog2();
    [(1u128 << (63 + bits)).div_ceil(len.max(2) as u128) as u64, u64::from(bits) - 1]
}

impl Items {
    fn plain(program: CopyKernel, dims: &[Axis], sizes: [usize; 2]) -> Self {
        let program = if dims.len() > AXES { CopyKernel::Deep } else { program };
        Self { program, axes: dims.iter().rev().copied().collect(), sizes, tiling: None, tail: 0 }
    }

    /// Tiles with the binary logarithms `bits` of their lengths along `edges`, unless that takes too many axes.
    fn tiled(
        program: CopyKernel,
        mut rest: Dims,
        edges: [Axis; 2],
        bits: [u32; 2],
        sizes: [usize; 2],
    ) -> Option<Self> {
        for axis in [1, 0] {
            let strides = edges[axis].strides.map(|stride| stride.wrapping_shl(bits[axis]));
            rest.push(Axis { len: edges[axis].len.div_ceil(1 << bits[axis]), strides });
        }
        let tiling = Some((edges, bits[0]));
        (rest.len() <= AXES).then(|| Self { tiling, ..Self::plain(program, &rest, sizes) })
    }

    fn transposed(program: CopyKernel, dims: &[Axis], sizes: [usize; 2]) -> Option<Self> {
        let mut rest = Dims::from_slice(dims);
        let edges = [rest.remove(Walk::crossing(dims)?), rest.pop()?];
        // Square, unless an axis is too short for that.
        let [first, second] = edges.map(|dim| dim.len.next_power_of_two().ilog2());
        let bits = first.min(TILE_BITS - second.min(TILE_BITS / 2));
        let is_large = edges[0].len * edges[1].len >= LEAST_TILED;
        is_large.then(|| Self::tiled(program, rest, edges, [bits, TILE_BITS - bits], sizes))?
    }

    fn grouped(walk: &Walk) -> Option<Self> {
        let (sizes, (run, outer)) = (walk.sizes(), walk.runs());
        let bytes = sizes.map(|size| GROUP * size);
        let fits = |side| bytes[side] <= WIDEST_UNIT && alignment(walk, outer, side) >= bytes[side];
        let mut rest = Dims::from_slice(outer);
        let row = Axis { len: run / GROUP, strides: bytes.map(|bytes| bytes as isize) };
        let edges = [row, rest.pop().unwrap_or(Axis::ONE)];
        let is_whole = run % GROUP == 0 && (rest.is_empty() || run * edges[1].len >= LEAST_TILED);
        let bits = row.len.next_power_of_two().ilog2().min(GROUP_TILE_BITS);
        if !(fits(SOURCE) && fits(DESTINATION) && (is_whole || outer.is_empty())) {
            return None;
        }
        let bits = [bits, GROUP_TILE_BITS - bits];
        let tiles = Self::tiled(CopyKernel::ConvertGroups, rest, edges, bits, sizes)?;
        Some(Self { tail: run % GROUP, ..tiles })
    }

    fn copying(walk: &Walk) -> Self {
        let (run, dims) = walk.runs();
        let aligned = alignment(walk, dims, SOURCE).min(alignment(walk, dims, DESTINATION));
        let unit = aligned.min(1 << (run | WIDEST_UNIT).trailing_zeros());
        let program = if unit == 8 { CopyKernel::TransposeWide } else { CopyKernel::Transpose };
        let tiles = (run == unit && unit <= 8).then(|| Self::transposed(program, dims, [unit; 2]));
        tiles.flatten().unwrap_or_else(|| {
            let mut dims = Dims::from_slice(dims);
            dims.extend(
                (run != unit).then_some(Axis { len: run / unit, strides: [unit as isize; 2] }),
            );
            Self::plain(CopyKernel::Move, &dims, [unit; 2])
        })
    }

    fn converting(walk: &Walk, is_aligned: bool) -> Self {
        let transposed = || Self::transposed(CopyKernel::ConvertTiles, &walk.dims, walk.sizes());
        (Self::grouped(walk).or_else(|| transposed().filter(|_| is_aligned)))
            .unwrap_or_else(|| Self::plain(CopyKernel::ConvertElements, &walk.dims, walk.sizes()))
    }
}

impl KernelPlan {
    pub(crate) const THREADS: u32 = THREADS as u32;

    /// The walk is in the destination's order.
    pub(crate) fn new(walk: &Walk, crosses_link: bool) -> Self {
        let is_aligned = [SOURCE, DESTINATION]
            .iter()
            .all(|&side| alignment(walk, &walk.dims, side) >= walk.sizes()[side]);
        let Items { program, axes, sizes, tiling, tail } = match walk.conversion {
            None => Items::copying(walk),
            Some(_) => Items::converting(walk, is_aligned),
        };
        let count: usize = axes.iter().map(|axis| axis.len).product();
        let blocks = match tiling {
            // A tile of groups is so little work that starting its block would show.
            Some(_) if program == CopyKernel::ConvertGroups && count > FULL_BLOCKS => count / 2,
            Some(_) => count,
            None => count.div_ceil(THREADS * DEPTH),
        };
        let blocks = blocks.clamp(1, if crosses_link { LINK_BLOCKS } else { MOST_BLOCKS }) as u32;

        let (edges, tile_bits) = tiling.unwrap_or(([Axis::ONE; 2], 0));
        let [from, to, saturates] = walk.conversion.map_or([0; 3], |conversion| {
            let saturates = conversion.overflow == F8Overflow::Saturate;
            [conversion.from as u32, conversion.to as u32, saturates.into()]
        });
        let [rank, source_size, size, tail] =
            [axes.len(), sizes[0], sizes[1], tail].map(|n| n as u32);
        let halves =
            [rank, source_size, size, from, to, saturates, is_aligned.into(), tail, tile_bits, 0];

        let mut argument = Vec::with_capacity(64);
        argument.extend(walk.starts);
        argument.extend([count, edges[0].len, edges[1].len].map(|len| len as u64));
        argument.extend(edges.iter().flat_map(|edge| edge.strides).map(|stride| stride as u64));
        argument.extend(bytemuck::cast::<_, [u64; 5]>(halves));
        let room = if program == CopyKernel::Deep { DEEP_AXES } else { AXES };
        for axis in (0..room).map(|number| axes.get(number).unwrap_or(&Axis::ONE)) {
            argument.push(axis.len as u64);
            argument.extend(if axis.len > 1 { reciprocal(axis.len) } else { [0; 2] });
            argument.extend(axis.strides.map(|stride| stride as u64));
        }
        Self { program, blocks, argument }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_walk_of_more_than_nine_axes_takes_the_long_argument() {
        let plan = |rank: usize| {
            let axis = |n: usize| Axis { len: 2, strides: [1 << n, 1 << (rank - 1 - n)] };
            let plan =
                KernelPlan::new(&Walk::new([0; 2], (0..rank).map(axis).collect(), 1, None), false);
            (plan.program, size_of_val(&plan.argument[..]))
        };
        assert_eq!([2, 9].map(plan), [(CopyKernel::Move, 472); 2]);
        assert_eq!([10, MAX_RANK].map(plan), [(CopyKernel::Deep, 1432); 2]);
    }

    #[test]
    fn reciprocals_divide_every_index_of_63_bits() {
        let near_powers = || (1..63).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]);
        for len in near_powers().chain([3, 7, 600_000, i64::MAX as u64]).filter(|&len| len > 1) {
            let [magic, shift] = reciprocal(len as usize);
            let last_multiple = i64::MAX as u64 / len * len;
            for index in near_powers().chain([0, len - 1, len, last_multiple - 1, last_multiple]) {
                let quotient = (u128::from(index) * u128::from(magic)) >> 64 >> shift;
                assert_eq!(quotient as u64, index / len, "{index} / {len}");
            }
        }
    }
}
