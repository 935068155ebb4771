//! The decoder's weights and steps: one token through the layers of a Llama, 18 kernels a layer.

use std::{collections::HashMap, sync::Arc};

use cuda_graph::{Context, DeviceBuffer, Module, Result};
use fastrand::Rng;

use super::step::{Bf16, Kernel, Kernels, Operand, Step};

/// As in `decoder.cu`.
const WARP: u32 = 32;
const CHUNK: u32 = 8;
const POSITIONS: u32 = 32;

/// The threads of a block, and the most that `product` takes.
const BLOCK: u32 = 256;

#[derive(Clone, Copy)]
pub struct Sizes {
    layers: u32,
    hidden: u32,
    kv: u32,
    mlp: u32,
    head_len: u32,
}

pub const SIZES_135M: Sizes = Sizes { layers: 30, hidden: 576, kv: 192, mlp: 1536, head_len: 64 };
pub const SIZES_1B: Sizes = Sizes { layers: 16, hidden: 2048, kv: 512, mlp: 8192, head_len: 64 };
pub const SIZES_8B: Sizes = Sizes { layers: 32, hidden: 4096, kv: 1024, mlp: 14336, head_len: 128 };

pub struct Model {
    /// In the order in which they would go on a stream.
    pub steps: Vec<Arc<Step>>,
    /// The length of each, by its number.
    pub temporaries: Vec<usize>,
    /// The token's embedding before a launch, and the result after it.
    pub residual: DeviceBuffer<Bf16>,
}

impl Model {
    pub fn new(context: &Context, module: &Module, sizes: Sizes) -> Result<Self> {
        let Sizes { layers, hidden, kv, mlp, head_len } = sizes;
        // The kernels stay within their operands only with such sizes.
        assert!(head_len.is_multiple_of(CHUNK) && mlp.is_multiple_of(CHUNK));
        assert!(kv.is_multiple_of(head_len) && hidden.is_multiple_of(kv));

        let (kernels, residual) =
            (Kernels::of(module)?, DeviceBuffer::zeroed(context, hidden as usize)?);
        let angles = Operand::Lasting(DeviceBuffer::from_slice(context, &angles(head_len))?);
        let model = Self { steps: Vec::new(), temporaries: Vec::new(), residual };
        let mut builder = Builder {
            context,
            kernels: &kernels,
            sizes,
            rng: Rng::with_seed(1),
            drawn: HashMap::new(),
            model,
        };
        for _ in 0..layers {
            builder.attention(&angles)?;
            builder.mlp()?;
        }
        Ok(builder.model)
    }
}

fn truncate(value: f32) -> Bf16 {
    (value.to_bits() >> 16) as Bf16
}

/// Evenly spread around zero, with this standard deviation.
pub fn random(rng: &mut Rng, len: usize, deviation: f32) -> Vec<Bf16> {
    let width = deviation * 12f32.sqrt();
    (0..len).map(|_| truncate((rng.f32() - 0.5) * width)).collect()
}

/// The cosines and then the sines by which a head is rotated at the last position.
fn angles(head_len: u32) -> Vec<Bf16> {
    let half = head_len / 2;
    let angle = |index| (POSITIONS - 1) as f32 / 10_000f32.powf(index as f32 / half as f32);
    let angles = (0..half).map(angle);
    angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(truncate).collect()
}

fn covering(threads: u32) -> [u32; 2] {
    [threads.div_ceil(BLOCK), BLOCK]
}

struct Builder<'a> {
    context: &'a Context,
    kernels: &'a Kernels,
    sizes: Sizes,
    rng: Rng,
    /// By length and deviation. Each tensor is another stretch of these, since drawing billions takes long.
    drawn: HashMap<(usize, u32), Vec<Bf16>>,
    model: Model,
}

