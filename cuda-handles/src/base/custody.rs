//! Who destroys a handle that another library has made.

use crate::base::error::{Error, ErrorKind, Result};

/// Who destroys a raw handle that is given to a `from_raw`, and the value that goes with it.
///
/// A raw handle does not keep its object alive, and queued work can outlast the scope that made it.
/// So each `from_raw` also takes an *owner*, such as the other library's own wrapper of the object,
/// and holds it for as long as anything uses the handle. If `from_raw` fails, the handle stays the
/// caller's, and the owner is dropped as below.
///
/// ```
/// use cuda_handles::{Context, Custody, Stream};
///
/// # let context = Context::new(cuda_sim::Sim::new()?.driver(), 0)?;
/// let theirs = Stream::new(&context)?; // It stands for another library's stream here.
/// let raw = theirs.as_raw();
/// // SAFETY: the owner keeps the stream alive.
/// let ours = unsafe { Stream::from_raw(&context, raw, Custody::Borrowed(theirs)) }?;
/// ours.synchronize()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # When the owner is dropped
///
/// The drop of another library's object calls the driver, which would spoil a capture. So the owner
/// is dropped on the cleanup thread, with its context current, and while that context has no
/// capture under way. The same goes for what `cuda-graph`'s `Foreign::keep` is given, and
/// [`Context::foreign_owner`](crate::Context::foreign_owner) makes such an owner of any value. The
/// owner of a context itself is dropped after the context, and so with none current.
///
/// - A new capture of this library's waits for a drop that is under way, and lets an owner go first
///   that has waited 20 ms. After a second the capture begins regardless.
/// - Another library's capture is seen only if it has begun before the drop, on a blocking stream
///   or on one that was borrowed or lent.
/// - The drop may wait for the device, as that of a cudarc module does. After 10 ms all other
///   cleanup goes on beside it, on another thread. While 16 such slow drops are under way in a
///   context, its other owners of this kind wait their turn. [`flush`](crate::flush) waits for the
///   slow drops.
#[derive(Clone, Copy, Debug)]
pub enum Custody<O> {
    /// The other library does. The owner keeps the handle alive, and is `()` for one that needs
    /// none.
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
