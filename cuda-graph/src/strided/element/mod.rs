//! Element types, and conversion between them on the host. Nothing here calls the driver.

mod conversion;
mod kind;
mod narrow;
mod number;
mod typed;

pub(crate) use self::{conversion::Conversion, typed::Item};
pub use self::{
    kind::{ElementType, F8Overflow},
    typed::{Dynamic, Element, F8E4M3, F8E5M2},
};
