//! Continues a prompt greedily with a Llama-family checkpoint, at one graph launch a token.
//!
//! `cargo run --release --features cuda --example llama -- "The capital of France is"`. Without the feature it runs
//! on the CPU.

mod checkpoint;
mod model;

use std::{
    io::{self, Write},
    ops::ControlFlow,
    process::ExitCode,
    time::Instant,
};

use anyhow::{Context, Error, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::Graphed;

use crate::{
    checkpoint::Checkpoint,
    model::{Config, Llama},
};

const USAGE: &str = "usage: llama [OPTION].. PROMPT

  --model FOLDER_OR_HUB_NAME  by default HuggingFaceTB/SmolLM2-135M-Instruct
  --tokens N                  the most tokens to add; by default 128
  --dtype bf16|f16|f32        by default bf16 on a GPU and f32 on the CPU
  --seeded                    seeded weights of the default model's shape, which need no files; the
                              prompt's bytes are its tokens, and new ones are printed as numbers
  --explain                   also print what became of the step";

/// The steps that a GPU is given before the host reads their tokens.
const AHEAD: usize = 8;
/// The most tokens of the prompt in one pass, whose attention scores grow with them.
const PREFILL: usize = 256;

struct Options {
    /// None for seeded weights.
    model: Option<String>,
    tokens: usize,
    dtype: Option<DType>,
    explains: bool,
    prompt: String,
}

impl Options {
    /// Gives `None` for `--help`.
    fn parse(mut args: impl Iterator<Item = String>) -> Result<Option<Self>> {
        let (mut model, mut tokens, mut dtype, mut prompt) = (None, 128, None, None);
        let (mut is_seeded, mut explains) = (false, false);
        while let Some(arg) = args.next() {
            let mut value = || args.next().with_context(|| format!("{arg} takes a value"));
            match arg.as_str() {
                "--help" | "-h" => return Ok(None),
                "--model" => model = Some(value()?),
                "--tokens" => tokens = value()?.parse().context("--tokens takes a number")?,
                "--dtype" => match value()?.parse() {
                    Ok(float @ (DType::BF16 | DType::F16 | DType::F32)) => dtype = Some(float),
                    _ => bail!("--dtype takes bf16, f16 or f32"),
                },
                "--seeded" => is_seeded = true,
                "--explain" => explains = true,
                _ if arg.starts_with("--") => bail!("there is no option {arg}\n\n{USAGE}"),
                _ if prompt.is_some() => bail!("there is more than one prompt; put it in quotes"),
                _ => prompt = Some(arg),
            }
        }
        ensure!(tokens > 0, "--tokens must be at least 1");
        ensure!(!is_seeded || model.is_none(), "give either --seeded or --model");
        let model = (!is_seeded).then(|| model.unwrap_or(checkpoint::DEFAULT.into()));
        let prompt = prompt.with_context(|| format!("there is no prompt\n\n{USAGE}"))?;
        Ok(Some(Self { model, tokens, dtype, explains, prompt }))
    }

    /// Room for the prompt and the new tokens, rounded to what matrix products are fast with.
    fn capacity(&self, config: &Config, prompt: &[u32]) -> Result<usize> {
        ensure!(!prompt.is_empty(), "the prompt has no tokens");
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= config.vocab_size) {
            bail!(
                "the prompt has the token {token}, and the model knows only {}",
                config.vocab_size
            );
        }
        let needed = prompt.len().saturating_add(self.tokens - 1);
        Ok(needed
            .checked_next_multiple_of(64)
            .filter(|&it| it <= config.context())
            .unwrap_or(needed))
    }
}

