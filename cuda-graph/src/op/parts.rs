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

impl Parts {
    /// Refuses an operation that is ill-formed or cannot run in `context`.
    #[inline]
    pub(crate) fn check(&self, context: &Context) -> Result<()> {
        if let Some(defect) = &self.uses.defect {
            return Err(defect.clone());
        }
        self.uses.context.map_or(Ok(()), |operands| context.expect_same(operands, "an operand"))
    }

    #[inline]
    pub(crate) fn has_effects(&self) -> bool {
        matches!(self.action, Action::Host(_)) || !self.uses.accesses.is_empty()
    }

    /// What each run of this does that the host can see, if anything.
    #[inline]
    pub(crate) fn effects(&self, label: &Label) -> Option<HostEffects> {
        self.has_effects().then(|| match &self.action {
            Action::Host(callback) => HostEffects::of_callback(callback, label.clone()),
            _ => HostEffects::of_accesses(self.uses.accesses.clone(), label.clone()),
        })
    }

    /// Makes `error` say that this operation could not undergo `verb`.
    #[cold]
    pub(crate) fn blame(&self, error: Error, verb: &str) -> Error {
        let shape = self.action.shape();
        match self.label.as_deref() {
            Some(label) => {
                error.attempting(format_args!("{verb} `{label}` ({shape})")).with_label(Some(label))
            }
            None => error.attempting(format_args!("{verb} {shape}")),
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
}

impl Drop for BoxedParts {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is never used again. The box is re-typed as uninitialized, which has
        // the same layout, and its parts are dropped once.
        let empty = unsafe {
            let parts = Box::into_raw(ManuallyDrop::take(&mut self.0));
            let mut empty = Box::from_raw(parts.cast::<MaybeUninit<Parts>>());
            empty.assume_init_drop();
            empty
        };
        let _ = SPARE.try_with(|spare| spare.set(Some(empty)));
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
