//! Runs a step of a [candle](candle_core) model as an optimized CUDA graph.
//!
//! [`Graphed`] turns a closure over tensors into one graph launch for each shape of its input. [`KvCache`] is a
//! key-value cache that such a launch can advance.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use cuda_graph_candle::Graphed;
//!
//! let device = Device::cuda_if_available(0)?;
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

pub use crate::{
    graphed::{Graphed, GraphedBuilder, Stats},
    kv_cache::{KvCache, Positions},
    tensors::Tensors,
};

#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
struct Manual;
