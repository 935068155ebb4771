//! What streams and graph nodes do.

use std::{
    cell::Cell,
    ffi::c_void,
    sync::{Arc, Condvar, Mutex, PoisonError, atomic::Ordering},
};

use crate::{
    conditional::{self, Conditional},
    id::Id,
    kernel::{Abort, Find, Launch, Teams},
    memory::{Allocation, Liveness, Place, Span},
    races::Actor,
};

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

pub(crate) fn in_callback() -> bool {
    IN_CALLBACK.get()
}

/// A host function or a user object's destructor, with its argument.
#[derive(Clone, Copy)]
pub(crate) struct HostFn(pub(crate) unsafe extern "C" fn(*mut c_void), pub(crate) *mut c_void);

// SAFETY: the driver's contract is that these run on any thread.
unsafe impl Send for HostFn {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostFn {}

impl HostFn {
    pub(crate) fn call(self) {
        IN_CALLBACK.set(true);
        // SAFETY: whoever gave these to the driver vouched for the call.
        unsafe { self.0(self.1) };
        IN_CALLBACK.set(false);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Gate {
    is_open: Mutex<bool>,
    opened: Condvar,
}

impl Gate {
    pub(crate) fn open(&self) {
        *self.is_open.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.opened.notify_all();
    }

    fn wait(&self) {
        let is_open = self.is_open.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.opened.wait_while(is_open, |is_open| !*is_open));
    }
}

pub(crate) struct KernelWork {
    pub(crate) launch: Launch,
    pub(crate) function: Id,
    /// Whether its arguments came as one block, which a cooperative node does not take.
    pub(crate) is_packed: bool,
    pub(crate) required_cluster: [u32; 3],
    pub(crate) module: Arc<Liveness>,
    /// The allocations that its arguments pointed into when it was recorded.
    pub(crate) pointees: Vec<Arc<Allocation>>,
}

/// Equally long runs of bytes within a span.
#[derive(Clone)]
pub(crate) struct Rows {
    pub(crate) offsets: Arc<[usize]>,
    pub(crate) len: usize,
}

impl Rows {
    pub(crate) fn one(len: usize) -> Self {
        Self { offsets: [0].into(), len }
    }

    pub(crate) fn extent(&self) -> usize {
        self.offsets.last().map_or(0, |last| last + self.len)
    }
}

#[derive(Clone)]
pub(crate) enum Work {
    Kernel(Arc<KernelWork>, Teams),
    /// The source comes first.
    Copy {
        spans: [Span; 2],
        rows: [Rows; 2],
    },
    /// Repeats the bytes, once for an upload from pageable memory.
    Store {
        to: Span,
        rows: Rows,
        pattern: Arc<[u8]>,
        actor: Actor,
    },
    /// Stands for a copy to pageable memory, which its caller makes once the stream has come here.
    Download(Span),
    Host(HostFn),
    /// Maps or unmaps a graph's allocation.
    Map(Arc<Allocation>, bool),
    Gate(Arc<Gate>),
    /// Sets a word.
    Signal(Span, u32),
    /// Waits until a word has reached a value.
    Await(Span, u32),
    /// Gives the conditional handles their values.
    Assign(Vec<u32>),
    Conditional(Conditional, Vec<Vec<Step>>),
}

#[derive(Clone)]
pub(crate) struct Step {
    pub(crate) work: Work,
    /// Of a graph's node, in its launch's [`Dependencies`](crate::races::Dependencies).
    pub(crate) position: usize,
}

impl From<Work> for Step {
    fn from(work: Work) -> Self {
        Self { work, position: 0 }
    }
}

impl Work {
    pub(crate) fn blocks_its_caller(&self) -> bool {
        let Self::Copy { spans, .. } = self else { return false };
        let [from, to] = spans.each_ref().map(|span| span.allocation.place);
        to == Place::Pageable || from.is_on_host() && to.is_on_host()
    }

    fn check_alive(&self) -> Result<(), Abort> {
        let freed = |span: &Span| span.allocation.life.has_ended();
        let misuse = match self {
            Self::Kernel(kernel, _) if kernel.module.has_ended() => {
                format!("kernel `{}` runs after its module was unloaded", kernel.launch.name)
            }
            Self::Kernel(kernel, _) if kernel.pointees.iter().any(|p| p.life.has_ended()) => {
                format!("kernel `{}` uses freed memory", kernel.launch.name)
            }
            Self::Copy { spans, .. } if spans.iter().any(freed) => {
                "a copy uses freed memory".into()
            }
            Self::Store { to, .. } if freed(to) => "a fill or an upload uses freed memory".into(),
            Self::Copy { spans: [_, to], .. } | Self::Store { to, .. }
                if to.allocation.is_read_only =>
            {
                "a copy or a fill writes memory that was registered read-only".into()
            }
            Self::Signal(word, _) | Self::Await(word, _) if freed(word) => {
                "a stream's write or wait uses freed memory".into()
            }
            _ => return Ok(()),
        };
        Err(Abort::Misuse(misuse))
    }

    /// Runs without the simulator's lock.
    pub(crate) fn run(&self, find: Find<'_>) -> Result<(), Abort> {
        self.check_alive()?;
        match self {
            Self::Kernel(kernel, teams) => kernel.launch.run(*teams, &kernel.pointees, find)?,
            Self::Copy { spans: [from, to], rows } => {
                for (&source, &destination) in rows[0].offsets.iter().zip(&*rows[1].offsets) {
                    // SAFETY: the rows lie within the spans, which hold their allocations.
                    unsafe {
                        from.start().add(source).copy_to(to.start().add(destination), rows[0].len)
                    };
                }
            }
            Self::Store { to, rows, pattern, .. } => {
                // SAFETY: each row lies within the span, which holds its allocation, and is a whole
                // number of patterns. Each step copies from its filled part into the rest.
                rows.offsets.iter().for_each(|&offset| unsafe {
                    let (start, mut filled) = (to.start().add(offset), pattern.len());
                    start.copy_from(pattern.as_ptr(), filled);
                    while filled < rows.len {
                        let step = filled.min(rows.len - filled);
                        start.copy_to(start.add(filled), step);
                        filled += step;
                    }
                });
            }
            Self::Host(function) => function.call(),
            Self::Map(allocation, is_mapped) if allocation.map(*is_mapped) == *is_mapped => {
                return Err(Abort::Misuse(
                    "graph memory is allocated or freed twice in a row".into(),
                ));
            }
            Self::Map(..) | Self::Download(_) => {}
            Self::Gate(gate) => gate.wait(),
            Self::Signal(word, value) => word.as_word().store(*value, Ordering::SeqCst),
            // Its stream has waited already.
            Self::Await(..) => {}
            Self::Assign(values) => conditional::assign(values),
            Self::Conditional(..) => unreachable!("its bodies are run piece by piece"),
        }
        // It may have been freed meanwhile.
        self.check_alive()
    }
}
