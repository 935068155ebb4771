//! Copies that the host's processors do. Nothing here calls the driver.

mod file;
mod lines;
mod stores;
mod threads;

pub(crate) use self::{
    file::{SourceFile, read},
    lines::{copy, pointer},
    stores::Stores,
    threads::share,
};
