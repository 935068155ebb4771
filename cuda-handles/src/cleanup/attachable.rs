//! A shared value that can be a user object's payload with no further allocation.

use std::ops::{Deref, DerefMut};

use crate::cleanup::JobSpace;

/// A value with room for its place in the cleanup queue: see
/// [`GraphEditor::attach_once`](crate::GraphEditor::attach_once). Beside the value it has only
/// bytes that need not be initialized.
#[doc(hidden)]
#[derive(Debug)]
#[repr(C)]
pub struct Attachable<T> {
    /// First, so that it has the address of the whole.
    _room: JobSpace,
    value: T,
}

impl<T> Attachable<T> {
    /// Wraps `value`.
    #[inline]
    pub fn new(value: T) -> Self {
        Self { _room: JobSpace::new(), value }
    }
}

impl<T> Deref for Attachable<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Attachable<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
