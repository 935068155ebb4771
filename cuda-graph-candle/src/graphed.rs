//! A closure over tensors that runs as a graph.

use std::fmt;

use candle_core::{Device, Result, Tensor, bail};

#[cfg(feature = "cuda")]
use crate::cuda::Replays;
use crate::{
    journal,
    step::Step,
    tensors::{self, Tensors},
};

/// A step of a model, which runs as one graph launch. The step is a closure that takes and gives
/// [`Tensors`].
///
/// The first call with each shape and type of input warms the step up, captures it and optimizes
/// the graph. Later calls copy their input in, launch, and copy the output out. They do not wait
/// for the device, so the host can queue several steps before it reads their results.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use cuda_graph_candle::Graphed;
/// # let device = Device::cuda_if_available(0)?;
/// let total = Tensor::zeros(2, DType::F32, &device)?;
/// let mut add = Graphed::builder(&device).state([total.clone()]).build(move |x: &Tensor| {
///     total.slice_set(&(&total + x)?, 0, 0)?;
///     Ok((total.clone(), total.sum_all()?))
/// })?;
/// let x = Tensor::new(&[1f32, 2.], &device)?;
/// let ((first, _), (_, sum)) = (add.run(&x)?, add.run(&x)?);
/// assert_eq!((first.to_vec1::<f32>()?, sum.to_scalar::<f32>()?), (vec![1., 2.], 6.));
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors in place of wrong results
/// A replay does not run the closure, so whatever that reads on the host is fixed by the capture.
/// To find such values, [some calls](GraphedBuilder::checked_calls) also run eagerly. The bits of
/// the outputs, of the declared state and of a cache's new rows must then equal the replay's.
///
/// | A step is refused if it | Remedy |
/// |---|---|
/// | uses a position or a scalar that the host changes, or `rand` | Take positions from a [`KvCache`](crate::KvCache), and pass other values as input tensors. |
/// | reads a tensor on the host, as `to_scalar` does | Return the tensor, and read it after [`run`](Self::run). |
/// | replaces a tensor that it keeps, as a cache with `cat` does | Use a `KvCache`, or write the tensor in place and declare it as [state](GraphedBuilder::state). |
/// | uploads data that changes, or more than 4 KiB | Make the tensor before, or pass it as an input. |
///
/// Each of these refusals is final for that `Graphed`. A step that goes past the end of its cache
/// gets an error too, but can go on once the cache is truncated.
///
/// # Threads
/// Other threads can use the device while a step builds or runs, since candle gives each thread a
/// stream of its own. Eager candle does not order those streams, but `run` does: a call follows the
/// work that any thread has queued on the device before, and all later work follows the call. So
/// its input can come from any thread, and its output can go to any. The calls of all steps on one
/// GPU take turns, so a build or a checked call holds up the others.
///
/// A step cannot keep alive a tensor that another thread takes from it through a lock, so replace
/// such tensors only between calls. If one is dropped during a call, the launch may already use its
/// freed memory. That output is discarded, and the call is repeated with a new graph. A step with
/// declared state gets an error instead, and you must set that state again. A build or a checked
/// call cannot tell such a drop from one by the step itself, and can refuse the step for good.
///
/// # Limits
/// - A replay runs no host code. So only the checked calls see a setting that the closure reads
///   through a lock, a cell or an atomic, or a tensor that is swapped there while something else
///   still holds the old one. Pass such a value as an input, or build a step for each.
/// - A capture takes only the calling thread's work, so the closure must do all its work on that
///   thread.
/// - `run` uses CUDA's legacy default stream, which no capture of a blocking stream survives. So
///   give captures of your own a non-blocking stream.
/// - If another thread uses the default stream during a build, that call of `run` fails and can be
///   repeated. Do not drop a candle device then either, since that waits for the whole context.
/// - As in eager candle, a tensor that is dropped on a thread which has never used its GPU is not
///   freed, and the device's next call reports that.
/// - The optimizer knows candle's PTX kernels and cuBLAS's products. Others, such as the quantized
///   ones, cuDNN's or your own, run in the order of the capture, and can keep the step from being
///   optimized. [`explain`](Self::explain) says whether they have.
pub struct Graphed<I, O> {
    device: Device,
    runner: Runner<I, O>,
    stats: Stats,
}

enum Runner<I, O> {
    Eager(Step<I, O>),
    #[cfg(feature = "cuda")]
    Replayed(Box<Replays<I, O>>),
}

/// What has happened in a [`Graphed`] since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Calls that gave an output.
    pub calls: u64,
    /// Those of them that were compared with an eager run.
    pub checked_calls: u64,
    /// Graphs that were built: one for each shape, and another after an eviction or a replaced
    /// tensor.
    pub builds: u64,
    /// Those of them that were imported, and so optimized. The others run as they were captured,
    /// and [`Graphed::explain`] says why.
    pub imported: u64,
}

impl Graphed<(), ()> {
    /// Begins a step on `device`, such as that of `Device::new_cuda` or
    /// `Device::cuda_if_available`.
    pub fn builder(device: &Device) -> GraphedBuilder {
        let options = Options { checked_calls: 3, shapes: 64, bytes: 4 << 30 };
        GraphedBuilder { device: device.clone(), state: Vec::new(), options }
    }
}

