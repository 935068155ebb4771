//! How a resource holds its driver object: as one that it made, adopted or borrowed.

use cuda_sys::Driver;

use crate::{
    base::{custody::Custody, error::Result},
    context::Context,
    ownership::owner::Owner,
};

pub(crate) struct Ownership {
    /// Whether this library destroys it.
    pub(crate) is_ours: bool,
    /// `None` for what this library has made.
    pub(crate) owner: Option<Owner>,
}

impl Ownership {
    pub(crate) const MADE: Self = Self { is_ours: true, owner: None };

    pub(crate) fn begin(custody: Custody<impl Send + 'static>, context: &Context) -> Self {
        let (is_ours, owner) = custody.into_parts();
        Self { is_ours, owner: Some(context.foreign_owner(owner)) }
    }

    /// Makes the call that destroys the object, unless that is borrowed, and then lets go of the
    /// owner.
    pub(crate) fn end(
        self,
        context: &Context,
        destroy: impl FnOnce(&Driver) -> Result<(), cuda_sys::Error>,
    ) -> Result<()> {
        if self.is_ours { context.destroy_child(destroy) } else { Ok(()) }
    }
}
