//! Copies that the host's processors do. Nothing here calls the driver.

mod file;
mod lines;
mod stores;
mod threads;

#[cfg(feature = "safetensors")]
pub(crate) use self::file::read_exactly;
pub(crate) use self::{
    file::read,
    lines::{copy, pointer},
    stores::Stores,
    threads::share,
};
