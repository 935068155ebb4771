//! The references that keep things alive: the box of each driver object, and the owner of any
//! value.

pub(crate) mod handle;
pub(crate) mod owner;
