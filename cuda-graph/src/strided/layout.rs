//! Where a view's elements lie. Nothing here calls the driver.
//!
//! A layout passes [`Layout::checked`] once. Those derived from it cover only bytes that it does, so
//! no offset of a real element can overflow. An empty layout has no elements, and never moves.

use std::ops::{Bound, Range};

use cuda_handles::{Footprint, Repeat, Result};
use smallvec::SmallVec;

use crate::base::error::invalid;

/// The most axes that a view can have.
pub const MAX_RANK: usize = 32;

type PerAxis<T> = SmallVec<[T; 4]>;

/// Which axis is the fastest when elements are counted off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// The last, as in C.
    #[default]
    RowMajor,
    /// The first, as in Fortran.
    ColumnMajor,
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    /// The bytes from the start of the memory to the element whose indices are all 0.
    pub(crate) offset: usize,
    /// The bytes of an element.
    pub(crate) size: usize,
    pub(crate) shape: PerAxis<usize>,
    /// In elements. That of an axis with one element means nothing.
    pub(crate) strides: PerAxis<isize>,
}

/// The bytes that a shape's elements take.
pub(crate) fn byte_count(shape: &[usize], size: usize) -> Result<usize> {
    if shape.len() > MAX_RANK {
        let cause = format!("it has {} axes, and the limit is {MAX_RANK}", shape.len());
        return Err(
            invalid(cause).advising("merge neighbouring axes, or leave out those of length 1")
        );
    }
    let bytes = shape.iter().try_fold(size, |bytes, &len| bytes.checked_mul(len.max(1)));
    match bytes.filter(|&bytes| isize::try_from(bytes).is_ok()) {
        Some(bytes) => Ok(if shape.contains(&0) { 0 } else { bytes }),
        None => Err(invalid(format!("the size of {shape:?} elements of {size} bytes overflows"))),
    }
}

/// The elements that `range` names among `len`.
pub(crate) fn resolve(range: (Bound<&usize>, Bound<&usize>), len: usize) -> Result<Range<usize>> {
    let start = match range.0 {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&start) => start as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.1 {
        Bound::Included(&end) => end as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => len as u128,
    };
    if start > end || end > len as u128 {
        return Err(invalid(format!("{start}..{end} is out of bounds of a length of {len}")));
    }
    Ok(start as usize..end as usize)
}

/// How far the elements reach before and after the first, in elements.
pub(crate) fn reach(shape: &[usize], strides: &[isize]) -> [i128; 2] {
    let steps = shape.iter().zip(strides).map(|(&len, &stride)| (len as i128 - 1) * stride as i128);
    steps.fold([0, 0], |[low, high], step| [low + step.min(0), high + step.max(0)])
}

impl Layout {
    /// The whole elements in `bytes`, which exist.
    #[inline]
    pub(crate) fn run(bytes: Range<usize>, size: usize) -> Self {
        let shape = PerAxis::from_buf_and_len([bytes.len() / size; 4], 1);
        Self { offset: bytes.start, size, shape, strides: PerAxis::from_buf_and_len([1; 4], 1) }
    }

    /// The one validator. `room` is a run of elements, and `first` an index into it.
    pub(crate) fn checked(
        room: &Self,
        first: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        if shape.len() != strides.len() {
            return Err(invalid(format!("{shape:?} and the strides {strides:?} differ in rank")));
        }
        let (size, mut offset) = (room.size, room.offset);
        if byte_count(shape, size)? > 0 {
            let ([low, high], len) =
                (reach(shape, strides).map(|by| by + first as i128), room.len());
            if low < 0 || high >= len as i128 {
                return Err(invalid(format!(
                    "{shape:?} with strides {strides:?} from {first} would reach elements {low} to \
                     {high}, out of bounds of {len}"
                )));
            }
            offset += first * size;
        }
        Ok(Self { offset, size, shape: shape.into(), strides: strides.into() })
    }

