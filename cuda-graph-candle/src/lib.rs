//! Runs a step of a [candle](candle_core) model as an optimized CUDA graph.
//!
//! [`device`] opens a device whose work can be captured. [`Graphed`] turns a closure over tensors into one graph
//! launch for each shape of its input. [`KvCache`] is a key-value cache that such a launch can advance.
//!
//! ```
//! use candle_core::{DType, Tensor};
//! use cuda_graph_candle::Graphed;
//!
//! let device = cuda_graph_candle::device(0)?;
//! let weights = Tensor::ones((4, 4), DType::F32, &device)?;
//! let mut layer = Graphed::builder(&device).build(move |x: &Tensor| x.matmul(&weights)?.relu())?;
//! let y = layer.run(&Tensor::new(&[[1f32, 2., 3., 4.]], &device)?)?;
//! assert_eq!(y.to_vec2::<f32>()?, [[10.; 4]]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Without the `cuda` feature, or on another kind of device, the same code runs eagerly.

#[cfg(any(feature = "cuda", test))]
mod check;
#[cfg(feature = "cuda")]
mod cuda;
mod graphed;
mod journal;
mod kv_cache;
mod step;
mod tensors;

use candle_core::{Device, Result};

pub use crate::{
    graphed::{Graphed, GraphedBuilder, Stats},
    kv_cache::{KvCache, Positions},
    tensors::Tensors,
};

/// The GPU with this ordinal, set up for [`Graphed`]. Without the `cuda` feature it is the CPU.
///
/// Each call gives a device with a stream of its own, and without cudarc's event tracking. Nothing orders the work of
/// two such devices, so an operation must not mix their tensors: [synchronize](Device::synchronize) one, and move its
/// tensor through the CPU.
///
/// # Errors
/// If there is no such GPU.
pub fn device(ordinal: usize) -> Result<Device> {
    #[cfg(feature = "cuda")]
    return cuda::open(ordinal);
    #[cfg(not(feature = "cuda"))]
    {
        let _ = ordinal;
        Ok(Device::Cpu)
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
struct Manual;
