//! A context, its events, and what the library keeps in each: its kernels, the staging ring and the
//! accumulators.

pub(crate) mod accumulator;
pub(crate) mod builtin;
pub(crate) mod context;
pub(crate) mod event;
pub(crate) mod staging;