impl<I: Tensors, O: Tensors> Graphed<I, O> {
    /// Runs the step. The output is made of ordinary tensors, which no later call changes. They
    /// carry no gradients.
    ///
    /// You can replace a weight between calls: once the old tensor has been dropped, the graph is
    /// built again.
    ///
    /// # Errors
    /// The closure's own errors are passed on. An input on another device is an error too, and so
    /// is a full [`KvCache`](crate::KvCache). After any of these, the declared state and the caches
    /// are as before the call.
    ///
    /// A step that [cannot be replayed](Self#errors-in-place-of-wrong-results) gets an error with
    /// the cause and its remedy, from this call and every later one. Its state and caches are
    /// restored too, and its closure is dropped. If the closure has stored a tensor of its own
    /// making elsewhere, do not use that tensor: one that was made in a capture has no memory.
    pub fn run(&mut self, input: &I) -> Result<O> {
        expect_outside_a_step()?;
        tensors::expect_on(&self.device, "input", input)?;
        let output = match &mut self.runner {
            Runner::Eager(step) => step.attempt(|undo| step.run_eagerly(input, undo)),
            #[cfg(feature = "cuda")]
            Runner::Replayed(replays) => replays.run(input, &mut self.stats),
        }?;
        self.stats.calls += 1;
        Ok(output)
    }

    /// The counts of calls and builds.
    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// Says how the latest call ran: whether its graph was imported, and what the optimizer made of
    /// it. The text is for people, and can change.
    pub fn explain(&mut self) -> Result<String> {
        expect_outside_a_step()?;
        match &mut self.runner {
            Runner::Eager(_) => Ok(format!("the step runs eagerly on {:?}", self.device)),
            #[cfg(feature = "cuda")]
            Runner::Replayed(replays) => replays.explain(),
        }
    }
}

fn expect_outside_a_step() -> Result<()> {
    if journal::is_open() {
        bail!("cannot use a `Graphed` within the step of another; call its model directly there");
    }
    Ok(())
}

impl<I, O> fmt::Debug for Graphed<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut graphed = f.debug_struct("Graphed");
        graphed.field("device", &self.device).field("stats", &self.stats).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub checked_calls: usize,
    pub shapes: usize,
    pub bytes: usize,
}

/// The options of a [`Graphed`].
#[derive(Debug)]
#[must_use]
pub struct GraphedBuilder {
    device: Device,
    state: Vec<Tensor>,
    options: Options,
}

impl GraphedBuilder {
    /// Declares contiguous tensors that the step writes in place. They are restored after a
    /// warm-up, between the two runs of a checked call, and after an error. A
    /// [`KvCache`](crate::KvCache) needs no declaring.
    pub fn state(mut self, tensors: impl IntoIterator<Item = Tensor>) -> Self {
        self.state.extend(tensors);
        self
    }

    /// Sets how many calls of each new graph are compared with an eager run. The default is 3. Each
    /// such call waits for the device.
    ///
    /// The first call after eager code has advanced the step's [`KvCache`](crate::KvCache), as a
    /// prompt does, is compared too, because servers change their settings between requests.
    ///
    /// Zero turns all these checks off. That is for a step whose kernels are not reproducible to
    /// the bit.
    pub fn checked_calls(mut self, calls: usize) -> Self {
        self.options.checked_calls = calls;
        self
    }

    /// Sets how many `shapes` keep their graphs, and how many `bytes` those can take with their
    /// inputs, their outputs and the temporaries that they share. The defaults are 64 and 4 GiB.
    /// The graphs that were used longest ago make room, and the newest always stays.
    pub fn budget(mut self, shapes: usize, bytes: usize) -> Self {
        (self.options.shapes, self.options.bytes) = (shapes, bytes);
        self
    }

    /// Takes the step, which owns or shares all tensors that it uses. It does not run yet.
    ///
    /// A replay does not run the closure. So it is a `Fn`, and cannot keep a count or a position of
    /// its own:
    ///
    /// ```compile_fail,E0594
    /// # use candle_core::{Device, Tensor};
    /// let mut calls = 0;
    /// cuda_graph_candle::Graphed::builder(&Device::Cpu).build(move |x: &Tensor| {
    ///     calls += 1;
    ///     if calls < 100 { x.relu() } else { x.neg() }
    /// });
    /// ```
    ///
    /// Do not give it a setting through a lock or an atomic either, which only the [checked
    /// calls](Self::checked_calls) read. Pass that as an input tensor, or build another step.
    ///
    /// # Errors
    /// A device from `Device::new_cuda_with_stream` is refused, since its threads share one stream
    /// and a capture would take the work of them all. So is state that is on another device or is
    /// not contiguous.
    pub fn build<I: Tensors, O: Tensors>(
        self,
        step: impl Fn(&I) -> Result<O> + Send + 'static,
    ) -> Result<Graphed<I, O>> {
        let step = Step::new(self.device.clone(), self.state, Box::new(step))?;
        let runner = match &self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                Runner::Replayed(Box::new(Replays::new(device, step, self.options)?))
            }
            _ => Runner::Eager(step),
        };
        Ok(Graphed { device: self.device, runner, stats: Stats::default() })
    }
}
