//! The replays of one step, by the shape of its input.

use std::sync::Arc;

use candle_core::{CudaDevice, Error, Result, bail};
use cuda_graph::{CacheBudget, ErrorKind, Replay, ReplayCache};

use super::{
    build::{Built, build},
    gpu::Gpu,
};
use crate::{
    check::{self, KEPT_TENSORS},
    graphed::{Options, Stats},
    kv_cache::Advance,
    step::Step,
    tensors::{Signature, Tensors, duplicate, flatten, overwrite},
};

pub(crate) struct Replays<I, O> {
    gpu: Arc<Gpu>,
    cache: ReplayCache<Signature, Built<I, O>>,
    step: Arc<Step<I, O>>,
    checked_calls: usize,
    latest: Option<Signature>,
}

impl<I: Tensors, O: Tensors> Replays<I, O> {
    pub fn new(device: &CudaDevice, step: Step<I, O>, options: Options) -> Result<Self> {
        let Options { checked_calls, shapes, bytes } = options;
        let cache = ReplayCache::new(CacheBudget { replays: shapes, bytes });
        Ok(Self { gpu: Gpu::of(device)?, cache, step: Arc::new(step), checked_calls, latest: None })
    }

    pub fn run(&mut self, input: &I, stats: &mut Stats) -> Result<O> {
        let (gpu, signature) = (self.gpu.clone(), Signature::of(input));
        let output = gpu.in_turn(|| self.run_as(&signature, &gpu, input, stats));
        self.latest = Some(signature);
        if output.is_err() && self.step.is_refused() {
            // Each later call then comes to the warm-up, which gives the refusal again.
            self.cache.clear();
        }
        output
    }

    fn run_as(&mut self, key: &Signature, gpu: &Gpu, input: &I, stats: &mut Stats) -> Result<O> {
        let step = &self.step;
        let (builds, mut failure) = (stats.builds, None);
        let found = self.cache.get_or_build(key, || {
            let (replay, built) = build(gpu, step, input, self.checked_calls).map_err(|error| {
                failure = Some(error);
                cuda_graph::Error::other("the build failed")
            })?;
            stats.builds += 1;
            stats.imported += u64::from(replay.blocks().iter().all(|it| it.not_imported.is_none()));
            Ok((replay, built))
        });
        let (replay, built) =
            found.map_err(|error| failure.unwrap_or_else(|| Error::wrap(error)))?;

        let replaces =
            || step.refuse(format_args!("it drops a tensor that it uses. {KEPT_TENSORS}"));
        if !has_its_tensors(replay)? {
            if stats.builds > builds {
                return Err(replaces());
            }
            // The model has replaced a tensor, or the thread has ended whose uploads candle had
            // cached.
            self.cache.remove(key);
            return self.run_as(key, gpu, input, stats);
        }
        // A server changes its settings between requests, each of which begins with a prompt.
        let prompts = Advance::prompts(&built.advances);
        let has_new_prompt = self.checked_calls > 0 && prompts != built.checked_prompts.get();
        if built.checks_left.get() == 0 && !has_new_prompt {
            launch(gpu, replay, built, input)?;
            let output = built.ports.output.map_tensors(duplicate);
            if has_its_tensors(replay)? {
                return output;
            }
            // Another thread has dropped one just now, and perhaps ahead of the launch.
            built.advances.iter().try_for_each(Advance::undo)?;
            if !step.state.is_empty() {
                bail!(
                    "another thread has dropped a tensor of the step during this call, so its declared state may be \
                     wrong; set that again, and replace tensors only between calls"
                );
            }
            return self.run_as(key, gpu, input, stats);
        }

        let output = check::checked_call(step, input, |undo| {
            if !has_its_tensors(replay)? {
                return Err(replaces());
            }
            launch(gpu, replay, built, input)?;
            undo.advances.extend_from_slice(&built.advances);
            built.ports.output.map_tensors(duplicate)
        })?;
        built.checks_left.set(built.checks_left.get().saturating_sub(1));
        built.checked_prompts.set(prompts);
        stats.checked_calls += 1;
        Ok(output)
    }

    pub fn explain(&mut self) -> Result<String> {
        let Some(signature) = &self.latest else { return Ok("the step has not run".into()) };
        let missing = || Err(cuda_graph::Error::other("there is no graph"));
        let Ok((replay, _)) = self.cache.get_or_build(signature, missing) else {
            return Ok(format!("the step has no graph for {signature}"));
        };
        let how = match replay.blocks().into_iter().find_map(|block| block.not_imported) {
            None => "is imported".into(),
            Some(reason) => format!("runs as it was captured: {reason}"),
        };
        Ok(format!("the step for {signature} {how}\n{}", replay.explain().map_err(Error::wrap)?))
    }
}

impl<I, O> Drop for Replays<I, O> {
    /// cudarc frees a tensor in whatever context is current, and this thread may have none.
    fn drop(&mut self) {
        let stream = self.gpu.device.cuda_stream();
        stream.context().record_err(stream.context().bind_to_thread());
    }
}

fn has_its_tensors(replay: &Replay) -> Result<bool> {
    match replay.check_pointers() {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::Unowned => Ok(false),
        Err(error) => Err(Error::wrap(error)),
    }
}

fn launch<I: Tensors, O>(
    gpu: &Gpu,
    replay: &mut Replay,
    built: &Built<I, O>,
    input: &I,
) -> Result<()> {
    Advance::replay(&built.advances, || {
        let mut pairs = flatten(&built.ports.input).into_iter().zip(flatten(input));
        pairs.try_for_each(|(port, tensor)| overwrite(port, tensor))?;
        replay.launch(&gpu.default_stream).map_err(Error::wrap)
    })
}
