//! Views of some of a view's elements, or of them in another order.

use std::ops::RangeBounds;

use cuda_handles::Result;

use super::{End, HostMut, Place, View};
use crate::strided::layout::{Layout, Order};

impl End {
    fn derive(
        &mut self,
        verb: &str,
        change: &mut dyn FnMut(&mut Layout) -> Result<()>,
    ) -> Result<()> {
        change(&mut self.layout).map_err(|error| error.reporting(format_args!("{verb} a view")))
    }
}

impl<T, P: Place> View<T, P> {
    fn derive(
        mut self,
        verb: &str,
        mut change: impl FnMut(&mut Layout) -> Result<()>,
    ) -> Result<Self> {
        self.end.derive(verb, &mut change).map(|()| self)
    }

    /// For a change after which elements can share their bytes.
    fn derive_any(
        self,
        verb: &str,
        mut change: impl FnMut(&mut Layout) -> Result<()>,
    ) -> Result<Self> {
        self.derive(verb, |layout| {
            change(layout)?;
            if P::IS_EXCLUSIVE { layout.expect_distinct() } else { Ok(()) }
        })
    }

    /// The elements whose index along `axis` is in `range`.
    pub fn slice(self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        self.derive("slice", |layout| layout.slice(axis, (range.start_bound(), range.end_bound())))
    }

    /// Every `step`th index along `axis`, from the first.
    pub fn step(self, axis: usize, step: usize) -> Result<Self> {
        self.derive("step through", |layout| layout.step(axis, step))
    }

    /// The elements at one `index` of `axis`, without that axis.
    pub fn index(self, axis: usize, index: usize) -> Result<Self> {
        self.derive("index", |layout| layout.index(axis, index))
    }

    /// With `axis` running backwards.
    pub fn flip(self, axis: usize) -> Result<Self> {
        self.derive("flip", |layout| layout.flip(axis))
    }

    /// With the axis `axes[n]` as its axis `n`.
    pub fn permute(self, axes: &[usize]) -> Result<Self> {
        self.derive("permute", |layout| layout.permute(axes))
    }

    /// With its axes in the opposite order.
    pub fn transpose(mut self) -> Self {
        self.end.layout.transpose();
        self
    }

    /// Repeats the elements along new leading axes, and along those whose length is 1. A view that
    /// repeats its elements can be read and not written.
    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        self.derive_any("broadcast", |layout| layout.broadcast(shape))
    }

    /// The same elements in another shape, both counted off in row-major order.
    ///
    /// # Errors
    /// If their number differs, or no strides can give that shape, as when the rows of a slice of
    /// columns are to become one.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.reshape_in(Order::RowMajor, shape)
    }

    /// As [`reshape`](Self::reshape), in either order.
    pub fn reshape_in(self, order: Order, shape: &[usize]) -> Result<Self> {
        self.derive("reshape", |layout| layout.reshape(shape, order))
    }

    /// Any layout within this view, which must be contiguous. `first` is the number of the element whose
    /// new indices are all 0, and the strides count elements.
    pub fn strided(self, first: usize, shape: &[usize], strides: &[isize]) -> Result<Self> {
        self.derive_any("lay out", |layout| {
            let room = Layout::run(layout.contiguous()?, layout.size);
            Layout::checked(&room, first, shape, strides).map(|new| *layout = new)
        })
    }

    /// The caller sees to it that `P` allows two views of different elements.
    fn halves(self, axis: usize, index: usize) -> Result<(Self, Self)> {
        Ok((Self::of(self.end.clone()).slice(axis, ..index)?, self.slice(axis, index..)?))
    }
}

impl<T, P: Place + Clone> View<T, P> {
    /// The elements before `index` along `axis`, and the rest. Pinned parts are guarded apart.
    pub fn split_at(self, axis: usize, index: usize) -> Result<(Self, Self)> {
        self.halves(axis, index)
    }
}

impl<T> View<T, HostMut<'_>> {
    /// The elements before `index` along `axis`, and the rest, which can be written at the same time.
    pub fn split_at_mut(self, axis: usize, index: usize) -> Result<(Self, Self)> {
        self.halves(axis, index)
    }
}
