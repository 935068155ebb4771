//! Pinned memory that was somewhere else first: in a `Vec`, in any other owner, or with another
//! library.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    mem,
    ops::{Deref, DerefMut},
    ptr,
};

use bytemuck::Pod;

use super::{PinnedMemory, foreign, pinned::Backing};
use crate::{
    base::{
        custody::Custody,
        error::{Error, ErrorKind, Result},
    },
    bytes::span::AccessMode,
    context::{Context, Registered, ownership::Ownership},
    ownership::handle::Raw,
};

/// An owner on the heap. Unlike a `Box`, this can be moved while the owner is borrowed.
struct Parked<O>(*mut O);

// SAFETY: it owns an `O`.
unsafe impl<O: Send> Send for Parked<O> {}

impl<O> Drop for Parked<O> {
    fn drop(&mut self) {
        // SAFETY: `pin_owner` made the pointer from a box. A registration holds this until the
        // memory is unpinned, so the elements that were borrowed from it are no longer in use.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

impl PinnedMemory {
    /// Takes the elements of `vec`, and pins them where they lie. If this fails, `vec` keeps them.
    pub fn pin<T: Pod + Send + Sync>(context: &Context, vec: &mut Vec<T>) -> Result<Self> {
        let (len, mode) = (size_of_val(&vec[..]), AccessMode::Write);
        let mut pin = || {
            if size_of::<T>() == 0 {
                return Err(Error::new(ErrorKind::InvalidArgument, "the type has no size"));
            }
            context.keep_pace_with_leftovers()?;
            // The driver takes no empty range.
            vec.reserve(usize::from(vec.is_empty()));
            let (start, bytes) = (vec.as_mut_ptr().cast(), len.max(size_of::<T>()));
            // SAFETY: the bytes are the vector's, which the registration keeps.
            let mut registered = unsafe { Registered::new(context, start, bytes, mode) }?;
            registered.capacity = vec.capacity() * size_of::<T>();
            let backing = Backing::Registered(registered.keeping(mem::take(vec)));
            Ok(Self::of(context, backing, len, mode))
        };
        pin().map_err(|error| error.reporting(format_args!("pin a `Vec` of {len} bytes")))
    }

    /// Pins the elements of `owner`, such as a mapped file, where they lie. Work and guards that
    /// would write them are refused. The owner is dropped
    /// [as that of a raw handle is](Custody#when-the-owner-is-dropped), once they are no longer
    /// pinned or if this fails.
    pub fn pin_read_only<T: Pod>(
        context: &Context,
        owner: impl Deref<Target = [T]> + Send + 'static,
    ) -> Result<Self> {
        Self::pin_owner(context, owner, AccessMode::Read, |owner| {
            ptr::from_ref::<[T]>(owner).cast_mut()
        })
    }

    /// As [`pin_read_only`](Self::pin_read_only), for elements that can be written.
    pub fn pin_writable<T: Pod>(
        context: &Context,
        owner: impl DerefMut<Target = [T]> + Send + 'static,
    ) -> Result<Self> {
        Self::pin_owner(context, owner, AccessMode::Write, |owner| ptr::from_mut::<[T]>(owner))
    }

    /// `borrow` gives elements that can be used in this `mode` for as long as the owner is
    /// borrowed.
    fn pin_owner<O: Send + 'static, T>(
        context: &Context,
        owner: O,
        mode: AccessMode,
        borrow: impl FnOnce(&mut O) -> *mut [T],
    ) -> Result<Self> {
        let parked = Parked(Box::into_raw(Box::new(owner)));
        // SAFETY: this is the only use of the owner before its drop.
        let elements = borrow(unsafe { &mut *parked.0 });
        let (keeper, len) = (context.foreign_owner(parked), elements.len() * size_of::<T>());
        let pin = || {
            if len == 0 {
                return Self::allocate(context, 0);
            }
            context.keep_pace_with_leftovers()?;
            // SAFETY: the registration keeps the owner, which stays borrowed.
            let registered = unsafe { Registered::new(context, elements.cast(), len, mode) }?;
            Ok(Self::of(context, Backing::Registered(registered.keeping(keeper)), len, mode))
        };
        pin().map_err(|error| error.reporting(format_args!("pin {len} bytes")))
    }

    /// `len` bytes of another library's pinned memory. Guards follow that library's work too, as
    /// they do once the [address](Self::address) has been given out. Borrowed bytes do not count as
    /// [in use](Context::memory_in_use).
    ///
    /// # Errors
    /// If they are not pinned, or the device sees them at another address, or they are adopted and
    /// not the start of an allocation.
    ///
    /// # Safety
    /// The bytes are initialized and can be written. Guards know nothing of the host's other ways
    /// to them, such as a second call of this, so none of those is used in conflict with a guard or
    /// with queued work. If they are borrowed, they stay pinned as long as the owner lives. If they
    /// are adopted, they come from `cuMemHostAlloc`, and nothing else frees them or uses them
    /// afterwards.
    pub unsafe fn from_raw(
        context: &Context,
        start: *mut c_void,
        len: usize,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        let Ownership { is_ours, owner } = Ownership::begin(custody, context);
        let take = || {
            // An allocation of nothing can have no address.
            if len == 0 && (!is_ours || start.is_null()) {
                return Self::allocate(context, 0);
            }
            foreign::check_pinned(context, start.addr() as u64, len, is_ours)?;
            let backing = match is_ours {
                true => Backing::Registered(Registered::of_allocation(start, len).keeping(owner)),
                false => Backing::Borrowed { start: Raw(start), owner },
            };
            let memory = Self::of(context, backing, len, AccessMode::Write);
            memory.address();
            Ok(memory)
        };
        take().map_err(|e| {
            e.reporting(format_args!("take {len} bytes of pinned memory at {start:p}"))
        })
    }
}
