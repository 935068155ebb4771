//! The kinds of memory that a view can be in, and how a `Vec` that is handed over comes back.
#![allow(unsafe_code)]

use std::{
    any::Any,
    marker::PhantomData,
    mem, ptr,
    sync::{Arc, Mutex, PoisonError, RwLock},
};

use cuda_handles::{Completion, PinnedMemory};

use crate::{base::sync::lock, memory::buffer::Memory};

/// Where a [`View`](super::View) lies: in a buffer's [`Memory`], or in one of [`Host`], [`HostMut`],
/// [`Pinned`], [`PinnedMut`], [`Taken`] and [`InFile`]. It is sealed.
pub trait Place {
    /// What [`copy`](crate::transfer::copy) returns with an operand in this place. That is a completion
    /// for [`Taken`], and otherwise `Other`, which the other operand decides.
    type Outcome<Other>;

    /// Whether its views can be split, or turned into mutable slices, and so must not overlap themselves.
    #[doc(hidden)]
    const IS_EXCLUSIVE: bool;

    /// # Safety
    /// `vec` is that of a view in this place, which a copy has consumed and which is still borrowed.
    #[doc(hidden)]
    unsafe fn outcome<Other>(
        vec: Option<usize>,
        handover: Handover,
        other: impl FnOnce(Handover) -> Other,
    ) -> Self::Outcome<Other>;
}

/// The places that a copy can write.
#[diagnostic::on_unimplemented(
    message = "a copy cannot write to `{Self}`",
    note = "borrow it mutably"
)]
pub trait Writable: Place {}

/// The pinned places, which the host reaches through [guards](super::View::read).
pub trait PinnedPlace: Place {}

/// Ordinary host memory that is borrowed.
#[derive(Clone, Debug)]
pub struct Host<'a>(PhantomData<&'a [u8]>);

/// Ordinary host memory that is borrowed mutably.
#[derive(Debug)]
pub struct HostMut<'a>(PhantomData<&'a mut [u8]>);

/// Borrowed memory that a [scope](crate::transfer::pin_scope) has pinned.
#[derive(Clone, Debug)]
pub struct Pinned<'scope>(PhantomData<&'scope [u8]>);

/// Mutably borrowed memory that a [scope](crate::transfer::pin_scope) has pinned. Its views can be cloned, as
/// a buffer's can, since the host reaches it only through guards.
#[derive(Clone, Debug)]
pub struct PinnedMut<'scope>(PhantomData<&'scope [u8]>);

/// A `Vec` that a copy takes: see [`hand_over`](super::hand_over).
#[derive(Debug)]
pub struct Taken<'a, T>(PhantomData<&'a mut Vec<T>>);

/// Part of an open file, which is read when it is copied.
#[derive(Clone, Debug)]
pub struct InFile(());

macro_rules! plain_places {
    ($([$($generics:tt)*] $place:ty: $is_exclusive:literal;)*) => {$(
        impl<$($generics)*> Place for $place {
            type Outcome<Other> = Other;
            const IS_EXCLUSIVE: bool = $is_exclusive;

            #[inline]
            unsafe fn outcome<Other>(
                _: Option<usize>,
                handover: Handover,
                other: impl FnOnce(Handover) -> Other,
            ) -> Other {
                other(handover)
            }
        }
    )*};
}

plain_places! {
    [M: Memory] M: false;
    [] Host<'_>: false;
    [] HostMut<'_>: true;
    [] Pinned<'_>: false;
    [] PinnedMut<'_>: false;
    [] InFile: false;
}

impl<M: Memory> Writable for M {}
impl Writable for HostMut<'_> {}
impl Writable for PinnedMut<'_> {}
impl<T: Send + 'static> Writable for Taken<'_, T> {}

impl PinnedPlace for PinnedMemory {}
impl PinnedPlace for Pinned<'_> {}
impl PinnedPlace for PinnedMut<'_> {}

impl<T: Send + 'static> Place for Taken<'_, T> {
    type Outcome<Other> = Completion<Vec<T>>;
    const IS_EXCLUSIVE: bool = false;

    unsafe fn outcome<Other>(
        vec: Option<usize>,
        mut handover: Handover,
        _: impl FnOnce(Handover) -> Other,
    ) -> Completion<Vec<T>> {
        // SAFETY: the caller's promise. Moving a `Vec` leaves its elements where they are.
        let take =
            |vec| unsafe { mem::take(&mut *ptr::with_exposed_provenance_mut::<Vec<T>>(vec)) };
        let vec = vec.map(take).unwrap_or_default();
        let completion = handover.completion.take().unwrap_or_else(Completion::done);
        let loan = handover.loan.take().unwrap_or_default();
        *lock(&loan.vec) = Some(Box::new(vec));
        completion.giving_back(move || {
            // After a device fault, a host function may be under way.
            loan.revoke();
            let vec = lock(&loan.vec).take().and_then(|vec| vec.downcast().ok());
            vec.map_or(Vec::new(), |vec| *vec)
        })
    }
}

/// What host functions that use a handed-over `Vec` share. They are queued while it is still the
/// caller's, and it moves in here once they all are.
#[derive(Default)]
pub(crate) struct Loan {
    is_revoked: RwLock<bool>,
    vec: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Loan {
    /// Waits for a host function that is using the elements, and keeps later ones away.
    fn revoke(&self) {
        *self.is_revoked.write().unwrap_or_else(PoisonError::into_inner) = true;
    }

    /// Runs `work`, which may use the elements, unless the caller has kept them.
    pub(crate) fn using<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let is_revoked = self.is_revoked.read().unwrap_or_else(PoisonError::into_inner);
        (!*is_revoked).then(work)
    }
}

/// What is left of a copy when its call ends. Outside this crate it has no name.
///
/// If it is dropped with its loan, the `Vec` is still the caller's. So that revokes the loan.
#[derive(Default)]
#[expect(missing_debug_implementations)]
pub struct Handover {
    pub(crate) completion: Option<Completion>,
    pub(crate) loan: Option<Arc<Loan>>,
}

impl Drop for Handover {
    #[inline]
    fn drop(&mut self) {
        if let Some(loan) = &self.loan {
            loan.revoke();
        }
    }
}
