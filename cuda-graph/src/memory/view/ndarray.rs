//! `ndarray`'s arrays and views as operands.

use cuda_handles::Result;
use ndarray::{ArrayBase, ArrayRef, ArrayView, ArrayViewMut, Data, DataMut, Dimension};

use super::{End, Host, HostMut, IntoView, View};
use crate::strided::{
    element::{Element, Item},
    layout::{Layout, byte_count, reach},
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
