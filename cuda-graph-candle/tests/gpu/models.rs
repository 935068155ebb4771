//! Whole models against their eager runs.

use std::collections::HashSet;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Conv2dConfig, ops};
use cuda_graph_candle::Graphed;

use crate::{
    assert_fails, floats, gpu,
    model::{Config, Llama, seeded_weights},
};

/// `count` tokens after `prompt`. The host reads none until all are queued.
fn decode(
    device: &Device,
    prompt: &[u32],
    count: usize,
    mut step: impl FnMut(&Tensor) -> Result<Tensor>,
) -> Result<Vec<u32>> {
    let mut tokens = vec![Tensor::new(prompt, device)?];
    for last in 0..count {
        tokens.push(step(&tokens[last])?);
    }
    Tensor::cat(&tokens[1..], 0)?.to_vec1()
}

fn full_size_llama_gives_the_eager_tokens(dtype: DType) -> Result<()> {
    let device = gpu();
    let model = Llama::load(&Config::smol(), &seeded_weights(dtype, &device), 256)?;
    let cache = model.cache()?;
    let expected = decode(&device, &[1], 128, |token| model.next_token(token, &cache))?;
    assert!(HashSet::<&u32>::from_iter(&expected).len() > 64, "too few tokens: {expected:?}");

    let kept = cache.clone();
    let mut step = Graphed::builder(&device).build(move |token| model.next_token(token, &kept))?;
    for _ in 0..2 {
        cache.reset()?;
        assert_eq!(decode(&device, &[1], 128, |token| step.run(token))?, expected);
        assert_eq!(cache.len(), 128);
    }
    let stats = step.stats();
    assert_eq!(
        (stats.builds, stats.imported, stats.checked_calls),
        (1, 1, 3),
        "{}",
        step.explain()?
    );
    Ok(())
}

#[test]
fn a_full_size_llama_gives_the_eager_tokens_in_bf16() -> Result<()> {
    full_size_llama_gives_the_eager_tokens(DType::BF16)
}

#[test]
fn a_full_size_llama_gives_the_eager_tokens_in_f32() -> Result<()> {
    full_size_llama_gives_the_eager_tokens(DType::F32)
}

#[test]
fn a_replayed_prefill_and_its_steps_fill_the_cache_and_stop_at_its_end() -> Result<()> {
    let (device, mut config) = (gpu(), Config::smol());
    (config.num_hidden_layers, config.vocab_size) = (2, 1000);
    let model = Llama::load(&config, &seeded_weights(DType::BF16, &device), 16)?;
    let (cache, prompt) = (model.cache()?, [3, 1, 4, 1, 5]);
    let expected = decode(&device, &prompt, 12, |tokens| model.next_token(tokens, &cache))?;

    let kept = cache.clone();
    let mut step =
        Graphed::builder(&device).build(move |tokens| model.next_token(tokens, &kept))?;
    for _ in 0..5 {
        cache.reset()?;
        assert_eq!(decode(&device, &prompt, 12, |tokens| step.run(tokens))?, expected);
        let last = Tensor::new(&expected[10..11], &device)?;
        assert_fails(step.run(&last), &["past the end", "16 of 16"]);
        cache.truncate(15)?;
        assert_eq!(step.run(&last)?.to_vec1::<u32>()?, expected[11..]);
    }
    assert_eq!((step.stats().builds, step.stats().imported), (2, 2), "{}", step.explain()?);
    Ok(())
}

/// Two convolutions, of which the second has a residual connection, and a classifier.
fn convolutional(device: &Device) -> Result<impl Fn(&Tensor) -> Result<(Tensor, Tensor)> + use<>> {
    let weights = seeded_weights(DType::F32, device);
    let same = Conv2dConfig { padding: 1, ..Default::default() };
    let first = candle_nn::conv2d(3, 8, 3, same, weights.pp("first"))?;
    let second = candle_nn::conv2d(8, 8, 3, same, weights.pp("second"))?;
    let classifier = candle_nn::linear(8 * 8 * 8, 10, weights.pp("classifier"))?;
    Ok(move |images: &Tensor| {
        let x = first.forward(images)?.relu()?.max_pool2d(2)?;
        let features = (second.forward(&x)?.gelu()? + x)?;
        let logits = classifier.forward(&features.flatten_from(1)?)?;
        Ok((ops::softmax_last_dim(&logits)?, features.mean((2, 3))?))
    })
}

#[test]
fn a_convolutional_model_matches_its_eager_run_as_batch_sizes_change() -> Result<()> {
    let device = gpu();
    let (eager, images) = (convolutional(&device)?, seeded_weights(DType::F32, &device));
    for (shapes, builds) in [(64, 4), (2, 20)] {
        let builder = Graphed::builder(&device).budget(shapes, 1 << 30);
        let mut step = builder.build(convolutional(&device)?)?;
        let mut held = Vec::new();
        for (call, batch) in [1, 4, 32, 7].repeat(5).into_iter().enumerate() {
            let input = (images.get((batch, 3, 16, 16), &format!("images {call}"))? * 30.)?;
            held.push((step.run(&input)?, input));
        }
        let (stats, explained) = (step.stats(), step.explain()?);
        drop(step);
        for ((classes, features), input) in held {
            let expected = eager(&input)?;
            assert_eq!(floats(&classes)?, floats(&expected.0)?);
            assert_eq!(floats(&features)?, floats(&expected.1)?);
        }
        assert_eq!((stats.builds, stats.imported), (builds, builds), "{explained}");
    }
    Ok(())
}
