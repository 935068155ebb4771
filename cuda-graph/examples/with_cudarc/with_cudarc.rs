//! A cudarc program that decodes tokens with cuBLAS, and the same loop as one graph launch. `Model` knows
//! nothing of graphs, and `Decoder` is all that is added.
//!
//! `cargo run --release --example with_cudarc` needs a GPU, and cuBLAS where the loader finds it.
#![allow(unsafe_code)]

use std::{
    process::ExitCode,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use cuda_graph::{
    CallbackResult as Outcome, CaptureOptions, ConstPtr, Context, Custody::Borrowed, DeviceBuffer,
    DevicePtr, Grid, Kernel, Output, Parameter, Replay, Stream, Transfer,
};
use cudarc::{
    cublas::{CudaBlas, Gemm, GemmConfig, sys as cublas},
    driver::{
        CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr as _, LaunchConfig,
        PushKernelArg,
    },
    nvrtc::Ptx,
};

const BATCH: usize = 8;
const HIDDEN: usize = 256;
const VOCABULARY: usize = 1024;
const MAX_STEPS: u32 = 256;
const TOKENS: usize = BATCH * (1 + MAX_STEPS as usize);
const WORKSPACE_BYTES: usize = 32 << 20;

const EACH_ELEMENT: LaunchConfig = LaunchConfig {
    grid_dim: (BATCH as u32, 1, 1),
    block_dim: (HIDDEN as u32, 1, 1),
    shared_mem_bytes: 0,
};
const EACH_SEQUENCE: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (32, BATCH as u32, 1), shared_mem_bytes: 0 };

struct Request {
    /// A token for each sequence.
    prompt: Arc<CudaSlice<u32>>,
    stop: u32,
}

/// Its buffers are never replaced, so whoever keeps it alive keeps them valid.
struct Model {
    stream: Arc<CudaStream>,
    blas: CudaBlas,
    _workspace: CudaSlice<u8>,
    /// `begin`, `embed`, `activate` and `pick`.
    kernels: [CudaFunction; 4],
    table: CudaSlice<f32>,
    mixer: CudaSlice<f32>,
    head: CudaSlice<f32>,
    state: CudaSlice<f32>,
    mixed: CudaSlice<f32>,
    logits: CudaSlice<f32>,
    tokens: CudaSlice<u32>,
    /// The number of steps so far, and whether there is another.
    cursor: CudaSlice<u32>,
}

/// For `rows` outputs of each sequence.
fn product(rows: usize) -> GemmConfig<f32> {
    let (plain, m, n, k) =
        (cublas::cublasOperation_t::CUBLAS_OP_N, rows as i32, BATCH as i32, HIDDEN as i32);
    GemmConfig {
        transa: plain,
        transb: plain,
        m,
        n,
        k,
        alpha: 1.0,
        lda: m,
        ldb: k,
        beta: 0.0,
        ldc: m,
    }
}

impl Model {
    fn new(stream: &Arc<CudaStream>) -> Outcome<Self> {
        let module = stream.context().load_module(Ptx::from_src(include_str!("decode.ptx")))?;
        let [begin, embed, activate, pick] =
            ["begin", "embed", "activate", "pick"].map(|name| module.load_function(name));
        let mut seed = 1u32;
        let mut weights = |len| {
            let mut next = || {
                seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                (seed >> 8) as f32 / (1 << 24) as f32 - 0.5
            };
            stream.clone_htod(&Vec::from_iter((0..len).map(|_| next())))
        };

        // With a workspace of its own cuBLAS allocates nothing, so its kernels can be in a loop with no `KernelCatalog`.
        let (blas, workspace) =
            (CudaBlas::new(stream.clone())?, stream.alloc_zeros::<u8>(WORKSPACE_BYTES)?);
        let start = workspace.device_ptr(stream).0 as _;
        // SAFETY: the workspace has that size, and is dropped after the handle.
        unsafe { cublas::cublasSetWorkspace_v2(*blas.handle(), start, WORKSPACE_BYTES) }
            .result()?;
        Ok(Self {
            stream: stream.clone(),
            blas,
            _workspace: workspace,
            kernels: [begin?, embed?, activate?, pick?],
            table: weights(VOCABULARY * HIDDEN)?,
            mixer: weights(HIDDEN * HIDDEN)?,
            head: weights(VOCABULARY * HIDDEN)?,
            state: stream.alloc_zeros(BATCH * HIDDEN)?,
            mixed: stream.alloc_zeros(BATCH * HIDDEN)?,
            logits: stream.alloc_zeros(BATCH * VOCABULARY)?,
            tokens: stream.alloc_zeros(TOKENS)?,
            cursor: stream.alloc_zeros(2)?,
        })
    }

