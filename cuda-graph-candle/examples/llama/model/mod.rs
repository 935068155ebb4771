//! A Llama for one sequence, whose step can be replayed. The example, the tests and the benchmarks share it.
//!
//! It differs from an eager one only in taking its positions, rotary rows and mask from a [`KvCache`].

mod config;
mod seeded;

use candle_core::{D, DType, Device, Module, Result, Tensor, bail};
use candle_nn::{Linear, VarBuilder, ops, rotary_emb::rope};
use cuda_graph_candle::{KvCache, Positions};

pub use self::{config::Config, seeded::seeded_weights};

/// Clones share the weights.
#[derive(Clone)]
pub struct Llama {
    config: Config,
    embeddings: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Linear,
    cos: Tensor,
    sin: Tensor,
    argmax: Argmax,
}

#[derive(Clone)]
struct Layer {
    attention_norm: Tensor,
    q: Linear,
    k: Linear,
    v: Linear,
    o: Linear,
    mlp_norm: Tensor,
    gate: Linear,
    up: Linear,
    down: Linear,
}

/// What a step looks up once, for all layers.
struct Lookups<'a> {
    positions: Positions<'a>,
    cos: Tensor,
    sin: Tensor,
    /// In the shape of the scores, since candle adds that faster than a broadcast.
    mask: Tensor,
}

fn linear(inputs: usize, outputs: usize, weights: VarBuilder) -> Result<Linear> {
    candle_nn::linear_b(inputs, outputs, weights.contains_tensor("bias"), weights)
}

impl Layer {
    fn load(config: &Config, weights: VarBuilder) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let [queries, keys] =
            [config.num_attention_heads, config.kv_heads()].map(|heads| heads * config.head_size());
        Ok(Self {
            attention_norm: weights.get(hidden, "input_layernorm.weight")?,
            q: linear(hidden, queries, weights.pp("self_attn.q_proj"))?,
            k: linear(hidden, keys, weights.pp("self_attn.k_proj"))?,
            v: linear(hidden, keys, weights.pp("self_attn.v_proj"))?,
            o: linear(queries, hidden, weights.pp("self_attn.o_proj"))?,
            mlp_norm: weights.get(hidden, "post_attention_layernorm.weight")?,
            gate: linear(hidden, inner, weights.pp("mlp.gate_proj"))?,
            up: linear(hidden, inner, weights.pp("mlp.up_proj"))?,
            down: linear(inner, hidden, weights.pp("mlp.down_proj"))?,
        })
    }

    fn attend(&self, x: &Tensor, index: usize, config: &Config, step: &Lookups) -> Result<Tensor> {
        let (tokens, size) = (x.dim(0)?, config.head_size());
        // For one token this moves nothing.
        let heads = |x: Tensor| x.reshape((1, tokens, (), size))?.transpose(1, 2)?.contiguous();
        let rotated = |x: Tensor| rope(&heads(x)?, &step.cos, &step.sin);

        let q = (rotated(self.q.forward(x)?)? / (size as f64).sqrt())?;
        let (k, v) = (rotated(self.k.forward(x)?)?, heads(self.v.forward(x)?)?);
        let (keys, values) = step.positions.append(index, &k, &v)?;
        // The heads that share keys become rows of one product, so the cache is not repeated.
        let scores = q.reshape((1, config.kv_heads(), (), size))?.matmul(&keys.t()?)?;
        let mixed = ops::softmax_last_dim(&(scores + &step.mask)?)?.matmul(&values)?;
        self.o.forward(&mixed.reshape(q.shape())?.transpose(1, 2)?.reshape((tokens, ()))?)
    }

    fn forward(&self, x: &Tensor, index: usize, config: &Config, step: &Lookups) -> Result<Tensor> {
        let normed = ops::rms_norm(x, &self.attention_norm, config.rms_norm_eps)?;
        let x = (x + self.attend(&normed, index, config, step)?)?;
        let normed = ops::rms_norm(&x, &self.mlp_norm, config.rms_norm_eps)?;
        let gated = (self.gate.forward(&normed)?.silu()? * self.up.forward(&normed)?)?;
        x + self.down.forward(&gated)?
    }
}

