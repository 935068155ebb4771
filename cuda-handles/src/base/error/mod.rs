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
///
/// Each kind says what causes it and what to do in general. The [`Error`]'s message has the
/// particulars. Some kinds arise only in `cuda-graph`, which shares this type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no driver or no device to be had, or the driver cannot start, is too old or lacks a
    /// function. Or there is no NVRTC that fits them. Install or update what the message names, or
    /// do without the GPU.
    Unavailable,
    /// An argument is out of range or does not fit the others, such as buffers of different lengths
    /// or arguments that do not match a kernel. Correct the call.
    InvalidArgument,
    /// An operand belongs to another context than the stream, the graph or the other operands. Make
    /// it in that context, or copy its contents there.
    WrongContext,
    /// A node, an allocation, a condition or a parameter belongs to another graph or replay. Use
    /// the one that this graph gave you, since a copy of a graph has nodes of its own.
    WrongGraph,
    /// A node has been removed from its graph, or a graph allocation has been freed. Add a new
    /// node, or free the allocation after its last use.
    Removed,
    /// The driver does not allow this for a graph of that content or on that device, or a file's
    /// tensor has a type that this library lacks. Trying again does not help, so take another way,
    /// which the message names if there is one.
    Unsupported,
    /// A module's image cannot be loaded, or its source has errors. The message has the compiler's
    /// log. Correct the source, or build it for this GPU and driver.
    InvalidModule,
    /// A module has no kernel of that name, a file no tensor, or a program no label. Check the
    /// name. For a kernel, the message lists those that the module has, if they can be listed.
    NotFound,
    /// Memory ran out, even after the library gave back what it could. Drop buffers, or the graphs
    /// and executables that hold them, and try again. It also arises when dropped objects have
    /// passed the [budget](crate::Context::set_memory_budget) and cannot be released yet. Then let
    /// the running work end, or raise the budget.
    OutOfMemory,
    /// A guard on the pinned memory is held or being waited for, and conflicts with this work or
    /// guard. Drop that guard and try again, or use bytes that it does not cover.
    Guarded,
    /// A node or an executable cannot take this change, and is as it was. Replace the node, or
    /// instantiate the graph again.
    UpdateRefused,
    /// A copy has a unified operand in managed memory, and a device lacks concurrent managed
    /// access. Use device or pinned memory instead.
    ManagedMemory,
    /// The call cannot be made on a stream that is being captured, or would wait or read on a
    /// thread that is capturing. Captured work does not run, so make the call before the capture or
    /// after a launch. It also arises when another thread or library is capturing a stream that a
    /// read must wait for. Then try again after that capture.
    Capturing,
    /// A capture was invalidated, left a fork unjoined or recorded nothing, or its closure failed.
    /// There is no graph. Move waits and synchronous allocations out of the capture, join each
    /// fork, and capture again.
    CaptureFailed,
    /// Another library's work uses memory that nothing keeps alive, or leaves an allocation behind,
    /// so a launch could use freed memory. The message names the node. Declare the memory or vouch
    /// for it, and free what the work allocates within the work.
    Unowned,
    /// A program has yielded, reached a cap or been cancelled, and later launches run nothing. Call
    /// `resume` or `restart` on its replay, and use `launch_with_outputs` to get the status of each
    /// launch.
    Yielded,
    /// A host callback panicked or returned an error, which the message quotes. This is
    /// [reported once](Error#failures-of-queued-work). The work behind the callback has run all the
    /// same, so distrust its results. The stream can be used again.
    CallbackFailed,
    /// The call is not allowed where it was made: in a host callback, as a wait in an owner's drop
    /// or a waker, within a closure that holds a lock which it could wait for, or on another
    /// thread's per-thread stream. Make it from an ordinary thread, or outside that closure.
    WrongThread,
    /// The process is a forked child, in which the driver does not work. Start a new program
    /// instead of forking.
    Forked,
    /// Work on the device faulted, perhaps that of an earlier call. The context is unusable from
    /// here on, though everything can still be dropped. Restart the process. To find the kernel,
    /// run it under compute-sanitizer, or with `CUDA_GRAPH_CHECK=faults`, which has a replay name
    /// the step.
    DeviceFault,
    /// A replay that checks floats has found a step that wrote a NaN or an infinity.
    /// [`Error::label`] names the step. If such values are meant, check only for faults.
    NotFinite,
    /// A file cannot be read, or is truncated or malformed. Check its path and permissions, or
    /// fetch it again.
    File,
    /// The system refused a resource, such as a thread. Check the process's limits, and what its
    /// sandbox allows.
    System,
    /// One of the program's own errors, from [`Error::other`] or a closure. Its
    /// [`source`](std::error::Error::source) is the original.
    Other,
    /// Any other failure of a driver call. [`Error::code`] gives the driver's result code, and the
    /// message has advice for those whose usual cause is known.
    Driver,
}

/// What was attempted, on what, why it failed and, where that is known, what to do.
///
/// The message is for people, and can change. Programs match on the [`kind`](Self::kind), and can
/// get the driver's [`code`](Self::code) and the [`label`](Self::label) of the work that failed.
///
/// ```
/// use cuda_handles::{Context, DeviceMemory, ErrorKind};
///
/// # let context = Context::new(cuda_sim::Sim::new()?.driver(), 0)?;
/// let error = DeviceMemory::zeroed(&context, usize::MAX).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::OutOfMemory);
/// assert!(error.to_string().starts_with("cannot allocate"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Failures of queued work
///
/// Work can fail after the call that queued it has returned, so a later call has to report that.
///
/// A [device fault](ErrorKind::DeviceFault) is permanent, and later calls keep giving it. A
/// [host callback's failure](ErrorKind::CallbackFailed), or a program's [yield](ErrorKind::Yielded)
/// that nobody has seen, is reported once, by the first of these that covers it:
///
/// - a wait for a stream, a [`Completion`](crate::Completion) or an event
/// - a read of memory that the failed work, or work behind it, has written
///
/// Such a failure follows events to other streams, so a wait for a stream that has waited for the
/// work covers it too. A call that covers several failures gives the first, and the others count as
/// reported.
///
/// If a copy was handed a `Vec` and its completion fails or refuses to wait,
/// [`take_vec`](Self::take_vec) gives the `Vec` back.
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

    /// Wraps one of the program's own errors, for a closure that must return this type:
    /// `u32::try_from(len).map_err(Error::other)?`.
    ///
    /// The result is of kind [`Other`](ErrorKind::Other), and has `error` as its
    /// [`source`](std::error::Error::source). An error of this library stays as it is.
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

    /// Makes this the error that the caller gets for `attempt`. That puts "cannot `attempt`: "
    /// before the message, and fails a capture that this thread is making.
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
