//! Buffers, and views of them and of ordinary memory.

pub(crate) mod buffer;
pub(crate) mod view;
