//! Builds the replay for one shape of input, and words what goes wrong in candle's terms.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    sync::{Arc, Mutex, Weak},
};

use candle_core::{
    CudaDevice, Error, Result, Tensor, bail,
    cuda::cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED,
};
use cuda_graph::{CaptureOptions, ErrorKind, Owner, Replay, blocks::NotImported};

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
    /// The [prompts](Advance::prompts) that its caches had had at the latest check.
    pub checked_prompts: Cell<usize>,
}

/// Queues the step's work for a capture.
///
/// It owns no tensor, so that those go as soon as the step does. Launches need none of them kept:
/// candle frees a tensor on a stream that waits for the launches before.
struct Recorder<I, O> {
    step: Weak<Step<I, O>>,
    ports: Weak<Ports<I, O>>,
    /// That of the latest recording.
    outcome: Mutex<Option<Outcome>>,
}

enum Outcome {
    Recorded(Vec<Advance>),
    /// The step cannot be replayed.
    Refused(Error),
    /// The driver has ended the capture for a call that may have been another thread's.
    Spoiled,
}

impl<I: Tensors, O: Tensors> Recorder<I, O> {
    fn record(&self, device: &CudaDevice) -> Outcome {
        let (Some(step), Some(ports)) = (self.step.upgrade(), self.ports.upgrade()) else {
            return Outcome::Refused(Error::msg("it has been dropped"));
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
        let has_dropped = Gpu::take_drop_error(device);
        let status = device.cuda_stream().capture_status();
        match copied {
            Err(error) if says(&error, &WAITS) => Outcome::Refused(diagnose(error)),
            _ if status == Ok(CU_STREAM_CAPTURE_STATUS_INVALIDATED) => Outcome::Spoiled,
            _ if has_dropped => Outcome::Refused(Error::msg(format!("{REPLACES}. {KEPT_TENSORS}"))),
            Err(error) => Outcome::Refused(diagnose(error)),
            Ok(()) => Outcome::Recorded(advances),
        }
    }
}

/// What the error says of a step that waits for the device in a capture.
const WAITS: [&str; 2] = ["host/device copies are not", "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"];

/// candle's errors are only text.
fn says(error: &Error, phrases: &[&str]) -> bool {
    let text = error.to_string();
    phrases.iter().any(|phrase| text.contains(phrase))
}

/// For an error of a step in a capture, which it did not have in its warm-up.
fn diagnose(error: Error) -> Error {
    let says = |phrases: &[&str]| says(&error, phrases);
    let cause = if says(&WAITS) {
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
    let text = error.to_string();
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
        // The capture finds the step's shapes and small constants on the device only if this run
        // leaves them there.
        let _uploads = gpu.device.enable_cuda_graph_htod_cache();
        check::warm_up(step, input, checked_calls > 0)?
    };
    let ports =
        Arc::new(Ports { input: input.map_tensors(port)?, output: output.map_tensors(port)? });
    // cuBLAS can leave its address among the arguments of a later kernel, where it would count as
    // in use.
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
        (_, Some(Outcome::Refused(error))) => return Err(refuse(error.to_string())),
        (_, Some(Outcome::Spoiled)) => bail!(
            "cannot capture the step: the step or another thread has meanwhile used CUDA's legacy default stream or \
             waited for the whole GPU, as the drop of a device does; keep such work out of the way, and call `run` again"
        ),
        (Err(error), _) if error.kind() == ErrorKind::Unowned => {
            return Err(refuse(format!("{REPLACES}. {KEPT_TENSORS} ({error})")));
        }
        (Err(error), _) => return Err(Error::wrap(error)),
        (Ok(replay), Some(Outcome::Recorded(advances))) => (replay, advances),
        (Ok(_), None) => unreachable!("a build records each block"),
    };
    for block in replay.blocks() {
        if let Some(NotImported::Unsteady(difference)) = block.not_imported {
            return Err(refuse(format!("two recordings of it differ ({difference}); {BAKED_IN}")));
        }
    }
    let (checks_left, checked_prompts) = (Cell::new(checked_calls), Cell::new(0));
    Ok((replay, Built { ports, advances, checks_left, checked_prompts }))
}

/// `port_bytes` count against the cache's budget.
fn capture<I: Tensors, O: Tensors>(
    gpu: &Gpu,
    recorder: Arc<Recorder<I, O>>,
    port_bytes: usize,
) -> cuda_graph::Result<Replay> {
    let (device, catalog) = (gpu.device.clone(), gpu.catalog.clone());
    let ports = Arc::new(());
    let mut plan = Replay::builder(gpu.default_stream.context());
    plan.capture_with(
        "step",
        CaptureOptions::new().on(&gpu.thread_stream()?).allow_empty(),
        move |capture, _| {
            let queue = |work: &mut cuda_graph::Foreign| {
                work.kernels(&catalog).keep(device.clone());
                work.keep(Owner::with_bytes(ports.clone(), port_bytes));
                let outcome = recorder.record(&device);
                let is_recorded = matches!(outcome, Outcome::Recorded(_));
                *lock(&recorder.outcome) = Some(outcome);
                if is_recorded { Ok(()) } else { Err("the step was not recorded".into()) }
            };
            // SAFETY: the work is that of safe calls of candle, whose modules and handles are kept
            // with the device. `Replays` checks around each launch that the tensors still exist,
            // and launches on the default stream, for which candle's frees wait. The captured
            // stream is this thread's, so nothing else adds to it.
            unsafe { capture.foreign(queue) }?;
            Ok(())
        },
        &[],
    );
    plan.build()
}
