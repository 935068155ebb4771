//! What a copy takes as its operands.

use std::marker::PhantomData;

use cuda_handles::Result;

use super::{HostMut, Place, View};
use crate::strided::element::F8Overflow;

/// A view, or what has one as a whole: a reference to a slice, an array, a `Vec` or a
/// [`Buffer`](crate::Buffer), and with the `ndarray` feature that crate's arrays and views.
#[diagnostic::on_unimplemented(message = "`{Self}` is no view, nor a reference to elements")]
pub trait IntoView {
    /// The type of its elements, or [`Dynamic`](crate::transfer::Dynamic).
    type Element;
    /// Where they are.
    type Place: Place;

    /// See [`view`].
    fn into_view(self) -> Result<View<Self::Element, Self::Place>>;
}

/// A view of all of `elements`. It has one axis, unless they have a shape already.
///
/// # Errors
/// If the type has no size, or it is borrowed mutably and is neither `Pod` nor `bool`.
#[inline]
pub fn view<V: IntoView>(elements: V) -> Result<View<V::Element, V::Place>> {
    elements.into_view().map_err(|error| error.reporting("make a view"))
}

impl<T, P: Place> IntoView for View<T, P> {
    type Element = T;
    type Place = P;

    #[inline]
    fn into_view(self) -> Result<Self> {
        Ok(self)
    }
}

impl<T, P: Place + Clone> IntoView for &View<T, P> {
    type Element = T;
    type Place = P;

    #[inline]
    fn into_view(self) -> Result<View<T, P>> {
        Ok(self.clone())
    }
}

/// Borrows it again, so that it can be used afterwards.
impl<'a, T> IntoView for &'a mut View<T, HostMut<'_>> {
    type Element = T;
    type Place = HostMut<'a>;

    fn into_view(self) -> Result<View<T, HostMut<'a>>> {
        Ok(View::of(self.end.clone()))
    }
}

/// What a copy reads: an [`IntoView`], or one that is [converted](convert).
#[diagnostic::on_unimplemented(message = "`{Self}` is no view, nor a reference to elements")]
pub trait Source {
    /// The type of the elements as they arrive.
    type Element;
    /// Where they are.
    type Place: Place;

    #[doc(hidden)]
    fn into_reading(self) -> Result<Reading<Self::Place>>;
}

/// A source. Outside this crate it has no name, which seals the trait.
#[derive(Debug)]
pub struct Reading<P> {
    pub(crate) view: View<(), P>,
    /// If it may be converted.
    pub(crate) overflow: Option<F8Overflow>,
}

impl<V: IntoView> Source for V {
    type Element = V::Element;
    type Place = V::Place;

    #[inline]
    fn into_reading(self) -> Result<Reading<V::Place>> {
        Ok(Reading { view: View::of(self.into_view()?.end), overflow: None })
    }
}

/// A source whose elements become those of the destination, from [`convert`].
#[derive(Clone, Debug)]
#[must_use = "nothing is converted until this is copied"]
pub struct Converted<V, To> {
    source: V,
    overflow: F8Overflow,
    to: PhantomData<fn() -> To>,
}

/// Lets a copy change the type of `source`'s elements to its destination's, which no copy does unasked.
///
/// ```
/// use cuda_graph::transfer::{F8E4M3, F8Overflow, convert, copy};
///
/// let mut narrow = [F8E4M3(0); 2];
/// copy(convert(&[1.0f32, -1e9]), &mut narrow, None)?;
/// assert_eq!(narrow, [F8E4M3(0x38), F8E4M3(0xfe)]); // 1 and -448
/// copy(convert(&[1.0f32, -1e9]).overflow(F8Overflow::NonFinite), &mut narrow, None)?;
/// assert_eq!(narrow[1], F8E4M3(0x7f)); // NaN
/// # Ok::<(), cuda_graph::Error>(())
/// ```
///
/// Each [`ElementType`](crate::transfer::ElementType) converts to every other, with the same result
/// on the host and on the device. Any other `Pod` can be copied in any layout, and not converted.
///
/// A number that becomes a float is rounded once, to the nearest value, and for a tie to the even
/// one. Otherwise numbers convert as with `as`, except that the 8-bit floats follow [`F8Overflow`].
/// A `bool` reads as 0 or 1, and is true for any value but zero. One that reaches a Rust `bool` is
/// always stored as 0 or 1.
pub fn convert<V: IntoView, To>(source: V) -> Converted<V, To> {
    Converted { source, overflow: F8Overflow::default(), to: PhantomData }
}

impl<V, To> Converted<V, To> {
    /// Sets what a value becomes that is too large for an 8-bit float.
    pub fn overflow(self, overflow: F8Overflow) -> Self {
        Self { overflow, ..self }
    }
}

impl<V: IntoView, To> Source for Converted<V, To> {
    type Element = To;
    type Place = V::Place;

    fn into_reading(self) -> Result<Reading<V::Place>> {
        Ok(Reading { overflow: Some(self.overflow), ..self.source.into_reading()? })
    }
}
