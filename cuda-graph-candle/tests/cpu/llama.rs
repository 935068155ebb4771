//! The example's model against candle-transformers' Llama.

use std::{collections::HashMap, fs, path::Path};

use anyhow::{Error, Result};
use candle_core::{DType::F32, Device::Cpu, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama as reference;
use cuda_graph_candle::Graphed;
use serde_json::json;

use crate::{
    assert_fails,
    checkpoint::{self, Checkpoint},
    model::{Config, Llama, seeded_weights},
};

/// The reference's greedy tokens, and the logits of the last.
fn theirs(
    json: &str,
    weights: &VarBuilder,
    prompt: &[u32],
    count: usize,
) -> Result<(Vec<u32>, Tensor)> {
    let config = serde_json::from_str::<reference::LlamaConfig>(json)?.into_config(false);
    let model = reference::Llama::load(weights.clone(), &config)?;
    let (mut cache, mut tokens) =
        (reference::Cache::new(true, F32, &config, &Cpu)?, prompt.to_vec());
    let mut seen = 0;
    loop {
        let input = Tensor::new(&tokens[seen..], &Cpu)?.unsqueeze(0)?;
        let logits = model.forward(&input, seen, &mut cache)?.squeeze(0)?;
        seen = tokens.len();
        tokens.push(logits.argmax(0)?.to_scalar()?);
        if tokens.len() == prompt.len() + count {
            return Ok((tokens.split_off(prompt.len()), logits));
        }
    }
}

fn ours(model: Llama, prompt: &[u32], count: usize) -> Result<Vec<u32>> {
    let cache = model.cache()?;
    let mut tokens = vec![model.next_token(&Tensor::new(prompt, &Cpu)?, &cache)?];
    let mut step = Graphed::builder(&Cpu).build(move |token| model.next_token(token, &cache))?;
    for last in 0..count - 1 {
        tokens.push(step.run(&tokens[last])?);
    }
    Ok(Tensor::cat(&tokens, 0)?.to_vec1()?)
}

#[test]
fn real_weights_give_the_tokens_of_candle_transformers() -> Result<()> {
    let checkpoint = Checkpoint::open(checkpoint::DEFAULT)?;
    let (json, tokenizer) = (checkpoint.text("config.json")?, checkpoint.tokenizer()?);
    let weights = checkpoint.weights(F32, &Cpu)?;
    let prompt = tokenizer.encode("The capital of France is", true).map_err(Error::from_boxed)?;

    let tokens = ours(Llama::load(&Config::parse(&json)?, &weights, 32)?, prompt.get_ids(), 24)?;
    assert_eq!(tokens, theirs(&json, &weights, prompt.get_ids(), 24)?.0);
    let text = tokenizer.decode(&tokens, true).map_err(Error::from_boxed)?;
    assert!(text.contains("Paris"), "{text}");
    Ok(())
}

fn small_llama3() -> serde_json::Value {
    json!({
        "model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "vocab_size": 210,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5, "max_position_embeddings": 64, "eos_token_id": [7, 9], "rope_theta": 500.,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8., "low_freq_factor": 1., "high_freq_factor": 4.,
            "original_max_position_embeddings": 32,
        },
    })
}

#[test]
fn scaled_rotation_an_untied_head_and_a_prefill_in_parts_match_too() -> Result<()> {
    let (json, weights) = (small_llama3().to_string(), seeded_weights(F32, &Cpu));
    let model = Llama::load(&Config::parse(&json)?, &weights, 48)?;
    let (prompt, cache) = (Vec::from_iter(1..20), model.cache()?);
    model.logits(&Tensor::new(&prompt[..12], &Cpu)?, &cache)?;
    let logits = model.logits(&Tensor::new(&prompt[12..], &Cpu)?, &cache)?;
    let error =
        (logits - theirs(&json, &weights, &prompt, 1)?.1)?.abs()?.max(0)?.to_scalar::<f32>()?;
    assert!(error < 1e-3, "{error}");
    assert_eq!(ours(model, &prompt, 24)?, theirs(&json, &weights, &prompt, 24)?.0);
    Ok(())
}

#[test]
fn a_folder_can_have_shards_several_end_tokens_and_a_byte_order_mark() -> Result<()> {
    let folder =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("shards-{}", std::process::id()));
    fs::create_dir_all(&folder)?;
    let checkpoint = Checkpoint::open(&folder.to_string_lossy())?;
    assert_fails(checkpoint.weights(F32, &Cpu), &["has no model.safetensors"]);

    for (name, value) in [("a", 1f64), ("b", 2.)] {
        let shard = HashMap::from([(name, Tensor::new(&[value], &Cpu)?)]);
        candle_core::safetensors::save(&shard, folder.join(format!("{name}.safetensors")))?;
    }
    let index = json!({ "weight_map": { "a": "a.safetensors", "b": "b.safetensors" } });
    fs::write(folder.join("model.safetensors.index.json"), index.to_string())?;
    fs::write(folder.join("config.json"), format!("\u{feff}{}", small_llama3()))?;
    fs::write(folder.join("generation_config.json"), json!({ "eos_token_id": 11 }).to_string())?;
    let weights = checkpoint.weights(F32, &Cpu)?;
    assert_eq!((weights.get(1, "a")? + weights.get(1, "b")?)?.to_vec1::<f32>()?, [3.]);
    assert_eq!(checkpoint.end_tokens()?, [7, 9, 11]);
    fs::write(folder.join("b.safetensors"), "version https://git-lfs.github.com/spec/v1\n")?;
    assert_fails(checkpoint.weights(F32, &Cpu), &["b.safetensors is a Git LFS pointer"]);
    Ok(fs::remove_dir_all(folder)?)
}

#[test]
fn what_the_model_cannot_run_is_an_error() -> Result<()> {
    let with = |key: &str, value| {
        let mut json = small_llama3();
        json[key] = value;
        Config::parse(&json.to_string())
    };
    assert_fails(with("model_type", json!("gpt2")), &["`gpt2`"]);
    assert_fails(with("num_key_value_heads", json!(0)), &["evenly"]);
    assert_fails(with("rope_scaling", json!({ "type": "yarn" }))?.frequencies(), &["`yarn`"]);
    assert_fails(Llama::load(&Config::smol(), &seeded_weights(F32, &Cpu), 9000), &["at most 8192"]);
    Ok(())
}
