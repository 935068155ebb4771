//! Weights from a seed, for a host without the real ones.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::{Init, VarBuilder, var_builder::SimpleBackend};

/// Any tensor that a model asks for, the same each time.
pub fn seeded_weights(dtype: DType, device: &Device) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Seeded), dtype, device.clone())
}

struct Seeded;

impl SimpleBackend for Seeded {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, on: &Device) -> Result<Tensor> {
        let seed =
            name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
        let mut random = fastrand::Rng::with_seed(seed);
        let inputs: usize = shape.dims().iter().skip(1).product();
        // A product keeps its input's variance. Those for attention raise it: if all tokens were attended to alike,
        // the text would settle on one.
        let gain = if name.contains("q_proj") || name.contains("k_proj") { 2. } else { 1. };
        let (middle, width) = match shape.rank() {
            1 if name.ends_with("weight") => (1., 0.2),
            1 => (0., 0.2),
            _ => (0., gain * (12. / inputs as f32).sqrt()),
        };
        let values = (0..shape.elem_count()).map(|_| middle + width * (random.f32() - 0.5));
        Tensor::from_vec(values.collect(), shape, on)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("cannot seed `{name}` without its shape")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        name.ends_with("weight")
    }
}
