//! What streams and graph nodes do.

use std::{
    cell::Cell,
    ffi::c_void,
    sync::{Arc, Condvar, Mutex, PoisonError},
};

use crate::{
    kernel::{Abort, Launch},
    memory::{Allocation, Liveness, Miss, Span},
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

pub(crate) enum Work {
    /// `pointees` are the allocations that its arguments pointed into when it was recorded.
    Kernel {
        launch: Launch,
        module: Arc<Liveness>,
        pointees: Vec<Arc<Allocation>>,
    },
    Copy {
        from: Span,
        to: Span,
    },
    /// Repeats the bytes, once for an upload from pageable memory.
    Store {
        to: Span,
        pattern: Vec<u8>,
    },
    Host(HostFn),
    Gate(Arc<Gate>),
}

impl Work {
    fn check_alive(&self) -> Result<(), Abort> {
        let freed = |span: &Span| span.allocation.life.has_ended();
        let misuse = match self {
            Self::Kernel { launch, module, .. } if module.has_ended() => {
                format!("kernel `{}` runs after its module was unloaded", launch.name)
            }
            Self::Kernel { launch, pointees, .. }
                if pointees.iter().any(|p| p.life.has_ended()) =>
            {
                format!("kernel `{}` uses freed memory", launch.name)
            }
            Self::Copy { from, to } if freed(from) || freed(to) => {
                "a copy uses freed memory".into()
            }
            Self::Store { to, .. } if freed(to) => "a fill or an upload uses freed memory".into(),
            _ => return Ok(()),
        };
        Err(Abort::Misuse(misuse))
    }

    /// Runs without the simulator's lock.
    pub(crate) fn run(&self, find: &dyn Fn(u64, usize) -> Result<Span, Miss>) -> Result<(), Abort> {
        self.check_alive()?;
        match self {
            Self::Kernel { launch, .. } => launch.run(find)?,
            // SAFETY: the spans are equally long, in bounds, and hold their allocations.
            Self::Copy { from, to } => unsafe { from.start().copy_to(to.start(), to.len) },
            Self::Store { to, pattern } => {
                // SAFETY: the span is in bounds, holds its allocation, and is a whole number of
                // patterns. Each step copies from the part that is filled into the part that is not.
                unsafe {
                    to.start().copy_from(pattern.as_ptr(), pattern.len());
                    let mut filled = pattern.len();
                    while filled < to.len {
                        let step = filled.min(to.len - filled);
                        to.start().copy_to(to.start().add(filled), step);
                        filled += step;
                    }
                }
            }
            Self::Host(function) => function.call(),
            Self::Gate(gate) => gate.wait(),
        }
        // It may have been freed meanwhile.
        self.check_alive()
    }
}
