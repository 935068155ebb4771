//! Small values that all other modules use: ids, errors, locks, grids and trace events.

pub(crate) mod budget;
pub(crate) mod error;
pub(crate) mod grid;
pub(crate) mod id;
pub(crate) mod sync;
pub(crate) mod trace;
