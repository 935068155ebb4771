//! Compiling CUDA C++ at run time, for [`Module::compile`].

pub use crate::op::{Compiled, Source};
#[cfg(doc)]
use crate::*;
