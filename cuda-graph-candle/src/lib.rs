//! Runs a step of a [candle](candle_core) model as an optimized CUDA graph.
//!
//! An eager candle model launches hundreds of small kernels for each token. [`Graphed`] captures
//! such a step once for each shape of its input, optimizes it, and from then on runs it as one
//! graph launch. It works with unpatched candle 0.11, and you write no `unsafe`.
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
//! Turn on the `cuda` feature for a GPU. Without it, or on another kind of device, the same code
//! runs eagerly.
//!
//! A graph repeats the work of one run, with the same addresses and arguments. So a decoder must
//! not take its position from the host, and must not move its cache. [`KvCache`] sees to both. A
//! model without a cache, such as an encoder, needs only [`Graphed`].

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
#[doc = include_str!("../../docs/guide/candle.md")]
struct Manual;