    /// Row-major elements of `size` that take exactly `bytes`.
    pub(crate) fn dense(bytes: Range<usize>, size: usize, shape: &[usize]) -> Result<Self> {
        let needed = byte_count(shape, size)?;
        if needed != bytes.len() {
            return Err(invalid(format!(
                "{shape:?} elements of {size} bytes take {needed} bytes, and there are {}",
                bytes.len()
            )));
        }
        let mut strides: PerAxis<_> = shape.iter().map(|_| 1).collect();
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis].max(1) as isize;
        }
        Self::checked(&Self::run(bytes, size), 0, shape, &strides)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Each axis that has more than one element, as its length and stride.
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).filter(|&(len, _)| len > 1)
    }

    /// Whether the elements lie one after another in row-major order.
    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        let follows = |next: usize, (len, stride)| (stride == next as isize).then_some(next * len);
        self.len() == 0 || self.axes().rev().try_fold(1, follows).is_some()
    }

    /// The bytes of such elements.
    pub(crate) fn contiguous(&self) -> Result<Range<usize>> {
        if !self.is_contiguous() {
            let Self { shape, strides, .. } = self;
            return Err(invalid(format!("{shape:?} with strides {strides:?} is not contiguous")));
        }
        Ok(self.offset..self.offset + self.len() * self.size)
    }

    pub(crate) fn footprint(&self) -> Result<Footprint> {
        self.footprint_at(0)
    }

    /// The same, for memory that starts at `base`.
    pub(crate) fn footprint_at(&self, base: usize) -> Result<Footprint> {
        let first = base + self.offset;
        if self.len() == 0 {
            return Ok((first..first).into());
        }
        let before = -reach(&self.shape, &self.strides)[0] as usize * self.size;
        let repeat = |(count, stride): (_, isize)| Repeat {
            count,
            stride: stride.unsigned_abs() * self.size,
        };
        Footprint::new(first - before, self.size, self.axes().map(repeat))
    }

    /// Refuses a layout to be written in which elements share their bytes.
    pub(crate) fn expect_distinct(&self) -> Result<()> {
        if self.footprint()?.overlaps_itself() {
            let Self { shape, strides, .. } = self;
            let cause = format!(
                "{shape:?} with strides {strides:?} overlaps itself, and cannot be written"
            );
            return Err(invalid(cause));
        }
        Ok(())
    }

    pub(crate) fn len_of(&self, axis: usize) -> Result<usize> {
        let missing = || invalid(format!("{:?} has no axis {axis}", self.shape));
        self.shape.get(axis).copied().ok_or_else(missing)
    }

    /// Makes `index`, which the axis has, its first.
    fn start_at(&mut self, axis: usize, index: usize) {
        if self.len() > 0 {
            let bytes = index as isize * self.strides[axis] * self.size as isize;
            self.offset = self.offset.wrapping_add_signed(bytes);
        }
    }

    pub(crate) fn slice(
        &mut self,
        axis: usize,
        range: (Bound<&usize>, Bound<&usize>),
    ) -> Result<()> {
        let range = resolve(range, self.len_of(axis)?)?;
        self.shape[axis] = range.len();
        self.start_at(axis, range.start);
        Ok(())
    }

    pub(crate) fn step(&mut self, axis: usize, step: usize) -> Result<()> {
        let len = self.len_of(axis)?;
        if step == 0 {
            return Err(invalid("the step is 0"));
        }
        self.shape[axis] = len.div_ceil(step);
        if step < len {
            self.strides[axis] = self.strides[axis].wrapping_mul(step as isize);
        }
        Ok(())
    }

    pub(crate) fn index(&mut self, axis: usize, index: usize) -> Result<()> {
        self.slice(axis, (Bound::Included(&index), Bound::Included(&index)))?;
        self.shape.remove(axis);
        self.strides.remove(axis);
        Ok(())
    }

    pub(crate) fn flip(&mut self, axis: usize) -> Result<()> {
        self.start_at(axis, self.len_of(axis)?.saturating_sub(1));
        self.strides[axis] = self.strides[axis].wrapping_neg();
        Ok(())
    }

    pub(crate) fn permute(&mut self, axes: &[usize]) -> Result<()> {
        let rank = self.shape.len();
        if axes.len() != rank || (0..rank).any(|axis| !axes.contains(&axis)) {
            return Err(invalid(format!("{axes:?} does not name each of {rank} axes once")));
        }
        self.shape = axes.iter().map(|&axis| self.shape[axis]).collect();
        self.strides = axes.iter().map(|&axis| self.strides[axis]).collect();
        Ok(())
    }

    pub(crate) fn transpose(&mut self) {
        self.shape.reverse();
        self.strides.reverse();
    }

    pub(crate) fn broadcast(&mut self, shape: &[usize]) -> Result<()> {
        byte_count(shape, self.size)?;
        let mut pairs = self.shape.iter().rev().zip(shape.iter().rev());
        if shape.len() < self.shape.len() || pairs.any(|(&old, &new)| old != new && old != 1) {
            return Err(invalid(format!("{:?} does not broadcast to {shape:?}", self.shape)));
        }
        let kept =
            self.shape.iter().zip(&self.strides).map(|(&len, &s)| if len == 1 { 0 } else { s });
        self.strides = (self.shape.len()..shape.len()).map(|_| 0).chain(kept).collect();
        self.shape = shape.into();
        Ok(())
    }

    pub(crate) fn reshape(&mut self, shape: &[usize], order: Order) -> Result<()> {
        let (old, new) = (self.len(), byte_count(shape, self.size)? / self.size);
        if old != new {
            let ours = &self.shape;
            return Err(invalid(format!("{ours:?} has {old} elements, and {shape:?} has {new}")));
        }
        fn fastest_first<T>(all: impl Iterator<Item = T>, order: Order) -> PerAxis<T> {
            let mut all = PerAxis::from_iter(all);
            if order == Order::RowMajor {
                all.reverse();
            }
            all
        }
        // Each new axis is cut from a run of evenly spaced elements, which old axes extend.
        let mut axes = fastest_first(self.axes(), order).into_iter();
        let (mut strides, mut run) = (PerAxis::new(), (1, 1isize));
        for len in fastest_first(shape.iter().copied(), order) {
            while new > 0 && run.0 % len != 0 {
                run = match axes.next() {
                    Some(axis) if run.0 == 1 => axis,
                    Some((more, stride)) if run.1.checked_mul(run.0 as isize) == Some(stride) => {
                        (run.0 * more, run.1)
                    }
                    _ => {
                        let Self { shape: ours, strides, .. } = self;
                        return Err(invalid(format!(
                            "no strides give {shape:?} of {ours:?} with strides {strides:?}; copy it first"
                        )));
                    }
                };
            }
            strides.push(run.1);
            run = (run.0 / len.max(1), run.1.wrapping_mul(len as isize));
        }
        (self.shape, self.strides) = (shape.into(), fastest_first(strides.into_iter(), order));
        Ok(())
    }
}
