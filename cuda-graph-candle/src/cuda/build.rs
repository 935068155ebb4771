//! Builds the replay for one shape of input, and words what goes wrong in candle's terms.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    sync::{Arc, Mutex, Weak},
};

use candle_core::{CudaDevice, Error, Result, Tensor, bail};
use cuda_graph::{CaptureOptions, ErrorKind, NotImported, Owner, Replay};

use super::gpu::Gpu;
use crate::{
    check::{self, BAKED_IN, KEPT_TENSORS},
    journal::Mode,
    kv_cache::Advance,
    step::{Step, lock},
    tensors::{Signature, Tensors, flatten, overwrite},
};

const REPLACES: &str = "it keeps a tensor that it has made, or drops one that it was given";

/// The tensors at fixed addresses through which a graph takes its input and gives its output.
pub(super) struct Ports<I, O> {
    pub input: I,
    pub output: O,
}

/// What goes with a replay in the cache.
pub(super) struct Built<I, O> {
    pub ports: Arc<Ports<I, O>>,
    pub advances: Vec<Advance>,
    pub checks_left: Cell<usize>,
}

/// Queues the step's work for a capture.
///
/// It owns no tensor, since a replay's owners are dropped on a thread that takes no turns. Launches need none of them
/// kept: candle frees a tensor on the stream, behind the launches that use it.
struct Recorder<I, O> {
    step: Weak<Step<I, O>>,
    ports: Weak<Ports<I, O>>,
    /// That of the latest recording.
    outcome: Mutex<Option<Result<Vec<Advance>>>>,
}

impl<I: Tensors, O: Tensors> Recorder<I, O> {
    fn record(&self, device: &CudaDevice) -> Result<Vec<Advance>> {
        let (Some(step), Some(ports)) = (self.step.upgrade(), self.ports.upgrade()) else {
            bail!("it has been dropped");
        };
        let _uploads = device.enable_cuda_graph_htod_cache();
        let (output, advances) = step.call(Mode::Recording, &ports.input);
        let copied = output.and_then(|output| {
            let [now, before] = [&output, &ports.output].map(Signature::of);
            if now != before {
                bail!("its output was {before} and is now {now}; {BAKED_IN}. {KEPT_TENSORS}");
            }
            let mut pairs = flatten(&ports.output).into_iter().zip(flatten(&output));
            pairs.try_for_each(|(port, tensor)| overwrite(port, tensor))
        });
        // A capture refuses to free what was allocated before it.
        if Gpu::take_drop_error(device) {
            bail!("{REPLACES}. {KEPT_TENSORS}");
        }
        copied.map(|()| advances).map_err(diagnose)
    }
}

/// For an error of a step in a capture, which it did not have in its warm-up. candle's errors are only text.
fn diagnose(error: Error) -> Error {
    let text = error.to_string();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    let cause = if says(&["host/device copies are not", "CUDA_ERROR_STREAM_CAPTURE"]) {
        "it reads a tensor on the host or waits for the device, as `to_scalar`, `to_vec1`, `to_device`, printing \
         and `synchronize` do; return the tensor from the step, and read it after `run`"
            .into()
    } else if says(&["missing cached host data"]) {
        "it uploads host data that differs from run to run, as with `Tensor::new` or `arange` of a position; \
         pass that tensor as an input, or take positions from `KvCache::advance`"
            .into()
    } else if says(&["cannot upload uncached host data"]) {
        "it uploads more than 4 KiB from the host; make that tensor before the step, or pass it as an input".into()
    } else if says(&["param cache miss"]) {
        format!("its tensors have other shapes from run to run; {BAKED_IN}. {KEPT_TENSORS}")
    } else if says(&["CUDA_ERROR_INVALID_VALUE"]) {
        format!(
            "a call failed in its capture, as the next one does when {REPLACES}. {KEPT_TENSORS}"
        )
    } else {
        return error;
    };
    Error::Msg(format!("{cause} (candle says: {})", text.lines().next().unwrap_or_default()))
}

