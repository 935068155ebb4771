//! A candle device as `cuda-graph` sees it, and the turns that the steps of a GPU take.
//!
//! candle gives each thread a stream of its own, so a capture takes no other thread's work. Those
//! streams all wait for the default stream, and it waits for them. Graphs are launched there.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, Weak};

use candle_core::{CudaDevice, Error, Result, bail};
use cuda_graph::{
    Context,
    Custody::Borrowed,
    Event, HostCall, Stream,
    blocks::KernelCatalog,
    sys::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD},
};

use super::catalog;
use crate::step::lock;

/// What the steps of one candle device share.
pub(super) struct Gpu {
    /// It owns the modules and the cuBLAS handle that graphs use.
    pub device: Arc<CudaDevice>,
    pub default_stream: Stream,
    pub catalog: KernelCatalog,
    barrier: Event,
    /// Held to use the default stream, which would spoil another step's capture. All devices of a
    /// GPU have the same.
    turn: Arc<Mutex<()>>,
}

static GPUS: Mutex<Vec<Weak<Gpu>>> = Mutex::new(Vec::new());

fn expect_capturable(device: &CudaDevice) -> Result<()> {
    let stream = device.cuda_stream();
    if stream.cu_stream().cast() != CU_STREAM_PER_THREAD {
        bail!(
            "cannot replay a step on {device:?}, whose threads share one stream, so that a capture would take the work \
             of them all; open a device with `Device::new_cuda`, and load the model on that"
        );
    }
    if stream.context().is_managing_stream_synchronization() {
        bail!(
            "cannot replay a step on {device:?}, whose cudarc context has a second stream, and so orders tensors by \
             events that a graph does not record; make that stream from a `CudaContext` of its own"
        );
    }
    Ok(())
}

/// A thread that ends with work queued on its stream needs the driver's thread for callbacks, and
/// deadlocks if it has to start that.
fn start_callback_thread(context: &Context) -> cuda_graph::Result<()> {
    let stream = Stream::non_blocking(context)?;
    stream.submit(HostCall::new(|_| Ok(())))?;
    stream.synchronize()
}

impl Gpu {
    pub fn of(device: &CudaDevice) -> Result<Arc<Self>> {
        expect_capturable(device)?;
        let ordinal = |device: &CudaDevice| device.cuda_stream().context().ordinal();
        let mut gpus = lock(&GPUS);
        gpus.retain(|gpu| gpu.strong_count() > 0);
        let known = || gpus.iter().filter_map(Weak::upgrade);
        if let Some(gpu) = known().find(|gpu| gpu.device.id() == device.id()) {
            return Ok(gpu);
        }
        let sibling = known().find(|gpu| ordinal(&gpu.device) == ordinal(device));
        let open = || {
            let context = Context::new(ordinal(device))?;
            start_callback_thread(&context)?;
            Ok::<_, cuda_graph::Error>(Arc::new(Self {
                device: Arc::new(device.clone()),
                // SAFETY: every context has this stream.
                default_stream: unsafe {
                    Stream::from_raw(&context, CU_STREAM_LEGACY, Borrowed(()))
                }?,
                catalog: catalog::of(device),
                barrier: Event::new(&context)?,
                turn: sibling.map(|gpu| gpu.turn.clone()).unwrap_or_default(),
            }))
        };
        let gpu = open().map_err(Error::wrap)?;
        gpus.push(Arc::downgrade(&gpu));
        Ok(gpu)
    }

    /// The one on which candle puts this thread's work.
    pub fn thread_stream(&self) -> cuda_graph::Result<Stream> {
        let context = self.default_stream.context();
        // SAFETY: every context has this stream, and candle's is the same primary one.
        unsafe { Stream::from_raw(context, CU_STREAM_PER_THREAD, Borrowed(())) }
    }

    /// cudarc keeps the error of a failed drop, and fails its next call with it. Returns whether it
    /// had one.
    pub fn take_drop_error(device: &CudaDevice) -> bool {
        device.cuda_stream().context().check_err().is_err()
    }

    /// What `work` queues runs behind all that any thread has queued before, and ahead of all that
    /// any queues later. So a step's tensors can come from another thread, and be read or dropped
    /// on a third.
    pub fn in_turn<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        expect_capturable(&self.device)?;
        let _turn = lock(&self.turn);
        let barrier = || self.default_stream.record(&self.barrier).map_err(Error::wrap);
        barrier()?;
        let (outcome, after) = (work(), barrier());
        outcome.and_then(|value| after.map(|()| value))
    }
}
