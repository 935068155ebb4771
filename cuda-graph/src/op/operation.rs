//! The one form in which targets take operations.

use std::sync::Arc;

use cuda_handles::{Callback, Owner, Span};

use super::{action::Action, data::OperationBox, uses::Field};

/// A description of one piece of work, which owns all that the work uses.
///
/// [`Launch`], [`Transfer`], [`Fill`], [`HostCall`], [`EventRecord`] and [`EventWait`] each convert
/// into this, by value or by reference. Whatever takes an operation then holds its owners for as
/// long as the work can run: a stream, a graph's node or an executable's.
///
/// [`Launch`]: crate::Launch
/// [`Transfer`]: crate::Transfer
/// [`Fill`]: crate::Fill
/// [`HostCall`]: crate::HostCall
/// [`EventRecord`]: crate::EventRecord
/// [`EventWait`]: crate::EventWait
#[derive(Clone, Debug)]
#[must_use = "an operation does nothing until it is submitted or put in a graph"]
pub struct Operation(pub(crate) OperationBox);

impl Operation {
    #[inline]
    pub(crate) fn new(action: impl FnOnce() -> Action) -> Self {
        Self(OperationBox::new(action))
    }

    pub(crate) fn of_callback(callback: Callback) -> Self {
        let owner = callback.owner();
        Self::new(|| Action::Host(callback)).keep(owner)
    }

    /// Does nothing. As a node, it gathers dependencies for others to follow.
    pub fn empty() -> Self {
        Self::new(|| Action::Empty)
    }

    /// Names the operation in errors. A node keeps the label that it was added with.
    pub fn label(mut self, label: impl Into<Arc<str>>) -> Self {
        self.0.label = Some(label.into());
        self
    }

    /// Keeps `owner` alive for as long as the operation can run. An object whose drop calls CUDA
    /// belongs in a [foreign owner](crate::Context::foreign_owner).
    ///
    /// A kernel that keeps anything counts as writing each buffer whose
    /// [address](crate::Buffer::address) has been taken. [`Launch::reads`](crate::Launch::reads)
    /// and `writes` are more exact.
    pub fn keep(mut self, owner: impl Into<Owner>) -> Self {
        match self.0.action.is_users_kernel() {
            true => self.0.uses.access(Field::Whole, owner.into(), Span::UNKNOWN),
            false => self.0.uses.keep(Field::Whole, owner.into()),
        }
        self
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

            /// Keeps `owner` alive for as long as the operation can run: see [`Operation::keep`].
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
