//! What an operation consists of, and the box that it lives in.
//!
//! The parts are too large to move cheaply from call to call, and most operations are dropped
//! before the thread makes many more. So each thread keeps a few empty boxes for the next ones. A
//! graph takes the box as it is, as the node's version.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    fmt,
    mem::{ManuallyDrop, MaybeUninit},
    ops::{Deref, DerefMut},
    sync::Arc,
};

use cuda_handles::{Attachable, Context, Error, EventUse, HostEffects, Result};

use super::{action::Action, condition::Condition, uses::Uses};
use crate::base::id::GraphId;

pub(crate) type NodeLabel = Option<Arc<str>>;

#[derive(Clone, Debug)]
pub(crate) struct OperationData {
    pub(crate) action: Action,
    pub(crate) uses: Uses,
    pub(crate) label: NodeLabel,
}

/// One immutable state of a node, which graphs, executables and its user object share.
pub(crate) type Version = Arc<Attachable<OperationData>>;

impl OperationData {
    /// What uses nothing and has no label.
    #[inline]
    pub(crate) fn of(action: Action) -> Self {
        Self { action, uses: Uses::default(), label: None }
    }

    pub(crate) fn into_version(self) -> Version {
        Arc::new(Attachable::new(self))
    }

    /// Refuses an operation that is ill-formed or cannot run in `context`.
    #[inline]
    pub(crate) fn check(&self, context: &Context) -> Result<()> {
        self.uses.check(context)
    }

    /// Whether both are kernels on device memory of one context, with the same attributes and as
    /// many owners. An executable takes such a change, and nothing but its owners need be noted.
    #[inline(always)]
    pub(crate) fn can_simply_follow(&self, old: &Self) -> bool {
        let (Some(a), Some(b)) = (self.action.as_kernel(), old.action.as_kernel()) else {
            return false;
        };
        a.traits() == b.traits() && self.uses.is_like(&old.uses)
    }

    /// Whether it does what `other` does, with the same owners.
    #[inline]
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.uses.is_same(&other.uses) && self.action == other.action
    }

    /// If not, it has no effects and no defect, uses nothing of a graph, and is no event's.
    #[inline]
    pub(crate) fn is_unusual(&self) -> bool {
        !self.uses.is_plain()
            || matches!(self.action, Action::Host(_) | Action::Record(_) | Action::Wait(_))
    }

    /// Whether dropping it would do nothing, as is so for most kernels once a stream has taken
    /// their owners.
    #[inline(always)]
    fn is_spent(&self) -> bool {
        let Self { action, uses, label } = self;
        matches!(action, Action::Kernel(kernel) if kernel.owns_nothing())
            && uses.owns_nothing() & label.is_none()
    }

    /// What each run of this does that the host can see, if anything.
    #[inline]
    pub(crate) fn effects(&self, label: &NodeLabel) -> Option<HostEffects> {
        match &self.action {
            Action::Host(callback) => Some(HostEffects::of_callback(callback, label.clone())),
            Action::Record(event) => Some(HostEffects::of_event(EventUse::Record(event.0.addr()))),
            Action::Wait(event) => Some(HostEffects::of_event(EventUse::Wait(event.0.addr()))),
            _ if self.uses.is_plain() => None,
            _ => Some(self.uses.accesses())
                .filter(|accesses| !accesses.is_empty())
                .map(|accesses| HostEffects::of_accesses(accesses, label.clone())),
        }
    }

    /// Gives a kernel `conditions` in the place of the placeholders of `description`.
    pub(crate) fn resolve(&mut self, description: GraphId, conditions: &[Option<Condition>]) {
        let Action::Kernel(kernel) = &mut self.action else { return };
        for (offset, id) in self.uses.condition_args().filter(|(_, id)| id.graph == description) {
            let Some(Condition { id: real, raw }) = &conditions[id.index.0] else { continue };
            kernel.args[offset..][..size_of_val(raw)].copy_from_slice(&raw.to_ne_bytes());
            id.clone_from(real);
        }
    }

    /// Makes `error` say that this operation could not undergo `verb`.
    #[cold]
    pub(crate) fn blame(&self, error: Error, verb: &str) -> Error {
        let action = &self.action;
        match self.label.as_deref() {
            Some(label) => {
                error.reporting(format_args!("{verb} `{label}` ({action})")).with_label(Some(label))
            }
            None => error.reporting(format_args!("{verb} {action}")),
        }
    }
}

type Empty = Arc<Attachable<MaybeUninit<OperationData>>>;

#[inline(never)]
fn empty_box() -> Empty {
    // SAFETY: no part of it needs a value.
    unsafe { Arc::new_uninit().assume_init() }
}

/// A power of two.
const POOLED: usize = 8;

/// A stack that wraps around, so neither end needs a check: it then frees a box, or lacks one.
struct BoxPool {
    top: Cell<usize>,
    boxes: [Cell<Option<Empty>>; POOLED],
}

impl BoxPool {
    #[inline]
    fn pop(&self) -> Option<Empty> {
        self.boxes[self.top.replace(self.top.get().wrapping_sub(1)) % POOLED].take()
    }

    #[inline]
    fn push(&self, empty: Empty) {
        self.top.set(self.top.get().wrapping_add(1));
        self.boxes[self.top.get() % POOLED].set(Some(empty));
    }
}

thread_local! {
    static POOL: BoxPool = const { BoxPool { top: Cell::new(0), boxes: [const { Cell::new(None) }; POOLED] } };
}

/// A version that nothing shares yet, and so can be changed.
pub(crate) struct OperationBox(ManuallyDrop<Version>);

impl OperationBox {
    /// Parts that use nothing yet. The action is made after its box, and so in place.
    #[inline]
    pub(super) fn new(action: impl FnOnce() -> Action) -> Self {
        let spare = POOL.try_with(BoxPool::pop).ok().flatten();
        let empty = Arc::into_raw(spare.unwrap_or_else(empty_box)).cast_mut();
        // SAFETY: nothing else has an empty box. This initializes it, which leaves its layout as it
        // is.
        unsafe {
            (*empty).write(OperationData { action: action(), uses: Uses::default(), label: None });
            Self(ManuallyDrop::new(Arc::from_raw(empty.cast())))
        }
    }

    #[inline]
    pub(crate) fn into_version(self) -> Version {
        // SAFETY: `self` is never used or dropped again.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl From<OperationData> for OperationBox {
    fn from(parts: OperationData) -> Self {
        Self(ManuallyDrop::new(parts.into_version()))
    }
}

impl Clone for OperationBox {
    fn clone(&self) -> Self {
        OperationData::clone(self).into()
    }
}

impl Drop for OperationBox {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is never used again, and nothing shares it. The box is re-typed as
        // uninitialized, which has the same layout, and its parts are dropped once.
        let empty = unsafe {
            let parts = Arc::into_raw(ManuallyDrop::take(&mut self.0)).cast_mut();
            let empty = Empty::from_raw(parts.cast());
            if !(*parts).is_spent() {
                parts.drop_in_place();
            }
            empty
        };
        let _ = POOL.try_with(|spare| spare.push(empty));
    }
}

impl Deref for OperationBox {
    type Target = OperationData;

    #[inline]
    fn deref(&self) -> &OperationData {
        &self.0
    }
}

impl DerefMut for OperationBox {
    #[inline]
    fn deref_mut(&mut self) -> &mut OperationData {
        // SAFETY: nothing shares it.
        unsafe { &mut *Arc::as_ptr(&self.0).cast_mut() }
    }
}

impl fmt::Debug for OperationBox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        OperationData::fmt(self, f)
    }
}
