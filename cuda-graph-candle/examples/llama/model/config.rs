//! A checkpoint's `config.json`.

use std::f32::consts::TAU;

use candle_core::{Error, Result, bail};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub vocab_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    sliding_window: Option<usize>,
    model_type: Option<String>,
    hidden_act: Option<String>,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    /// Newer checkpoints have the two fields above in this one.
    rope_parameters: Option<Rope>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    /// The older name of the field above.
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

impl Config {
    pub fn parse(json: &str) -> Result<Self> {
        let config: Self = serde_json::from_str(json).map_err(Error::wrap)?;
        if let Some(other) =
            config.model_type.as_ref().filter(|it| *it != "llama" && *it != "mistral")
        {
            bail!("this is a `{other}` model, and only `llama` and `mistral` ones are supported");
        }
        if let Some(other) = config.hidden_act.as_ref().filter(|it| *it != "silu") {
            bail!("the model's activation is `{other}`, and only `silu` is supported");
        }
        let (heads, kv_heads) = (config.num_attention_heads, config.kv_heads());
        if heads == 0 || !heads.is_multiple_of(kv_heads) {
            bail!("{heads} attention heads cannot share {kv_heads} key-value heads evenly");
        }
        Ok(config)
    }

    /// The shape of SmolLM2-135M.
    pub fn smol() -> Self {
        Self {
            hidden_size: 576,
            intermediate_size: 1536,
            vocab_size: 49152,
            num_hidden_layers: 30,
            num_attention_heads: 9,
            max_position_embeddings: 8192,
            rms_norm_eps: 1e-5,
            tie_word_embeddings: true,
            sliding_window: None,
            model_type: None,
            hidden_act: None,
            num_key_value_heads: Some(3),
            head_dim: None,
            rope_theta: Some(100_000.),
            rope_scaling: None,
            rope_parameters: None,
        }
    }

    /// The most tokens that the model attends to.
    pub fn context(&self) -> usize {
        self.max_position_embeddings.min(self.sliding_window.unwrap_or(usize::MAX))
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The angle by which each pair of a head's elements turns from one position to the next.
    pub fn frequencies(&self) -> Result<Vec<f32>> {
        let rope = self.rope_parameters.clone().or(self.rope_scaling.clone()).unwrap_or_default();
        let (theta, size) =
            (rope.rope_theta.or(self.rope_theta).unwrap_or(10_000.), self.head_size());
        let plain = (0..size).step_by(2).map(|i| 1. / theta.powf(i as f32 / size as f32));
        let kind = rope.rope_type.or(rope.r#type);
        let bands =
            (rope.low_freq_factor, rope.high_freq_factor, rope.original_max_position_embeddings);
        match (kind.as_deref(), rope.factor, bands) {
            (None | Some("default"), ..) => Ok(plain.collect()),
            (Some("linear"), Some(factor), _) => Ok(plain.map(|it| it / factor).collect()),
            (Some("llama3"), Some(factor), (Some(low), Some(high), Some(context))) => {
                // Slow pairs are slowed by the factor, fast ones are left, and those between are blended.
                let scale = |frequency: f32| {
                    let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0., 1.);
                    frequency * (kept + (1. - kept) / factor)
                };
                Ok(plain.map(scale).collect())
            }
            (Some(kind), ..) => {
                bail!(
                    "the rotary scaling `{kind}` lacks a parameter, or is neither `linear` nor `llama3`"
                )
            }
        }
    }
}
