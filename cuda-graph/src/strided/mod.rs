//! Element types, layouts, the plans of copies and the host's copy loops. Nothing here calls the driver.

pub(crate) mod element;
pub(crate) mod host;
pub(crate) mod layout;
pub(crate) mod plan;
pub(crate) mod prefetch;
