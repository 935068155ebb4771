//! The one error type of this crate and of `cuda-graph`.

mod codes;
mod scope;

use std::{
    any::Any,
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use cuda_sys::CUresult;

pub use self::scope::recoverably;
pub(crate) use self::scope::{ErrorScope, is_capturing, is_capturing_strictly};

/// The result of a call into this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A value that the first clone of an error to ask takes out.
pub(crate) type Parcel = Mutex<Option<Box<dyn Any + Send>>>;

/// What went wrong, for callers to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no driver or no device to be had, or the driver cannot start, is too old or lacks a function.
    /// Or there is no NVRTC that fits them.
    Unavailable,
    /// An argument is out of range or does not fit the others.
    InvalidArgument,
    /// An operand belongs to another context.
    WrongContext,
    /// A node, an allocation, a condition or a parameter belongs to another graph.
    WrongGraph,
    /// A node has been removed from its graph, or an allocation freed.
    Removed,
    /// The driver does not allow this for a graph of that content or on that device, or a file's tensor
    /// has a type that this library lacks.
    Unsupported,
    /// A module's image cannot be loaded, or its source has errors.
    InvalidModule,
    /// A module has no kernel of that name, a file no tensor, or a program no label.
    NotFound,
    /// Memory ran out, even after the library gave back what it could.
    OutOfMemory,
    /// A guard is held on the pinned memory.
    Guarded,
    /// A node or an executable cannot take this change. It is as it was.
    UpdateRefused,
    /// A copy has a unified operand in managed memory, and a device lacks concurrent managed access.
    ManagedMemory,
    /// The call cannot be made on a capturing stream, or would wait on a capturing thread.
    Capturing,
    /// A capture was invalidated, left a fork unjoined or recorded nothing, or its closure failed.
    CaptureFailed,
    /// Another library's work uses host or managed memory that nothing keeps alive, or leaves an
    /// allocation behind.
    Unowned,
    /// A program has yielded, reached a cap or been cancelled, and has been neither resumed nor restarted.
    Yielded,
    /// A host callback panicked or returned an error.
    CallbackFailed,
    /// The call is not allowed in a host callback, would block one of the library's threads, would
    /// wait for a lock that its own closure holds, or is on another thread's per-thread stream.
    WrongThread,
    /// The process is a forked child, in which the driver does not work.
    Forked,
    /// Work on the device faulted. The context is unusable from here on.
    DeviceFault,
    /// In the checking mode, a step has written a NaN or an infinity.
    NotFinite,
    /// A file cannot be read, or is truncated or malformed.
    File,
    /// The system refused a resource, such as a thread.
    System,
    /// One of the program's own: see [`Error::other`].
    Other,
    /// Any other failure of a driver call: see [`Error::code`].
    Driver,
}

/// What was attempted, on what, and why it failed.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    code: Option<CUresult>,
    label: Option<Box<str>>,
    remedy: Option<&'static str>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// What a failed wait would have given.
    value: Option<Arc<Parcel>>,
    /// The same in every wording of one error.
    serial: u64,
    /// Whether it says what was attempted, as every error does that reaches a caller.
    is_worded: bool,
}

impl Error {
    /// An error that no driver call caused.
    #[cold]
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(Box::new(Details {
            kind,
            message: cause.into(),
            code: None,
            label: None,
            remedy: None,
            source: None,
            value: None,
            serial: NEXT.fetch_add(1, Ordering::Relaxed),
            is_worded: false,
        }))
    }

    /// One of the program's own errors as the source of one of ours, for a closure that describes a step or
    /// builds a replay to return: `u32::try_from(len).map_err(Error::other)?`.
    #[cold]
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::from_closure(ErrorKind::Other, error.into())
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The driver's result code, if a driver call failed.
    pub fn code(&self) -> Option<CUresult> {
        self.0.code
    }

    /// The label of the node or operation that failed, if it has one.
    pub fn label(&self) -> Option<&str> {
        self.0.label.as_deref()
    }

    pub(crate) fn parcel(&self) -> Option<&Parcel> {
        self.0.value.as_deref()
    }

    pub(crate) fn carrying(mut self, value: Box<dyn Any + Send>) -> Self {
        self.0.value = Some(Arc::new(Mutex::new(Some(value))));
        self
    }

    // The rest is how `cuda-graph` words its errors, and no part of the API.

    /// What a caller's closure returned: an error of ours as it is, and any other as the source of
    /// one of this kind.
    #[cold]
    #[doc(hidden)]
    pub fn from_closure(kind: ErrorKind, error: Box<dyn std::error::Error + Send + Sync>) -> Self {
        error.downcast().map_or_else(
            |theirs| {
                let mut ours = Self::new(kind, format!("the closure failed: {theirs}"));
                if let Some(&cuda_sys::Error::Call { function, code }) = theirs.downcast_ref() {
                    (ours.0.code, ours.0.remedy) = (Some(code), codes::explain(function, code).1);
                } else {
                    ours.0.remedy = codes::advice_for_text(&ours.0.message);
                }
                ours.0.source = Some(theirs.into());
                ours
            },
            |ours| *ours,
        )
    }

    /// Whichever of two errors arose first.
    #[doc(hidden)]
    #[must_use]
    pub fn or_earlier(self, other: Self) -> Self {
        if other.0.serial < self.0.serial { other } else { self }
    }

    fn noted(self) -> Self {
        if self.0.is_worded {
            scope::note(&self);
        }
        self
    }

    /// Makes this the error that the caller gets for `attempt`. That puts "cannot `attempt`: " before the message, and
    /// fails a capture that this thread is making.
    #[cold]
    #[doc(hidden)]
    #[must_use]
    pub fn reporting(mut self, attempt: impl fmt::Display) -> Self {
        self.0.message = format!("cannot {attempt}: {}", self.0.message);
        self.0.is_worded = true;
        self.noted()
    }

    /// Puts "; `detail`" after the message.
    #[cold]
    #[doc(hidden)]
    #[must_use]
    pub fn explained(mut self, detail: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {detail}", self.0.message);
        self.noted()
    }

    /// Sets what the message ends with, which a layer that knows better can replace.
    #[cold]
    #[doc(hidden)]
    #[must_use]
    pub fn advising(mut self, remedy: impl Into<Option<&'static str>>) -> Self {
        self.0.remedy = remedy.into();
        self.noted()
    }

    /// Sets [`label`](Self::label), unless one is set already.
    #[doc(hidden)]
    #[must_use]
    pub fn with_label(mut self, label: Option<&str>) -> Self {
        self.0.label = self.0.label.take().or(label.map(Into::into));
        self.noted()
    }

    /// Makes an error of kind [`ErrorKind::Driver`] more precise, and leaves any other as it is.
    #[doc(hidden)]
    #[must_use]
    pub fn classified(mut self, kind: ErrorKind) -> Self {
        if self.0.kind == ErrorKind::Driver {
            self.0.kind = kind;
        }
        self
    }
}

impl From<cuda_sys::Error> for Error {
    #[cold]
    fn from(error: cuda_sys::Error) -> Self {
        let (kind, remedy) = match error {
            cuda_sys::Error::Call { function, code } => codes::explain(function, code),
            _ => (ErrorKind::Unavailable, None),
        };
        let mut ours = Self::new(kind, error.to_string());
        (ours.0.code, ours.0.remedy) = (error.code(), remedy);
        ours
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        self.0.remedy.map_or(Ok(()), |remedy| write!(f, "; {remedy}"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
