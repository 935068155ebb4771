//! Steps on a CUDA device.

mod build;
mod catalog;
mod copy;
mod gpu;
mod replays;

pub(crate) use self::{copy::CopyIntegers, replays::Replays};
