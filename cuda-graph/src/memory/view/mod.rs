//! Views: memory of any kind, an element type and a layout.

mod axes;
mod buffers;
mod end;
mod guard;
mod host;
#[cfg(feature = "ndarray")]
mod ndarray;
mod operand;
mod pair;
mod place;
pub(crate) mod trace;

use std::{fmt, marker::PhantomData};

use cuda_handles::{Error, Result};

pub use self::{
    buffers::{DeviceView, PinnedView},
    guard::{ViewGuard, ViewGuardMut},
    host::hand_over,
    operand::{Converted, IntoView, Source, convert, view},
    place::{Host, HostMut, InFile, Pinned, PinnedMut, PinnedPlace, Place, Taken, Writable},
};
pub(crate) use self::{
    end::{End, Mapped, Store},
    pair::Pair,
    place::{Handover, Loan},
};
use crate::{
    base::error::invalid,
    strided::{
        element::{Dynamic, Element, ElementType, Item},
        layout::Layout,
    },
};

/// Elements of type `T` in any layout, in the [`Place`] `P`: up to
/// [`MAX_RANK`](crate::transfer::MAX_RANK) axes, each with a 64-bit length and a signed stride.
///
/// [`view`] makes one of a slice, a `Vec` or a buffer. Its methods derive others, copy nothing, and
/// refuse what would be out of bounds. A view of a buffer holds it, as a clone would.
///
/// ```
/// use cuda_graph::transfer::{copy, view};
///
/// let image = [1u8, 2, 3, 4, 5, 6];
/// let mut turned = [0; 6];
/// let columns = view(&image)?.reshape(&[2, 3])?.flip(0)?.transpose();
/// copy(columns, view(&mut turned)?.reshape(&[3, 2])?, None)?;
/// assert_eq!(turned, [4, 1, 5, 2, 6, 3]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
///
/// | To get | Use |
/// |---|---|
/// | some of the elements | [`slice`](Self::slice), [`step`](Self::step), [`index`](Self::index), [`split_at`](Self::split_at), [`split_at_mut`](Self::split_at_mut) |
/// | another order or shape | [`permute`](Self::permute), [`transpose`](Self::transpose), [`flip`](Self::flip), [`reshape`](Self::reshape), [`reshape_in`](Self::reshape_in), [`broadcast`](Self::broadcast) |
/// | any other strides | [`strided`](Self::strided) |
/// | bytes at any alignment as a type that is known only at run time | [`reinterpret`](Self::reinterpret) |
/// | new device or pinned memory of such a type | [`zeroed`](Self::zeroed) |
/// | from such a type to a Rust type, and back | [`typed`](Self::typed), [`untyped`](Self::untyped) |
/// | a kernel's argument | [`to_buffer`](Self::to_buffer), if the view is contiguous |
/// | the elements of a pinned view | [`read`](Self::read) or [`write`](Self::write), and then `view` of the guard |
/// | a view of host memory as a slice, or as `ndarray`'s view | [`into_slice`](Self::into_slice), or `into_array` with the feature `ndarray` |
#[must_use = "a view does nothing until it is copied"]
pub struct View<T, P> {
    /// If the place is exclusive, it does not overlap itself.
    pub(crate) end: End,
    types: PhantomData<(fn() -> T, P)>,
}

impl<T, P> View<T, P> {
    /// `end` is in memory of the kind `P`, for as long as that says, and has elements of `T`.
    #[inline]
    pub(crate) fn of(end: End) -> Self {
        Self { end, types: PhantomData }
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.end.layout.shape
    }

    /// For each axis, how many elements lie from one of its indices to the next.
    pub fn strides(&self) -> &[isize] {
        &self.end.layout.strides
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.end.layout.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<T: Element, P> View<T, P> {
    /// The same elements, as an operand beside a view whose type is known only at run time.
    ///
    /// # Errors
    /// If `T` has no [`ElementType`].
    pub fn untyped(self) -> Result<View<Dynamic, P>> {
        self.end.item.number().map_err(|error| error.reporting("drop a view's type"))?;
        Ok(View::of(self.end))
    }
}

impl<P> View<Dynamic, P> {
    /// The type of the elements.
    pub fn element_type(&self) -> ElementType {
        // Every way to such a view checks that it has one.
        self.end.item.number().unwrap_or(ElementType::U8)
    }

    /// The same elements, which must be of type `T`.
    pub fn typed<T: Element>(self) -> Result<View<T, P>> {
        let (ours, theirs) = (self.end.item, Item::of::<T>()?);
        if ours != theirs {
            let cause = format!("its elements are {ours}");
            return Err(invalid(cause).reporting(format_args!("view it as {theirs}")));
        }
        Ok(View::of(self.end))
    }
}

impl<P> View<u8, P> {
    /// These contiguous bytes, at any alignment, as row-major elements of another type.
    ///
    /// # Errors
    /// Unless the elements take exactly that many bytes.
    pub fn reinterpret(self, element: ElementType, shape: &[usize]) -> Result<View<Dynamic, P>> {
        let layout = (self.end.layout.contiguous())
            .and_then(|bytes| Layout::dense(bytes, element.size(), shape))
            .map_err(|error: Error| error.reporting(format_args!("view bytes as {element}")))?;
        Ok(View::of(End { layout, item: Item::Number(element), ..self.end }))
    }
}

impl<T, P: Clone> Clone for View<T, P> {
    fn clone(&self) -> Self {
        Self::of(self.end.clone())
    }
}

/// Views are equal if they have the same elements of the same memory, in the same layout.
impl<T, P> PartialEq for View<T, P> {
    fn eq(&self, other: &Self) -> bool {
        self.end == other.end
    }
}

impl<T, P> Eq for View<T, P> {}

impl<T, P> fmt::Debug for View<T, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.end.fmt(f)
    }
}