    /// From the last tokens to the logits of the next.
    fn forward(&mut self) -> Outcome {
        let Self { stream, blas, kernels: [_, embed, activate, _], state, mixed, .. } = self;
        // SAFETY: the buffers have the sizes that the kernels and the products use.
        unsafe {
            let mut launch = stream.launch_builder(embed);
            launch
                .arg(&mut *state)
                .arg(&self.table)
                .arg(&self.tokens)
                .arg(&self.cursor)
                .launch(EACH_ELEMENT)?;
            blas.gemm(product(HIDDEN), &self.mixer, state, mixed)?;
            stream.launch_builder(activate).arg(&mut *state).arg(&*mixed).launch(EACH_ELEMENT)?;
            Ok(blas.gemm(product(VOCABULARY), &self.head, state, &mut self.logits)?)
        }
    }

    /// The host launches each kernel, and reads the cursor after each step.
    fn decode(&mut self, Request { prompt, stop }: &Request) -> Outcome<Vec<u32>> {
        let (stream, [begin, .., pick]) = (self.stream.clone(), self.kernels.clone());
        let mut launch = stream.launch_builder(&begin);
        launch.arg(&mut self.state).arg(&mut self.tokens).arg(&mut self.cursor).arg(&**prompt);
        // SAFETY: as in `forward`.
        unsafe { launch.launch(EACH_ELEMENT) }?;
        loop {
            self.forward()?;
            let mut launch = stream.launch_builder(&pick);
            launch.arg(&mut self.tokens).arg(&mut self.cursor).arg(&self.logits);
            // SAFETY: as in `forward`, and there is room for that many steps.
            unsafe {
                launch.arg(&(VOCABULARY as u32)).arg(stop).arg(&MAX_STEPS).launch(EACH_SEQUENCE)
            }?;
            if let [steps, 0] = stream.clone_dtoh(&self.cursor)?[..] {
                return Ok(stream.clone_dtoh(&self.tokens.slice(..BATCH * (1 + steps as usize)))?);
            }
        }
    }
}

/// `slice` as a buffer of ours.
///
/// # Safety
/// `owner` keeps it alive, and the buffer is used only on the slice's stream.
unsafe fn borrow<T: cuda_graph::Pod>(
    context: &Context,
    slice: &CudaSlice<T>,
    owner: impl Send + 'static,
) -> cuda_graph::Result<DeviceBuffer<T>> {
    let address = slice.device_ptr(slice.stream()).0;
    // SAFETY: the caller's promise.
    unsafe { DeviceBuffer::from_raw(context, address, slice.len(), Borrowed(owner)) }
}

struct Decoder {
    stream: Stream,
    replay: Replay,
    prompt: Parameter<DeviceBuffer<u32>>,
    stop: Parameter<u32>,
    tokens: Output<u32>,
    cursor: Output<u32>,
}

