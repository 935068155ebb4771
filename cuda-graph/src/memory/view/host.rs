//! Views of ordinary host memory.
#![allow(unsafe_code)]

use std::ptr;

use bytemuck::Pod;
use cuda_handles::Result;

use super::{End, Host, HostMut, IntoView, Store, Taken, View};
use crate::{
    base::error::invalid,
    strided::{
        element::{Element, ElementType, Item},
        layout::Layout,
    },
};

impl End {
    /// `start` has `bytes` of whole items.
    #[inline]
    pub(crate) fn on_host(start: *const u8, bytes: usize, item: Item, vec: Option<usize>) -> Self {
        let (start, is_bool) =
            (start.expose_provenance() as u64, item == Item::Number(ElementType::Bool));
        Self {
            store: Store::Host { start, is_bool, vec },
            layout: Layout::run(0..bytes, item.size()),
            item,
        }
    }

    fn as_slice<T>(&self) -> Result<*mut [T]> {
        let blame = |error: cuda_handles::Error| error.reporting("make a slice of a view");
        let address = self.store.base() as usize + self.layout.contiguous().map_err(blame)?.start;
        if !address.is_multiple_of(align_of::<T>()) {
            return Err(blame(invalid(format!("{address:#x} is not aligned for {}", self.item))));
        }
        Ok(ptr::slice_from_raw_parts_mut(
            ptr::with_exposed_provenance_mut(address),
            self.layout.len(),
        ))
    }
}

impl<'a, T: Element> IntoView for &'a [T] {
    type Element = T;
    type Place = Host<'a>;

    #[inline]
    fn into_view(self) -> Result<View<T, Host<'a>>> {
        Ok(View::of(End::on_host(self.as_ptr().cast(), size_of_val(self), Item::of::<T>()?, None)))
    }
}

impl<'a, T: Element> IntoView for &'a mut [T] {
    type Element = T;
    type Place = HostMut<'a>;

    #[inline]
    fn into_view(self) -> Result<View<T, HostMut<'a>>> {
        let (bytes, item) = (size_of_val(self), Item::of_writable::<T>()?);
        Ok(View::of(End::on_host(self.as_mut_ptr().cast(), bytes, item, None)))
    }
}

macro_rules! as_slices {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<'a, T: Element, $($generics)*> IntoView for &'a $type {
            type Element = T;
            type Place = Host<'a>;

            #[inline]
            fn into_view(self) -> Result<View<T, Host<'a>>> {
                self[..].into_view()
            }
        }

        impl<'a, T: Element, $($generics)*> IntoView for &'a mut $type {
            type Element = T;
            type Place = HostMut<'a>;

            #[inline]
            fn into_view(self) -> Result<View<T, HostMut<'a>>> {
                (&mut self[..]).into_view()
            }
        }
    )*};
}

as_slices!([] Vec<T>, [const N: usize] [T; N]);

/// Makes a view of `vec` that lets a copy on a stream return at once.
///
/// A call must be done with borrowed memory before it returns, so a download to it has to wait. A
/// [`copy`](crate::transfer::copy) of this view takes the elements out of `vec` instead, and gives
/// them back with its [`Completion`](crate::Completion).
///
/// ```
/// # use cuda_graph::{*, transfer::*};
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let results = DeviceBuffer::from_slice(&context, &[1u32, 2])?;
/// let download = copy(&results, hand_over(&mut vec![0; 2])?, Some(&stream))?;
/// assert_eq!(download.wait()?, [1, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The stream tells the threads of the [staging ring](crate::transfer#the-staging-ring) when they can
/// begin. They then work on some slots while the device works on others.
///
/// If the copy's call fails, `vec` keeps its elements. If the completion's
/// [`wait`](crate::Completion::wait) fails, [`Error::take_vec`](crate::Error::take_vec) gives them back.
pub fn hand_over<T: Element + Send>(vec: &mut Vec<T>) -> Result<View<T, Taken<'_, T>>> {
    let item = Item::of_writable::<T>().map_err(|error| error.reporting("make a view"))?;
    let (bytes, start) = (vec.len() * item.size(), vec.as_mut_ptr().cast());
    Ok(View::of(End::on_host(start, bytes, item, Some(ptr::from_mut(vec).expose_provenance()))))
}

impl<'a, T: Pod> View<T, Host<'a>> {
    /// The elements, which must be contiguous and aligned.
    pub fn into_slice(self) -> Result<&'a [T]> {
        // SAFETY: they are borrowed for this long, and any bytes are a `T`.
        self.end.as_slice().map(|elements| unsafe { &*elements })
    }
}

impl<'a, T: Pod> View<T, HostMut<'a>> {
    /// The elements, which must be contiguous and aligned.
    pub fn into_slice(self) -> Result<&'a mut [T]> {
        // SAFETY: this view is the only way to them for this long, and any bytes are a `T`. No view of
        // `bool`s can be given another type.
        self.end.as_slice().map(|elements| unsafe { &mut *elements })
    }
}
