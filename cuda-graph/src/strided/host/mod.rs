//! Copies that the host's processors do. Nothing here calls the driver.

mod file;
mod lines;
mod pages;
mod stores;
mod threads;

pub(crate) use self::{
    file::{SourceFile, read},
    lines::{copy, pointer},
    pages::prefer_huge_pages,
    stores::Stores,
    threads::{share, wake_on_time},
};
