//! Sets of bytes, and whether two of them meet.

pub(crate) mod footprint;
pub(crate) mod footprint_set;
pub(crate) mod span;