impl Decoder {
    fn new(context: &Context, shared: &Arc<Mutex<Model>>) -> Outcome<Self> {
        type Begin = (DevicePtr<f32>, DevicePtr<u32>, DevicePtr<u32>, ConstPtr<u32>);
        type Pick = (DevicePtr<u32>, DevicePtr<u32>, ConstPtr<f32>, u32, u32, u32);
        let model = shared.lock().expect("nothing has panicked");
        let ([begin, .., pick], owner) = (&model.kernels, || shared.clone());
        // SAFETY: the model keeps all of these alive, and everything runs on its stream.
        let (stream, begin, pick, state, logits, tokens, cursor) = unsafe {
            (
                Stream::from_raw(context, model.stream.cu_stream().cast(), Borrowed(owner()))?,
                Kernel::<Begin>::from_raw(context, begin.cu_function().cast(), Borrowed(owner()))?,
                Kernel::<Pick>::from_raw(context, pick.cu_function().cast(), Borrowed(owner()))?,
                borrow(context, &model.state, owner())?,
                borrow(context, &model.logits, owner())?,
                borrow(context, &model.tokens, owner())?,
                borrow(context, &model.cursor, owner())?,
            )
        };
        drop(model);

        let mut plan = Replay::builder(context);
        let prompt = plan.parameter("prompt", DeviceBuffer::<u32>::zeroed(context, BATCH)?);
        let stop = plan.parameter("stop", 0u32);
        let (tokens_out, cursor_out) = (plan.output("tokens", TOKENS), plan.output("cursor", 2));
        let replay = plan.program(|p| {
            let (to, at) = (tokens.clone(), cursor.clone());
            p.add(move |v| {
                let args = (&state, &to, &at, v.get(prompt)?);
                // SAFETY: it is the launch of `Model::decode`.
                Ok(unsafe { begin.launch(Grid::new(BATCH as u32, HIDDEN as u32), args) })
            })?;
            p.do_while(&cursor.slice(1..)?, |p| {
                let (model, to, at) = (shared.clone(), tokens.clone(), cursor.clone());
                p.capture_with("forward", CaptureOptions::new().on(&stream), move |capture, _| {
                    let forward = || model.lock().expect("nothing has panicked").forward();
                    // SAFETY: the step uses only the model, which is kept.
                    unsafe {
                        capture.foreign(|work| {
                            work.keep(model.clone());
                            forward()
                        })
                    }?;
                    Ok(())
                })?;
                p.add(move |v| {
                    let args = (&to, &at, &logits, VOCABULARY as u32, *v.get(stop)?, MAX_STEPS);
                    // SAFETY: as above, with any token for a stop.
                    Ok(unsafe { pick.launch(Grid::new(1, EACH_SEQUENCE.block_dim), args) })
                })
            })?;
            p.add(move |v| Transfer::new(&tokens, v.output(tokens_out)?))?;
            p.add(move |v| Transfer::new(&cursor, v.output(cursor_out)?))
        })?;
        Ok(Self { stream, replay, prompt, stop, tokens: tokens_out, cursor: cursor_out })
    }

    fn decode(&mut self, Request { prompt, stop }: &Request) -> Outcome<Vec<u32>> {
        // SAFETY: the clone keeps the prompt alive, whose tokens are in the vocabulary. Any can be a stop.
        unsafe {
            let prompt = borrow(self.stream.context(), prompt, prompt.clone())?;
            self.replay.rebind().swap(self.prompt, &prompt).set(self.stop, *stop).apply()?;
        }
        let outputs = self.replay.launch_with_outputs(&self.stream)?.wait()?;
        let steps = outputs.read(self.cursor)?[0] as usize;
        Ok(outputs.read(self.tokens)?[..BATCH * (1 + steps)].to_vec())
    }
}

/// The tokens, and the middle time of nine runs.
fn timed(mut decode: impl FnMut() -> Outcome<Vec<u32>>) -> Outcome<(Vec<u32>, Duration)> {
    let tokens = decode()?;
    let mut times = [Duration::ZERO; 9];
    for time in &mut times {
        let start = Instant::now();
        decode()?;
        *time = start.elapsed();
    }
    times.sort_unstable();
    Ok((tokens, times[4]))
}

fn run() -> Outcome {
    // Both open the device's primary context. Ours is first because it has an error for a missing driver.
    let (context, device) = (Context::new(0)?, CudaContext::new(0)?);
    println!("running on the GPU: {}", context.device_name()?);
    // SAFETY: there is one stream. This must come before any buffer that a capture uses.
    unsafe { device.disable_event_tracking() };
    let stream = device.new_stream()?;
    let model = Arc::new(Mutex::new(Model::new(&stream)?));
    let mut decoder = Decoder::new(&context, &model)?;

    println!("{:>5}{:>7}{:>12}{:>12}", "stop", "steps", "eager (ms)", "graph (ms)");
    for (first, stop_at) in [(0, 40), (100, 150), (200, MAX_STEPS as usize)] {
        let prompt = Arc::new(stream.clone_htod(&Vec::from_iter((first..).take(BATCH)))?);
        let decode_eagerly =
            |request: &Request| model.lock().expect("nothing has panicked").decode(request);
        // The model is random, so the stop is a token that it is known to give by that step.
        let mut request = Request { prompt, stop: u32::MAX };
        request.stop = decode_eagerly(&request)?[BATCH * stop_at];

        let (expected, eager) = timed(|| decode_eagerly(&request))?;
        let (tokens, graph) = timed(|| decoder.decode(&request))?;
        if tokens != expected {
            return Err("the graph's tokens differ from the eager ones".into());
        }
        let [eager, graph] = [eager, graph].map(|time| time.as_secs_f64() * 1e3);
        println!("{:>5}{:>7}{eager:>12.2}{graph:>12.2}", request.stop, tokens.len() / BATCH - 1);
    }
    println!("ok: the same tokens both ways");
    Ok(())
}

fn main() -> ExitCode {
    let outcome = run().inspect_err(|error| eprintln!("error: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
