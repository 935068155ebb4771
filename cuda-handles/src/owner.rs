//! A type-erased reference that keeps something alive.

use std::{fmt, sync::Arc};

use crate::unwind::Contained;

/// Keeps a value alive for as long as queued work may use it.
///
/// The library drops the owners that it holds on its cleanup thread. A panic in the value's drop
/// is reported by the panic hook and goes no further.
#[derive(Clone)]
pub struct Owner {
    value: Contained<Arc<dyn Send + Sync>>,
    bytes: usize,
}

/// Equal for owners of the same `Arc`, and unique while one of them exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OwnerId(usize);

impl Owner {
    /// An owner of unknown size.
    #[inline]
    pub fn new(value: Arc<impl Send + Sync + 'static>) -> Self {
        Self::with_bytes(value, 0)
    }

    /// An owner that keeps `bytes` of memory alive.
    #[inline]
    pub fn with_bytes(value: Arc<impl Send + Sync + 'static>, bytes: usize) -> Self {
        Self { value: Contained::new(value), bytes }
    }

    /// The memory that this keeps alive, or 0 if that is unknown.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Tells this owner's value from others.
    #[inline]
    pub fn id(&self) -> OwnerId {
        OwnerId(Arc::as_ptr(&self.value).addr())
    }
}

/// As comparing [ids](Owner::id), but cheaper.
impl PartialEq for Owner {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.value, &other.value)
    }
}

impl Eq for Owner {}

impl<T: Send + Sync + 'static> From<Arc<T>> for Owner {
    fn from(value: Arc<T>) -> Self {
        Self::new(value)
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owner").field("id", &self.id()).field("bytes", &self.bytes).finish()
    }
}
