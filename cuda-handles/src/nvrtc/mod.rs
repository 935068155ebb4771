//! Finds NVRTC, NVIDIA's compiler of CUDA C++, and runs it. Nothing here calls the driver.

mod library;
mod search;

pub use self::library::{Code, Nvrtc, Output, Unit};
