//! The refcounted box that every driver object lives in.
//!
//! A resource is given up exactly once: by `close`, or by the cleanup thread after the last handle
//! is dropped. That thread destroys it, or leaves it to its context if destroying would wait. Its
//! fields are dropped after that, and so a child, which holds its parent, dies before it.
#![allow(unsafe_code)]

use std::{
    fmt,
    mem::ManuallyDrop,
    num::NonZeroUsize,
    ops::Deref,
    ptr::NonNull,
    sync::{
        Arc, Weak,
        atomic::{self, Ordering},
    },
};

use crate::{
    base::{error::Result, this_thread, trace},
    cleanup,
    ownership::owner::Owner,
};

pub(crate) trait Resource: Send + Sync + Sized + 'static {
    /// For messages.
    const NAME: &'static str;

    /// Destroys the object, even if that waits for the device.
    fn destroy(self) -> Result<()>;

    /// What it adds to its context's backlog from its drop until the cleanup thread gets to it.
    fn backlog(&self) -> impl Send + use<Self> {}

    /// Gives the object up without waiting for the device.
    fn retire(self) {
        trace::released(Self::NAME, self.destroy());
    }
}

/// What `close` did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the object may still be in use"]
pub enum Closed {
    /// That was the last reference, and the driver destroyed the object.
    Destroyed,
    /// A clone, a dependent object or queued work still holds the object. It is destroyed after
    /// the last of them, as if this handle had been dropped.
    StillInUse,
}

pub(crate) struct Boxed<R: Resource>(ManuallyDrop<R>);

impl<R: Resource> Boxed<R> {
    fn into_inner(self) -> R {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never used or dropped again.
        unsafe { ManuallyDrop::take(&mut this.0) }
    }
}

impl<R: Resource> Deref for Boxed<R> {
    type Target = R;

    fn deref(&self) -> &R {
        &self.0
    }
}

impl<R: Resource> Drop for Boxed<R> {
    fn drop(&mut self) {
        // SAFETY: the field is never used after this drop.
        let resource = unsafe { ManuallyDrop::take(&mut self.0) };
        let backlog = resource.backlog();
        cleanup::defer(move || {
            resource.retire();
            drop(backlog);
        });
    }
}

pub(crate) struct Handle<R: Resource>(Arc<Boxed<R>>);

impl<R: Resource> Handle<R> {
    pub(crate) fn new(resource: R) -> Self {
        Self(Arc::new(Boxed(ManuallyDrop::new(resource))))
    }

    pub(crate) fn downgrade(&self) -> Weak<Boxed<R>> {
        Arc::downgrade(&self.0)
    }

    pub(crate) fn upgrade(weak: &Weak<Boxed<R>>) -> Option<Self> {
        weak.upgrade().map(Self)
    }

    /// If not, all that former clones did is visible. Weak references are not counted.
    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        let is_shared = Arc::strong_count(&self.0) > 1;
        atomic::fence(Ordering::Acquire);
        is_shared
    }

    /// Tells this object from all others that are alive.
    #[inline]
    pub(crate) fn address(&self) -> NonZeroUsize {
        NonNull::from(&*self.0).addr()
    }

    #[inline]
    pub(crate) fn owner(&self, bytes: usize) -> Owner {
        Owner::with_bytes(self.0.clone(), bytes)
    }

    /// Takes the object out, for the caller to destroy, if this is its only reference.
    pub(crate) fn into_resource(self) -> Result<R, Self> {
        Arc::try_unwrap(self.0).map(Boxed::into_inner).map_err(Self)
    }

    pub(crate) fn close(self) -> Result<Closed> {
        let close = || {
            this_thread::may_block()?;
            if self.is_shared() {
                // The other references may be on their way out.
                cleanup::flush()?;
            }
            match Arc::into_inner(self.0) {
                Some(boxed) => boxed.into_inner().destroy().map(|()| Closed::Destroyed),
                None => Ok(Closed::StillInUse),
            }
        };
        close().map_err(|error| error.reporting(format_args!("close the {}", R::NAME)))
    }
}

impl<R: Resource> Clone for Handle<R> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R: Resource> Deref for Handle<R> {
    type Target = R;

    #[inline]
    fn deref(&self) -> &R {
        &self.0
    }
}

impl<R: Resource> fmt::Debug for Handle<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.address())
    }
}

/// A pointer to a driver object, which any thread may pass to the driver.
pub(crate) struct Raw<T>(pub(crate) *mut T);

// SAFETY: the driver's handles are not tied to a thread. Where the object is not thread safe, as
// with graphs, its box holds a lock.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

impl<T> fmt::Debug for Raw<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
