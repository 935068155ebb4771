//! Element types, and conversion between them on the host. `docs/transfers.md` has the rules.

mod element_type;
mod host;
mod narrow;
mod number;

pub use self::{
    element_type::{ElementType, F8Overflow},
    host::convert,
};
