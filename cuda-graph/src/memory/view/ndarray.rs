//! `ndarray`'s arrays and views as operands, and views of host memory as that crate's.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use bytemuck::Pod;
use cuda_handles::Result;
use ndarray::{
    ArrayBase, ArrayRef, ArrayView, ArrayViewMut, Axis, Data, DataMut, Dimension, RawData,
    ShapeBuilder, StrideShape,
};

use super::{End, Host, HostMut, IntoView, View};
use crate::{
    base::error::invalid,
    strided::{
        element::{Element, Item},
        layout::{Layout, byte_count, reach},
    },
};

/// `first` is the array's pointer. Its store spans the gaps too, which no layout derived from it reaches.
fn end<T>(first: *const T, shape: &[usize], strides: &[isize], item: Item) -> Result<End> {
    let is_empty = byte_count(shape, item.size())? == 0;
    let [low, high] = if is_empty { [0, -1] } else { reach(shape, strides) };
    let (before, len) = (-low as usize, (high - low + 1) as usize);
    let all = End::on_host(first.wrapping_sub(before).cast(), len * item.size(), item, None);
    Ok(End { layout: Layout::checked(&all.layout, before, shape, strides)?, ..all })
}

impl<'a, T: Element, D: Dimension> IntoView for ArrayView<'a, T, D> {
    type Element = T;
    type Place = Host<'a>;

    fn into_view(self) -> Result<View<T, Host<'a>>> {
        end(self.as_ptr(), self.shape(), self.strides(), Item::of::<T>()?).map(View::of)
    }
}

impl<'a, T: Element, D: Dimension> IntoView for ArrayViewMut<'a, T, D> {
    type Element = T;
    type Place = HostMut<'a>;

    fn into_view(mut self) -> Result<View<T, HostMut<'a>>> {
        end(self.as_mut_ptr(), self.shape(), self.strides(), Item::of_writable::<T>()?)
            .map(View::of)
    }
}

macro_rules! by_reference {
    ($([$($shared:tt)*] [$($exclusive:tt)*] $array:ty),*) => {$(
        impl<'a, T: Element, D: Dimension, $($shared)*> IntoView for &'a $array {
            type Element = T;
            type Place = Host<'a>;

            fn into_view(self) -> Result<View<T, Host<'a>>> {
                self.view().into_view()
            }
        }

        impl<'a, T: Element, D: Dimension, $($exclusive)*> IntoView for &'a mut $array {
            type Element = T;
            type Place = HostMut<'a>;

            fn into_view(self) -> Result<View<T, HostMut<'a>>> {
                self.view_mut().into_view()
            }
        }
    )*};
}

by_reference!([S: Data<Elem = T>] [S: DataMut<Elem = T>] ArrayBase<S, D>, [] [] ArrayRef<T, D>);

impl End {
    /// `make` is given the lowest element, which is aligned, and strides that lead from there to all others.
    fn to_array<S: RawData, D: Dimension>(
        &self,
        make: impl FnOnce(StrideShape<D>, *mut S::Elem) -> ArrayBase<S, D>,
    ) -> Result<ArrayBase<S, D>> {
        let Layout { shape, strides, .. } = &self.layout;
        if let Some(rank) = D::NDIM.filter(|&rank| rank != shape.len()) {
            return Err(invalid(format!("it has the shape {shape:?}, and the array {rank} axes")));
        }
        let [mut lens, mut steps] = [(); 2].map(|()| D::zeros(shape.len()));
        lens.slice_mut().copy_from_slice(shape);
        if self.layout.len() == 0 {
            return Ok(make(lens.into(), NonNull::dangling().as_ptr()));
        }
        let lowest = self.addresses()?.span().start;
        if !lowest.is_multiple_of(align_of::<S::Elem>()) {
            return Err(invalid(format!("{lowest:#x} is not aligned for {}", self.item)));
        }
        // The stride of an axis with one element can be anything.
        let axes = || (0..shape.len()).filter(|&axis| shape[axis] > 1);
        axes().for_each(|axis| steps[axis] = strides[axis].unsigned_abs());
        let mut array = make(lens.strides(steps), ptr::with_exposed_provenance_mut(lowest));
        axes().filter(|&axis| strides[axis] < 0).for_each(|axis| array.invert_axis(Axis(axis)));
        Ok(array)
    }

    /// Refuses axes that interleave, which `ndarray` takes for overlapping.
    fn expect_nested(&self) -> Result<()> {
        let Layout { shape, strides, .. } = &self.layout;
        let mut axes =
            Vec::from_iter(self.layout.axes().map(|(len, step)| (step.unsigned_abs(), len)));
        axes.sort_unstable();
        let nest = |reach, (stride, len)| (stride > reach).then(|| reach + (len - 1) * stride);
        if self.layout.len() > 0 && axes.into_iter().try_fold(0usize, nest).is_none() {
            let cause = format!("the axes of {shape:?} with strides {strides:?} interleave");
            return Err(invalid(cause).advising("read it as an array, or write it with a copy"));
        }
        Ok(())
    }
}

impl<'a, T: Pod> View<T, Host<'a>> {
    /// The elements as `ndarray`'s view, with the same shape and strides. For a pinned view, call this
    /// on the view of its guard.
    ///
    /// ```
    /// # use cuda_graph::{*, transfer::*};
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// let matrix = view(&PinnedBuffer::from_slice(&context, &[1, 2, 3, 4, 5, 6])?)?.reshape(&[2, 3])?;
    /// let columns = matrix.slice(1, 1..)?.flip(0)?;
    /// let guard = columns.read()?;
    /// let array: ndarray::ArrayView2<i32> = guard.view().into_array()?;
    /// assert_eq!(array, ndarray::array![[5, 6], [2, 3]]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If `D` has another number of axes, or the elements are not aligned.
    pub fn into_array<D: Dimension>(self) -> Result<ArrayView<'a, T, D>> {
        // SAFETY: these are the view's elements, which are borrowed for this long, and any bytes are a `T`.
        let make = |shape, lowest: *mut T| unsafe { ArrayView::from_shape_ptr(shape, lowest) };
        self.end.to_array(make).map_err(|error| error.reporting("make an array of a view"))
    }
}

impl<'a, T: Pod> View<T, HostMut<'a>> {
    /// The elements as `ndarray`'s mutable view, with the same shape and strides.
    ///
    /// # Errors
    /// If `D` has another number of axes, the elements are not aligned, or the axes interleave, as only
    /// [`strided`](Self::strided) can make them.
    pub fn into_array<D: Dimension>(self) -> Result<ArrayViewMut<'a, T, D>> {
        // SAFETY: this view is the only way to these elements for this long, none has two indices, and any bytes
        // are a `T`. No view of `bool`s can be given another type.
        let make = |shape, lowest| unsafe { ArrayViewMut::from_shape_ptr(shape, lowest) };
        (self.end.expect_nested().and_then(|()| self.end.to_array(make)))
            .map_err(|error| error.reporting("make an array of a view"))
    }
}
