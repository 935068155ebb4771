//! A candle device as `cuda-graph` sees it, and the turns that its steps take.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    sync::{Arc, Mutex, Weak},
};

use candle_core::{CudaDevice, Device, Error, Result, bail};
use cuda_graph::{Context, Custody::Borrowed, KernelCatalog, Stream};

use super::catalog;
use crate::step::lock;

/// The default, legacy and per-thread streams have the handles up to this.
const LAST_BUILT_IN_STREAM: usize = 2;

pub(crate) fn open(ordinal: usize) -> Result<Device> {
    let device = Device::new_cuda_with_stream(ordinal)
        .map_err(|error| error.context(format!("cannot open GPU {ordinal}")))?;
    // SAFETY: the device is new and has no tensors. candle allocates, uses and frees them on its one stream, and the
    // replays are launched there too.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    Ok(device)
}

/// What the steps of one candle device share.
pub(crate) struct Gpu {
    /// It owns the modules and the cuBLAS handle that graphs use.
    pub device: Arc<CudaDevice>,
    pub stream: Stream,
    pub catalog: KernelCatalog,
    /// Held to put work on the stream, which another step could be capturing.
    turn: Mutex<()>,
}

static GPUS: Mutex<Vec<Weak<Gpu>>> = Mutex::new(Vec::new());

impl Gpu {
    fn of(device: &CudaDevice) -> Result<Arc<Self>> {
        let theirs = device.cuda_stream();
        let raw = theirs.cu_stream();
        let defect = match raw.addr() {
            ..=LAST_BUILT_IN_STREAM => Some("has no stream of its own"),
            _ => device.is_event_tracking().then_some("has cudarc's event tracking on"),
        };
        if let Some(defect) = defect {
            bail!(
                "cannot capture the work of {device:?}, which {defect}; open the device with \
                 `cuda_graph_candle::device`, and load the model on that"
            );
        }

        let mut gpus = lock(&GPUS);
        gpus.retain(|gpu| gpu.strong_count() > 0);
        let mut known = gpus.iter().filter_map(Weak::upgrade);
        if let Some(gpu) = known.find(|gpu| gpu.device.id() == device.id()) {
            return Ok(gpu);
        }
        let context = Context::new(theirs.context().ordinal()).map_err(Error::wrap)?;
        // SAFETY: candle's streams belong to the device's primary context, and the owner keeps this one alive.
        let stream = unsafe { Stream::from_raw(&context, raw.cast(), Borrowed(theirs)) };
        let gpu = Arc::new(Self {
            device: Arc::new(device.clone()),
            stream: stream.map_err(Error::wrap)?,
            catalog: catalog::of(device),
            turn: Mutex::new(()),
        });
        gpus.push(Arc::downgrade(&gpu));
        Ok(gpu)
    }

    /// cudarc keeps the error of a failed drop, and fails its next call with it. Returns whether it had one.
    pub fn take_drop_error(device: &CudaDevice) -> bool {
        device.cuda_stream().context().check_err().is_err()
    }

    /// A thread that has a turn takes no other. It gets here again when a closure owns a `Graphed` and drops it.
    fn in_turn<T>(&self, work: impl FnOnce() -> T) -> T {
        thread_local! {
            static HAS_TURN: Cell<bool> = const { Cell::new(false) };
        }
        struct End;
        impl Drop for End {
            fn drop(&mut self) {
                HAS_TURN.set(false);
            }
        }
        let _turn = (!HAS_TURN.replace(true)).then(|| (End, lock(&self.turn)));
        work()
    }
}

/// A value with tensors, which is used and dropped only while no other step has their device.
pub(crate) struct InTurns<T> {
    gpu: Arc<Gpu>,
    /// Taken by the drop.
    value: Option<T>,
}

impl<T> InTurns<T> {
    pub fn new(device: &CudaDevice, value: T) -> Result<Self> {
        Ok(Self { gpu: Gpu::of(device)?, value: Some(value) })
    }

    pub fn in_turn<R>(&mut self, work: impl FnOnce(&Gpu, &mut T) -> R) -> R {
        let value = self.value.as_mut().expect("only the drop takes the value");
        self.gpu.in_turn(|| work(&self.gpu, value))
    }
}

impl<T> Drop for InTurns<T> {
    fn drop(&mut self) {
        self.gpu.in_turn(|| self.value = None);
    }
}