/// A copy that is made as a capture writes it, so that the kernel for that is loaded.
fn port(tensor: &Tensor) -> Result<Tensor> {
    let port = tensor.zeros_like()?;
    overwrite(&port, tensor).map(|()| port)
}

/// Leaves the step's state as it is.
pub(super) fn build<I: Tensors, O: Tensors>(
    gpu: &Gpu,
    step: &Arc<Step<I, O>>,
    input: &I,
    checked_calls: usize,
) -> Result<(Replay, Built<I, O>)> {
    let output = {
        // The capture finds the step's shapes and small constants on the device only if this run leaves them there.
        let _uploads = gpu.device.enable_cuda_graph_htod_cache();
        check::warm_up(step, input, checked_calls > 0)?
    };
    let ports =
        Arc::new(Ports { input: input.map_tensors(port)?, output: output.map_tensors(port)? });
    // cuBLAS can leave its address among the arguments of a later kernel, where it would count as in use.
    drop(output);
    let recorder = Arc::new(Recorder {
        step: Arc::downgrade(step),
        ports: Arc::downgrade(&ports),
        outcome: Mutex::new(None),
    });
    let tensors = flatten(&ports.input).into_iter().chain(flatten(&ports.output));
    let bytes = tensors.map(|tensor| tensor.elem_count() * tensor.dtype().size_in_bytes()).sum();

    let replay = capture(gpu, recorder.clone(), bytes);
    let outcome = lock(&recorder.outcome).take();
    let refuse = |cause: String| {
        let error = step.refuse(cause);
        // The closure may have had tensors from the capture, which cannot be freed.
        Gpu::take_drop_error(&gpu.device);
        error
    };
    let (replay, advances) = match (replay, outcome) {
        (_, Some(Err(error))) => return Err(refuse(error.to_string())),
        (Err(error), _) if error.kind() == ErrorKind::Unowned => {
            return Err(refuse(format!("{REPLACES}. {KEPT_TENSORS} ({error})")));
        }
        (Err(error), _) => return Err(Error::wrap(error)),
        (Ok(replay), Some(Ok(advances))) => (replay, advances),
        (Ok(_), None) => unreachable!("a build records each block"),
    };
    for block in replay.blocks() {
        if let Some(NotImported::Unsteady(difference)) = block.not_imported {
            return Err(refuse(format!("two recordings of it differ ({difference}); {BAKED_IN}")));
        }
    }
    Ok((replay, Built { ports, advances, checks_left: Cell::new(checked_calls) }))
}

/// `port_bytes` count against the cache's budget.
fn capture<I: Tensors, O: Tensors>(
    gpu: &Gpu,
    recorder: Arc<Recorder<I, O>>,
    port_bytes: usize,
) -> cuda_graph::Result<Replay> {
    let (device, catalog) = (gpu.device.clone(), gpu.catalog.clone());
    let ports = Arc::new(());
    let mut plan = Replay::builder(gpu.stream.context());
    plan.capture_with(
        "step",
        CaptureOptions::new().on(&gpu.stream).allow_empty(),
        move |capture, _| {
            let queue = |work: &mut cuda_graph::Foreign| {
                work.kernels(&catalog).keep(device.clone());
                work.keep(Owner::with_bytes(ports.clone(), port_bytes));
                let outcome = recorder.record(&device);
                let failure = outcome.as_ref().err().map(Error::to_string);
                *lock(&recorder.outcome) = Some(outcome);
                failure.map_or(Ok(()), |failure| Err(failure.into()))
            };
            // SAFETY: the work is that of safe calls of candle, whose modules and handles are kept with the device.
            // `Replays` checks before each launch that the tensors still exist, and launches on the stream on which
            // candle frees them. Other steps wait their turn, so nothing else adds to the capture.
            unsafe { capture.foreign(queue) }?;
            Ok(())
        },
        &[],
    );
    plan.build()
}
