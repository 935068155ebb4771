//! What an operation consists of, and the box that it lives in.
//!
//! The parts are too large to move cheaply from call to call, and most operations are dropped
//! before the thread makes its next. So each thread keeps one empty box for that next one.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    mem::{ManuallyDrop, MaybeUninit},
    ops::{Deref, DerefMut},
    sync::Arc,
};

use cuda_handles::{Context, Error, HostEffects, Result};

use super::{action::Action, uses::Uses};

pub(crate) type Label = Option<Arc<str>>;

#[derive(Clone, Debug)]
pub(crate) struct Parts {
    pub(crate) action: Action,
    pub(crate) uses: Uses,
    pub(crate) label: Label,
}

/// One immutable state of a node, which graphs, executables and its user object share.
pub(crate) type Version = Arc<Parts>;

impl Parts {
    /// What uses nothing and has no label.
    pub(crate) fn of(action: Action) -> Self {
        Self { action, uses: Uses::default(), label: None }
    }

    /// Refuses an operation that is ill-formed or cannot run in `context`.
    #[inline]
    pub(crate) fn check(&self, context: &Context) -> Result<()> {
        self.uses.check(context)
    }

    /// Whether it does what `other` does, with the same owners.
    #[inline]
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.uses.is_same(&other.uses) && self.action == other.action
    }

    /// If not, it has no effects and no defect, uses no graph allocation, and joins no capture.
    #[inline]
    pub(crate) fn is_unusual(&self) -> bool {
        !self.uses.is_plain() || matches!(self.action, Action::Host(_) | Action::Wait(_))
    }

    /// What each run of this does that the host can see, if anything.
    #[inline]
    pub(crate) fn effects(&self, label: &Label) -> Option<HostEffects> {
        match &self.action {
            Action::Host(callback) => Some(HostEffects::of_callback(callback, label.clone())),
            _ if self.uses.is_plain() => None,
            _ => Some(self.uses.accesses())
                .filter(|accesses| !accesses.is_empty())
                .map(|accesses| HostEffects::of_accesses(accesses, label.clone())),
        }
    }

    /// Makes `error` say that this operation could not undergo `verb`.
    #[cold]
    pub(crate) fn blame(&self, error: Error, verb: &str) -> Error {
        let action = &self.action;
        match self.label.as_deref() {
            Some(label) => error
                .attempting(format_args!("{verb} `{label}` ({action})"))
                .with_label(Some(label)),
            None => error.attempting(format_args!("{verb} {action}")),
        }
    }
}

thread_local!(static SPARE: Cell<Option<Box<MaybeUninit<Parts>>>> = const { Cell::new(None) });

#[derive(Clone, Debug)]
pub(crate) struct BoxedParts(ManuallyDrop<Box<Parts>>);

impl BoxedParts {
    /// Parts that use nothing yet. The action is made after its box, and so in place.
    #[inline]
    pub(super) fn new(action: impl FnOnce() -> Action) -> Self {
        let empty = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_else(Box::new_uninit);
        let parts =
            Box::write(empty, Parts { action: action(), uses: Uses::default(), label: None });
        Self(ManuallyDrop::new(parts))
    }

    #[inline]
    pub(crate) fn into_version(self) -> Version {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never used or dropped again, and its parts are moved once, to an
        // allocation that nothing else has.
        unsafe {
            this.recycle(|parts| {
                // In place, where `Arc::new` would copy them twice.
                let version = Arc::<Parts>::new_uninit();
                Arc::as_ptr(&version).cast_mut().copy_from_nonoverlapping(parts, 1);
                version.assume_init()
            })
        }
    }

    /// # Safety
    /// `self` is never used again, and `consume` gets initialized parts to drop or move.
    #[inline]
    unsafe fn recycle<T>(&mut self, consume: impl FnOnce(&mut MaybeUninit<Parts>) -> T) -> T {
        // SAFETY: the caller's promise. An uninitialized box has the same layout.
        let mut empty = unsafe {
            Box::from_raw(
                Box::into_raw(ManuallyDrop::take(&mut self.0)).cast::<MaybeUninit<Parts>>(),
            )
        };
        let consumed = consume(&mut empty);
        let _ = SPARE.try_with(|spare| spare.set(Some(empty)));
        consumed
    }
}

impl From<Parts> for BoxedParts {
    fn from(parts: Parts) -> Self {
        Self(ManuallyDrop::new(Box::new(parts)))
    }
}

impl Drop for BoxedParts {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `self` is never used again, and its parts are dropped once.
        unsafe { self.recycle(|parts| parts.assume_init_drop()) }
    }
}

impl Deref for BoxedParts {
    type Target = Parts;

    #[inline]
    fn deref(&self) -> &Parts {
        &self.0
    }
}

impl DerefMut for BoxedParts {
    #[inline]
    fn deref_mut(&mut self) -> &mut Parts {
        &mut self.0
    }
}
