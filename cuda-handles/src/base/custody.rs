//! Who destroys a handle that another library has made.

use crate::base::error::{Error, ErrorKind, Result};

/// Who destroys a raw handle that is given to a `from_raw`, and the value that goes with it.
///
/// The value is its owner, and is dropped as [`foreign_owner`](crate::Context::foreign_owner) says, after all that uses the
/// handle. That of a context is dropped on the cleanup thread after the context, and so with none current.
/// If `from_raw` fails, the owner is dropped in the same way and the handle is not destroyed.
#[derive(Clone, Copy, Debug)]
pub enum Custody<O> {
    /// The other library does. The owner keeps the handle alive, and is `()` for one that needs none.
    Borrowed(O),
    /// This library does, as if it had made the handle. The owner has whatever that depends on.
    Adopted(O),
}

impl<O: Send + 'static> Custody<O> {
    /// Whether it is adopted, and the owner.
    pub(crate) fn into_parts(self) -> (bool, O) {
        match self {
            Self::Borrowed(owner) => (false, owner),
            Self::Adopted(owner) => (true, owner),
        }
    }
}

pub(crate) fn expect_handle<T>(raw: *mut T) -> Result<()> {
    if raw.is_null() {
        return Err(Error::new(ErrorKind::InvalidArgument, "the handle is null"));
    }
    Ok(())
}