/// Gives each new token to `emit` until that breaks. Returns a line about the speed.
fn generate(
    model: Llama,
    device: &Device,
    prompt: &[u32],
    options: &Options,
    mut emit: impl FnMut(u32) -> Result<ControlFlow<()>>,
) -> Result<String> {
    let cache = model.cache()?;
    let mut token = None;
    for part in prompt.chunks(PREFILL) {
        token = Some(model.next_token(&Tensor::new(part, device)?, &cache)?);
    }
    let mut token = token.context("the prompt has no tokens")?;
    let mut step = Graphed::builder(device).build(move |token| model.next_token(token, &cache))?;

    // Each token stays on the device as the next step's input, so the host reads one round while the next one runs.
    let ahead = if device.is_cuda() { AHEAD } else { 1 };
    let (mut ready, mut left, mut emitted) = (token.to_vec1::<u32>()?, options.tokens - 1, 0);
    let mut rounds = Vec::new();
    'decode: while !ready.is_empty() {
        let (start, mut queued) = (Instant::now(), Vec::new());
        for _ in 0..ahead.min(left) {
            token = step.run(&token)?;
            queued.push(token.clone());
        }
        left -= queued.len();
        for token in ready.drain(..) {
            if emit(token)?.is_break() {
                break 'decode;
            }
            emitted += 1;
        }
        if !queued.is_empty() {
            ready = Tensor::cat(&queued, 0)?.to_vec1()?;
            rounds.push((ready.len() as f64, start.elapsed().as_secs_f64()));
        }
    }

    let mut report = format!("{emitted} tokens on {:?}", device.location());
    // The first round builds and checks the graph.
    if let [(first, warm_up), steady @ ..] = &rounds[..] {
        let timed = if steady.is_empty() { &rounds[..] } else { steady };
        let (tokens, seconds) = timed.iter().fold((0., 0.), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        report += &format!(", {:.1} tokens a second", tokens / seconds);
        if device.is_cuda() && !steady.is_empty() {
            report +=
                &format!(" after the first {first}, which took {warm_up:.2} s with the build");
        }
    }
    if options.explains {
        report += &format!("\n{}", step.explain()?);
    }
    Ok(report)
}

fn show(text: &str) -> Result<()> {
    let mut out = io::stdout();
    Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush())?)
}

fn with_seeded_weights(options: &Options, dtype: DType, device: &Device) -> Result<String> {
    let (config, prompt) = (Config::smol(), Vec::from_iter(options.prompt.bytes().map(u32::from)));
    let capacity = options.capacity(&config, &prompt)?;
    let model = Llama::load(&config, &model::seeded_weights(dtype, device), capacity)?;
    generate(model, device, &prompt, options, |token| {
        show(&format!("{token} ")).map(ControlFlow::Continue)
    })
}

fn with_checkpoint(name: &str, options: &Options, dtype: DType, device: &Device) -> Result<String> {
    let checkpoint = Checkpoint::open(name)?;
    let config =
        Config::parse(&checkpoint.text("config.json")?).context("cannot use config.json")?;
    let (tokenizer, ends) = (checkpoint.tokenizer()?, checkpoint.end_tokens()?);
    let prompt = tokenizer.encode(options.prompt.as_str(), true).map_err(Error::from_boxed)?;
    let capacity = options.capacity(&config, prompt.get_ids())?;
    let model = Llama::load(&config, &checkpoint.weights(dtype, device)?, capacity)?;

    // This holds text back until its characters are whole. It sees the prompt too, on which a first space depends.
    let mut text = tokenizer.decode_stream(true);
    let mut print = |token| show(&text.step(token).map_err(Error::from_boxed)?.unwrap_or_default());
    prompt.get_ids().iter().try_for_each(|&token| print(token))?;
    generate(model, device, prompt.get_ids(), options, |token| match ends.contains(&token) {
        true => Ok(ControlFlow::Break(())),
        false => print(token).map(ControlFlow::Continue),
    })
}

fn run() -> Result<()> {
    let args = std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned());
    let Some(options) = Options::parse(args)? else { return show(&format!("{USAGE}\n")) };
    let device = Device::cuda_if_available(0)?;
    let dtype = options.dtype.unwrap_or(device.bf16_default_to_f32());
    ensure!(
        device.is_cuda() || dtype != DType::BF16,
        "candle has no bf16 products on the CPU; use f32"
    );
    let report = match &options.model {
        Some(name) => with_checkpoint(name, &options, dtype, &device),
        None => with_seeded_weights(&options, dtype, &device),
    }?;
    show("\n")?;
    eprintln!("{report}");
    Ok(())
}

fn main() -> ExitCode {
    let outcome = run().inspect_err(|error| eprintln!("error: {error:#}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
