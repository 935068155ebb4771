//! Both sides of a copy as one nest of loops, with as few levels as there can be.

use std::cmp::Reverse;

use cuda_handles::{AccessMode, Footprint, Repeat, Result, Span};
use smallvec::SmallVec;

use crate::strided::{element::Conversion, layout::Layout};

/// An index into the pairs here.
pub(crate) type Side = usize;
pub(crate) const SOURCE: Side = 0;
pub(crate) const DESTINATION: Side = 1;

/// What a copy does to each side.
pub(crate) const MODES: [AccessMode; 2] = [AccessMode::Read, AccessMode::Write];

/// The link carries this much in the time that the driver takes for one call.
pub(crate) const BLOCK_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) len: usize,
    /// In bytes.
    pub(crate) strides: [isize; 2],
}

impl Axis {
    pub(crate) const ONE: Self = Self { len: 1, strides: [0; 2] };

    /// `starts`, moved by `index` steps.
    #[inline]
    pub(crate) fn advance(&self, starts: [u64; 2], index: usize) -> [u64; 2] {
        [SOURCE, DESTINATION].map(|side| {
            starts[side].wrapping_add_signed((index as i64).wrapping_mul(self.strides[side] as i64))
        })
    }
}

pub(super) type Dims = SmallVec<[Axis; 3]>;

/// Without a conversion its elements are bytes, so an element, a row and a whole array are alike.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Walk {
    /// The addresses of the first pair of elements. For a file that is an offset.
    pub(crate) starts: [u64; 2],
    /// The outermost first. None has one element, and an empty walk has a single one of none.
    pub(crate) dims: Dims,
    pub(crate) conversion: Option<Conversion>,
}

impl Walk {
    /// The layouts have one shape, and lie in the memory at `bases`.
    pub(crate) fn between(
        bases: [u64; 2],
        [from, to]: [&Layout; 2],
        conversion: Option<Conversion>,
    ) -> Self {
        let starts = [bases[SOURCE] + from.offset as u64, bases[DESTINATION] + to.offset as u64];
        if from.len() == 0 {
            let dims = Dims::from_slice(&[Axis { len: 0, strides: [1; 2] }]);
            return Self { starts, dims, conversion };
        }
        let dims = from.axes().zip(to.axes()).map(|((len, a), (_, b))| Axis {
            len,
            strides: [a * from.size as isize, b * to.size as isize],
        });
        Self::new(starts, dims.collect(), from.size, conversion)
    }

    /// One run of bytes.
    pub(crate) fn linear(starts: [u64; 2], bytes: usize) -> Self {
        Self::new(starts, Dims::new(), bytes, None)
    }

    /// In the destination's order. `size` is that of an element that is not converted.
    pub(super) fn new(
        starts: [u64; 2],
        mut dims: Dims,
        size: usize,
        conversion: Option<Conversion>,
    ) -> Self {
        if conversion.is_none() {
            dims.push(Axis { len: size, strides: [1; 2] });
        }
        Self { starts, dims, conversion }.in_order_of(DESTINATION)
    }

    /// The same copy, going up through one side's memory. Axes along which that side repeats come
    /// first.
    pub(crate) fn in_order_of(mut self, side: Side) -> Self {
        self.dims.retain(|dim| dim.len != 1);
        for dim in self.dims.iter_mut().filter(|dim| dim.strides[side] < 0) {
            self.starts = dim.advance(self.starts, dim.len - 1);
            dim.strides = dim.strides.map(|stride| -stride);
        }
        self.dims.sort_by_key(|dim| (dim.strides[side] != 0, Reverse(dim.strides[side])));
        self.dims.dedup_by(|inner, outer| {
            let spans = inner.strides.map(|stride| stride.checked_mul(inner.len as isize));
            let merges = spans == outer.strides.map(Some);
            if merges {
                *outer = Axis { len: outer.len * inner.len, ..*inner };
            }
            merges
        });
        self
    }

    /// The bytes of an element.
    #[inline]
    pub(crate) fn sizes(&self) -> [usize; 2] {
        self.conversion.map_or([1; 2], |conversion| [conversion.from.size(), conversion.to.size()])
    }

    #[inline]
    pub(crate) fn bytes(&self, side: Side) -> usize {
        self.dims.iter().map(|dim| dim.len).product::<usize>() * self.sizes()[side]
    }

    /// How many elements at a time are neighbours on both sides, and the axes along which those repeat.
    #[inline]
    pub(crate) fn runs(&self) -> (usize, &[Axis]) {
        match self.dims.split_last() {
            Some((inner, outer)) if inner.strides == self.sizes().map(|size| size as isize) => {
                (inner.len, outer)
            }
            _ => (1, &self.dims),
        }
    }

    /// How many bytes at a time are neighbours on one side, whatever the other side's are. The walk
    /// is in that side's order.
    pub(super) fn run_bytes(&self, side: Side) -> usize {
        self.dims.iter().rev().fold(self.sizes()[side], |run, dim| {
            if dim.strides[side] == run as isize { run * dim.len } else { run }
        })
    }

    /// Whether it is one run of bytes.
    #[inline]
    pub(crate) fn is_linear(&self) -> bool {
        self.conversion.is_none() && self.runs().1.is_empty()
    }

    /// Whether it is one run that is too short to be worth a driver call of its own.
    #[inline]
    pub(crate) fn is_block(&self) -> bool {
        self.is_linear() && self.bytes(SOURCE) <= BLOCK_BYTES
    }

    /// The bytes that one side covers of the memory at `base`.
    pub(crate) fn footprint(&self, side: Side, base: u64) -> Result<Footprint> {
        let backwards = self.dims.iter().filter(|dim| dim.strides[side] < 0);
        let first = backwards.fold(self.starts, |starts, dim| dim.advance(starts, dim.len - 1));
        let repeat =
            |dim: &Axis| Repeat { count: dim.len, stride: dim.strides[side].unsigned_abs() };
        Footprint::new(
            (first[side] - base) as usize,
            self.sizes()[side],
            self.dims.iter().map(repeat),
        )
    }

    /// From one side's lowest address to its highest.
    #[inline]
    pub(crate) fn span(&self, side: Side, mode: AccessMode) -> Span {
        let mut span = Span::new(self.starts[side], self.sizes()[side], mode);
        for dim in &self.dims {
            let Some(steps) = dim.len.checked_sub(1) else { return Span::new(0, 0, mode) };
            let reach = (steps * dim.strides[side].unsigned_abs()) as u64;
            if dim.strides[side] < 0 { span.start -= reach } else { span.end += reach }
        }
        span
    }

    /// The `len` steps of one axis from `first`.
    pub(crate) fn narrow(&mut self, axis: usize, first: usize, len: usize) {
        self.starts = self.dims[axis].advance(self.starts, first);
        self.dims[axis].len = len;
    }

    /// Of `dims`, which are in the destination's order, the one that is the source's fastest if that
    /// is not the last.
    pub(crate) fn crossing(dims: &[Axis]) -> Option<usize> {
        let (last, others) = dims.split_last()?;
        let stride = |dim: &Axis| dim.strides[SOURCE].unsigned_abs();
        let is_faster = |&axis: &usize| (1..stride(last)).contains(&stride(&others[axis]));
        (0..others.len()).filter(is_faster).min_by_key(|&axis| stride(&others[axis]))
    }
}