impl Llama {
    /// A model for sequences of up to `capacity` tokens.
    pub fn load(config: &Config, weights: &VarBuilder, capacity: usize) -> Result<Self> {
        let most = config.context();
        if capacity > most {
            bail!("the model attends to at most {most} tokens, and {capacity} are asked for");
        }
        let (device, table) = (weights.device(), (config.vocab_size, config.hidden_size));
        let embeddings = weights.get(table, "model.embed_tokens.weight")?;
        let head = match config.tie_word_embeddings {
            true => embeddings.clone(),
            false => weights.get(table, "lm_head.weight")?,
        };
        let layer = |index| Layer::load(config, weights.pp(format!("model.layers.{index}")));

        let frequencies = Tensor::new(config.frequencies()?, &Device::Cpu)?;
        let positions = Tensor::arange(0, capacity as u32, &Device::Cpu)?.to_dtype(DType::F32)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&frequencies)?;
        Ok(Self {
            config: config.clone(),
            embeddings,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: weights.get(config.hidden_size, "model.norm.weight")?,
            head: Linear::new(head, None),
            cos: angles.cos()?.to_dtype(weights.dtype())?.to_device(device)?,
            sin: angles.sin()?.to_dtype(weights.dtype())?.to_device(device)?,
            argmax: Argmax::new(config.vocab_size, device)?,
        })
    }

    /// An empty cache of the model's capacity.
    pub fn cache(&self) -> Result<KvCache> {
        let shape = (1, self.config.kv_heads(), self.cos.dim(0)?, self.config.head_size());
        KvCache::new(self.layers.len(), shape, self.cos.dtype(), self.cos.device())
    }

    /// Adds a vector of `tokens` to the cache, and returns the logits of the one after them.
    pub fn logits(&self, tokens: &Tensor, cache: &KvCache) -> Result<Tensor> {
        let (config, count, capacity) = (&self.config, tokens.dims1()?, cache.capacity());
        let positions = cache.advance(count)?;
        let mask = positions.mask()?.broadcast_left(config.num_attention_heads)?;
        let step = Lookups {
            cos: positions.select(&self.cos)?,
            sin: positions.select(&self.sin)?,
            mask: mask.reshape((1, config.kv_heads(), (), capacity))?,
            positions,
        };
        let mut x = self.embeddings.index_select(tokens, 0)?;
        for (index, layer) in self.layers.iter().enumerate() {
            x = layer.forward(&x, index, config, &step)?;
        }
        let last = ops::rms_norm(&x.narrow(0, count - 1, 1)?, &self.norm, config.rms_norm_eps)?;
        self.head.forward(&last)?.squeeze(0)
    }

    /// As [`logits`](Self::logits), and returns the likeliest token as a vector of one.
    pub fn next_token(&self, tokens: &Tensor, cache: &KvCache) -> Result<Tensor> {
        self.argmax.of(&self.logits(tokens, cache)?)
    }
}

/// An `argmax` in two rounds. candle gives each row one block of threads, which is slow for a whole vocabulary.
#[derive(Clone)]
struct Argmax {
    /// The index at which each row starts.
    starts: Tensor,
}

impl Argmax {
    fn new(len: usize, device: &Device) -> Result<Self> {
        let rows = (1..=len.isqrt()).rfind(|&rows| len.is_multiple_of(rows)).unwrap_or(1);
        Ok(Self { starts: Tensor::arange_step(0, len as u32, (len / rows) as u32, device)? })
    }

    fn of(&self, logits: &Tensor) -> Result<Tensor> {
        let rows = logits.reshape((self.starts.dim(0)?, ()))?;
        let best_row = rows.max(D::Minus1)?.argmax_keepdim(0)?;
        (rows.argmax(D::Minus1)? + &self.starts)?.index_select(&best_row, 0)
    }
}
