//! The one form in which targets take operations.

use std::sync::Arc;

use cuda_handles::{Context, Error, HostEffects, Owner, Result};

use super::{action::Action, uses::Uses};

pub(crate) type Label = Option<Arc<str>>;

/// A [`Launch`], [`Transfer`], [`Fill`] or [`HostCall`], with all that it uses.
///
/// Each of them converts into this, by value or by reference.
///
/// [`Launch`]: crate::Launch
/// [`Transfer`]: crate::Transfer
/// [`Fill`]: crate::Fill
/// [`HostCall`]: crate::HostCall
#[derive(Clone, Debug)]
#[must_use = "an operation does nothing until it is submitted or put in a graph"]
pub struct Operation(pub(crate) Box<Parts>);

/// Boxed, because moving this from call to call costs more than allocating it.
#[derive(Clone, Debug)]
pub(crate) struct Parts {
    pub(crate) action: Action,
    pub(crate) uses: Uses,
    pub(crate) label: Label,
}

impl Operation {
    /// An operation that uses nothing yet. The action is made after its box, and so in place.
    #[inline]
    pub(crate) fn new(action: impl FnOnce() -> Action) -> Self {
        Self(Box::write(
            Box::new_uninit(),
            Parts { action: action(), uses: Uses::default(), label: None },
        ))
    }

    /// Names the operation in errors. A node keeps the label that it was added with.
    pub fn label(mut self, label: impl Into<Arc<str>>) -> Self {
        self.0.label = Some(label.into());
        self
    }

    /// Keeps `owner` alive for as long as the operation can run.
    pub fn keep(mut self, owner: impl Into<Owner>) -> Self {
        self.0.uses.owners.push(owner.into());
        self
    }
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

    /// What each run of this does that the host can see, if anything.
    #[inline]
    pub(crate) fn effects(&self, label: &Label) -> Option<HostEffects> {
        match &self.action {
            Action::Host(callback) => Some(HostEffects::of_callback(callback, label.clone())),
            _ if self.uses.accesses.is_empty() => None,
            _ => Some(HostEffects::of_accesses(self.uses.accesses.clone(), label.clone())),
        }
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

impl From<&Operation> for Operation {
    fn from(operation: &Operation) -> Self {
        operation.clone()
    }
}

/// What all operation types share. Each has a field `operation`.
macro_rules! operation_type {
    ($type:ident) => {
        impl $type {
            /// Names the operation in errors. A node keeps the label that it was added with.
            pub fn label(mut self, label: impl Into<std::sync::Arc<str>>) -> Self {
                self.operation = self.operation.label(label);
                self
            }

            /// Keeps `owner` alive for as long as the operation can run.
            pub fn keep(mut self, owner: impl Into<cuda_handles::Owner>) -> Self {
                self.operation = self.operation.keep(owner);
                self
            }
        }

        impl From<$type> for Operation {
            #[inline]
            fn from(typed: $type) -> Self {
                typed.operation
            }
        }

        impl From<&$type> for Operation {
            fn from(typed: &$type) -> Self {
                typed.operation.clone()
            }
        }
    };
}
pub(super) use operation_type;