impl Builder<'_> {
    fn attention(&mut self, angles: &Operand) -> Result<()> {
        let (kernels, Sizes { hidden, kv, head_len, .. }) = (self.kernels, self.sizes);
        let x = self.norm()?;
        let query = self.product(&x, hidden, hidden)?;
        let (key, value) = (self.product(&x, kv, hidden)?, self.product(&x, kv, hidden)?);
        for (x, len) in [(&query, hidden), (&key, kv)] {
            self.step(&kernels.rotate, covering(len / 2), &[angles, x], &[len, head_len]);
        }
        let (keys, values) = (self.cache(&key)?, self.cache(&value)?);

        let heads = hidden / head_len;
        let sizes = [heads, head_len, hidden / kv, kv];
        let (scores, attended) = (self.temporary(heads * POSITIONS), self.temporary(hidden));
        let grid = covering(heads * POSITIONS * WARP);
        self.step(&kernels.score, grid, &[&query, &keys, &scores], &sizes);
        let grid = covering(hidden / CHUNK * WARP);
        self.step(&kernels.attend, grid, &[&scores, &values, &attended], &sizes);
        self.product(&attended, hidden, hidden).map(|out| self.add(&out))
    }

    fn mlp(&mut self) -> Result<()> {
        let Sizes { hidden, mlp, .. } = self.sizes;
        let x = self.norm()?;
        let (gate, up) = (self.product(&x, mlp, hidden)?, self.product(&x, mlp, hidden)?);
        let mixed = self.temporary(mlp);
        self.step(&self.kernels.mix, covering(mlp / CHUNK), &[&gate, &up, &mixed], &[mlp]);
        self.product(&mixed, hidden, mlp).map(|out| self.add(&out))
    }

    fn norm(&mut self) -> Result<Operand> {
        let len = self.sizes.hidden;
        let (weights, out) = (self.weights(len as usize, 1.0)?, self.temporary(len));
        let grid = [1, (len / CHUNK).next_multiple_of(WARP)];
        self.step(&self.kernels.rms_norm, grid, &[&self.residual(), &weights, &out], &[len]);
        Ok(out)
    }

    /// The weights keep the deviation of `x`, so values stay finite through any number of layers.
    fn product(&mut self, x: &Operand, rows: u32, columns: u32) -> Result<Operand> {
        let deviation = (columns as f32).sqrt().recip();
        let matrix = self.weights(rows as usize * columns as usize, deviation)?;
        let (out, grid) = (self.temporary(rows), covering(rows * WARP));
        self.step(&self.kernels.product, grid, &[&matrix, x, &out], &[rows, columns]);
        Ok(out)
    }

    /// A cache that is full of earlier tokens, and gets `row` at its last position.
    fn cache(&mut self, row: &Operand) -> Result<Operand> {
        let kv = self.sizes.kv;
        let (cache, grid) = (self.weights((POSITIONS * kv) as usize, 1.0)?, covering(kv / CHUNK));
        self.step(&self.kernels.write_cache, grid, &[row, &cache], &[kv, POSITIONS - 1]);
        Ok(cache)
    }

    fn add(&mut self, x: &Operand) {
        let len = self.sizes.hidden;
        self.step(&self.kernels.add, covering(len / CHUNK), &[x, &self.residual()], &[len]);
    }

    fn residual(&self) -> Operand {
        Operand::Lasting(self.model.residual.clone())
    }

    fn weights(&mut self, len: usize, deviation: f32) -> Result<Operand> {
        const STARTS: usize = 1 << 20;
        let draw = || random(&mut self.rng, len + STARTS, deviation);
        let drawn = self.drawn.entry((len, deviation.to_bits())).or_insert_with(draw);
        DeviceBuffer::from_slice(self.context, &drawn[self.rng.usize(..STARTS)..][..len])
            .map(Operand::Lasting)
    }

    fn temporary(&mut self, len: u32) -> Operand {
        self.model.temporaries.push(len as usize);
        Operand::Temporary(self.model.temporaries.len() - 1)
    }

    fn step(&mut self, kernel: &Kernel, grid: [u32; 2], operands: &[&Operand], scalars: &[u32]) {
        let (kernel, operands) = (kernel.clone(), operands.iter().copied().cloned().collect());
        self.model.steps.push(Arc::new(Step { kernel, grid, operands, scalars: scalars.into() }));
    }
}
