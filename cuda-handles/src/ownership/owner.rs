//! A type-erased reference that keeps something alive.
#![allow(unsafe_code)]

use std::{
    any::Any,
    cell::{Cell, RefCell},
    collections::VecDeque,
    fmt,
    mem::ManuallyDrop,
    sync::Arc,
};

use crate::base::unwind::contain;

type Value = Arc<dyn Any + Send + Sync>;

/// How deeply the drops of owners nest before the next waits for the innermost to return.
const MAX_NESTING: usize = 16;

thread_local! {
    // Neither has a destructor, so both work while the thread ends.
    static NESTING: Cell<usize> = const { Cell::new(0) };
    static WAITING: RefCell<ManuallyDrop<VecDeque<Value>>> =
        const { RefCell::new(ManuallyDrop::new(VecDeque::new())) };
}

/// Drops the last reference to a value, which can hold an owner that holds another, and so on
/// without end.
#[inline(never)]
fn release(value: Value) {
    let depth = NESTING.get();
    if depth == MAX_NESTING {
        return WAITING.with_borrow_mut(|waiting| waiting.push_back(value));
    }
    NESTING.set(depth + 1);
    contain(|| drop(value));
    if depth + 1 == MAX_NESTING {
        while let Some(value) = WAITING.with_borrow_mut(|waiting| waiting.pop_front()) {
            contain(|| drop(value));
        }
        WAITING.with_borrow_mut(|waiting| waiting.shrink_to_fit());
    }
    NESTING.set(depth);
}

/// A type-erased `Arc` that keeps a value alive for as long as queued work may use it.
///
/// Buffers and modules have one each. A stream or a graph holds the owners of the work that it is
/// given, so the program can drop its own handles at any time. Make one yourself for anything else
/// that the work uses:
///
/// ```
/// use std::sync::Arc;
///
/// use cuda_handles::Owner;
///
/// let table = Arc::new(vec![0u8; 4096]);
/// let owner = Owner::with_bytes(table.clone(), table.len());
/// assert_eq!(owner, Owner::from(table));
/// ```
///
/// The library drops the owners that it holds on its
/// [cleanup thread](crate::flush#what-a-drop-does), where its blocking calls give
/// [`WrongThread`](crate::ErrorKind::WrongThread). If the value's drop calls CUDA or waits, use
/// [`Context::foreign_owner`](crate::Context::foreign_owner) instead.
///
/// A panic in the value's drop is reported by the panic hook and goes no further. A chain of owners
/// that hold each other is dropped in a loop, so it can have any length.
#[derive(Clone)]
pub struct Owner {
    value: ManuallyDrop<Value>,
    bytes: usize,
}

/// Equal for owners of the same `Arc`, and unique while one of them exists.
#[doc(hidden)]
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
        Self { value: ManuallyDrop::new(value), bytes }
    }

    /// The memory that this keeps alive, or 0 if that is unknown.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many references to the value there are, this one included.
    #[doc(hidden)]
    pub fn references(&self) -> usize {
        Arc::strong_count(&self.value)
    }

    pub(crate) fn value(&self) -> &dyn Any {
        &**self.value
    }

    /// Tells this owner's value from others.
    #[doc(hidden)]
    #[inline]
    pub fn id(&self) -> OwnerId {
        OwnerId(Arc::as_ptr(&self.value).addr())
    }
}

impl Drop for Owner {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is never used after this drop.
        let value = unsafe { ManuallyDrop::take(&mut self.value) };
        // Another thread can make this the last reference meanwhile.
        if Arc::strong_count(&value) > 1 { contain(|| drop(value)) } else { release(value) }
    }
}

/// Owners are equal if they hold the same `Arc`.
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
