//! A simulated CUDA driver, for testing GPU ownership logic without a GPU.
//!
//! It answers the same symbol look-ups as the real driver, so the layers above run on it unchanged.
//! It implements only the calls that they make, and is never more forgiving than the driver. Work
//! really runs, asynchronously, on a thread for each stream. Each [`Sim`] is independent of the
//! others in its process. `docs/simulator.md` in the repository has a whole test of graph code.
//!
//! ```
//! let sim = cuda_sim::Sim::new()?;
//! // `Context::with_driver(sim.driver(), 0)` opens it. Kernels run from their PTX, unless they
//! // are given a body:
//! sim.define_kernel("double", |call| {
//!     let (data, len) = (call.arg::<u64>(0), call.arg::<u32>(1));
//!     let doubled: Vec<f32> = call.read::<f32>(data, len as usize).iter().map(|x| 2.0 * x).collect();
//!     call.write(data, &doubled);
//! });
//! // After the test:
//! assert_eq!(sim.violations(), [""; 0]);
//! assert_eq!(sim.races(), [""; 0]);
//! assert_eq!(sim.live_objects(), [""; 0]);
//! # Ok::<(), cuda_sys::Error>(())
//! ```
#![allow(unsafe_code)]

mod api;
mod call;
mod capture;
mod capturing;
mod conditional;
mod editing;
mod entries;
mod graph;
mod id;
mod image;
mod kernel;
mod memory;
mod objects;
mod ptx;
mod races;
mod run;
mod schedule;
mod state;
mod work;

use std::{fmt, sync::Arc, thread, time::Duration};

use cuda_sys::{CUresult, CUstream, Driver, Error, Version};

pub use crate::kernel::{CompiledKernel, KernelCall};
use crate::{
    kernel::Body,
    state::{Injection, Shared, Trigger},
    work::{Gate, Work},
};

const MULTIPROCESSORS: u32 = 132;

/// What a [`Sim`] poses as.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The driver's version: 13.0 by default.
    pub version: Version,
    /// How many devices there are: 1 by default.
    pub devices: u8,
    /// Whether they can reach each other's memory, as they can by default.
    pub peers: bool,
    /// The major and minor compute capability that each reports: 9.0 by default. A module must be
    /// built for it.
    pub compute_capability: (u8, u8),
    /// Each device's memory in bytes: 1 GiB by default.
    pub device_memory: usize,
    /// Whether the devices have concurrent managed access, as they do by default.
    pub concurrent_managed_access: bool,
    /// Whether they have memory pools and can map memory, as they do by default. A fractional virtual GPU
    /// can do neither.
    pub memory_pools: bool,
    /// Decides the order in which independent nodes of a graph run: 0 by default. Each launch draws a new
    /// one, and an executable's launches draw the same ones whenever the seed is the same.
    pub seed: u64,
    /// How long a kernel may run from its PTX before it is taken to hang, and faults the device: a minute by
    /// default.
    pub kernel_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            version: Version::new(13, 0),
            devices: 1,
            peers: true,
            compute_capability: (9, 0),
            device_memory: 1 << 30,
            concurrent_managed_access: true,
            memory_pools: true,
            seed: 0,
            kernel_timeout: Duration::from_secs(60),
        }
    }
}

/// A simulated driver, and the controls that a test has over it.
///
/// A process can have 64 at a time. One lasts until it, and all that was made on it, is gone.
pub struct Sim {
    shared: Arc<Shared>,
    driver: Driver,
}

/// Keeps a stream from going on until this is dropped.
#[derive(Debug)]
#[must_use = "the stream goes on when this is dropped"]
pub struct Hold(Arc<Gate>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.open();
    }
}

impl Sim {
    /// A simulator with the default [`Options`].
    pub fn new() -> Result<Self, Error> {
        Self::with_options(Options::default())
    }

    /// Fails as the real driver would, if it is too old or has no device. If the process has 64
    /// simulators already, this waits up to 30 seconds for one to end.
    pub fn with_options(options: Options) -> Result<Self, Error> {
        let shared = Arc::new(Shared::new(options));
        let sim = Self { driver: entries::driver(&shared)?, shared };
        // SAFETY: `builtin.cpp` compiles these from the source of the PTX that has their names.
        unsafe {
            define_compiled!(
                sim,
                cuda_graph_fill,
                cuda_graph_copy,
                cuda_graph_copy_blocks,
                cuda_graph_move,
                cuda_graph_transpose,
                cuda_graph_transpose_wide,
                cuda_graph_convert_elements,
                cuda_graph_deep,
                cuda_graph_convert_groups,
                cuda_graph_convert_tiles,
                cuda_graph_set,
                cuda_graph_steer_one,
                cuda_graph_steer_many,
                cuda_graph_decide,
                cuda_graph_steer_all
            )
        };
        Ok(sim)
    }

    /// The driver, to open a context on.
    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    /// Gives the kernel of this name a body, which runs in place of its PTX, once for the whole grid. Call it
    /// before the kernel is launched or put in a graph. A panic in the body faults the device.
    pub fn define_kernel(
        &self,
        name: &str,
        body: impl Fn(&KernelCall<'_>) + Send + Sync + 'static,
    ) {
        self.define(name, Body::Closure(Arc::new(body)));
    }

    /// As [`define_kernel`](Self::define_kernel), with a body that was compiled from the kernel's
    /// own source against `include/cuda_sim.h`. [`define_compiled!`] declares it too.
    ///
    /// # Safety
    /// `body` has the parameters of every kernel of this name that is loaded.
    pub unsafe fn define_compiled_kernel(&self, name: &str, body: CompiledKernel) {
        self.define(name, Body::Compiled(body));
    }

    fn define(&self, name: &str, body: Body) {
        let replaced = self.shared.lock().bodies.insert(name.into(), body);
        drop(replaced);
    }

    /// Holds in flight whatever is queued on `stream` from now on. Gives `None` if that is not a
    /// stream of this simulator.
    pub fn hold(&self, stream: CUstream) -> Option<Hold> {
        let gate = Arc::new(Gate::default());
        let state = &mut self.shared.lock();
        run::enqueue(&self.shared, state, stream, Work::Gate(gate.clone()).into()).ok()?;
        Some(Hold(gate))
    }

    /// Makes the next call of `function`, on any thread, return `code` and do nothing.
    ///
    /// A [device fault](CUresult::is_device_fault) really ends all work, on every device.
    /// `CUDA_SUCCESS` is no failure, and is reported as a violation.
    pub fn fail_next(&self, function: &str, code: CUresult) {
        self.inject(Trigger::Function(function.into()), code);
    }

    /// As [`fail_next`](Self::fail_next), for this thread's call after the next `n`. The cleanup
    /// thread's calls do not count, so the same call fails on each run.
    pub fn fail_after(&self, n: usize, code: CUresult) {
        self.inject(Trigger::Countdown(thread::current().id(), n), code);
    }

    fn inject(&self, trigger: Trigger, code: CUresult) {
        let state = &mut *self.shared.lock();
        match code {
            CUresult::CUDA_SUCCESS => state.violations.push("success cannot be injected".into()),
            _ => state.injections.push(Injection { trigger, code }),
        }
    }

    /// Withdraws the failures that have not struck yet, and returns how many there were.
    pub fn cancel_failures(&self) -> usize {
        self.shared.lock().injections.drain(..).count()
    }

    /// How often `function` has been called, by any thread.
    pub fn calls(&self, function: &str) -> usize {
        self.shared.lock().calls.get(function).copied().unwrap_or(0)
    }

    /// The functions that have returned an error, sorted. compute-sanitizer reports each such call.
    pub fn failed_calls(&self) -> Vec<&'static str> {
        self.shared.lock().failed.iter().copied().collect()
    }

    /// Each call so far that waited for running work and would have stopped other threads meanwhile, by
    /// the name of its function.
    pub fn stalls(&self) -> Vec<&'static str> {
        self.shared.lock().stalls.clone()
    }

    /// The kind of each object that exists now, such as `"graph"`, sorted. What is left at the end
    /// of a test has leaked.
    pub fn live_objects(&self) -> Vec<&'static str> {
        self.shared.lock().live_objects()
    }

    /// Each misuse so far: a use after free, a double destroy, a call from a callback or without a
    /// context, a context released before its objects, a kernel's access out of bounds or
    /// misaligned, a barrier that can never complete.
    pub fn violations(&self) -> Vec<String> {
        self.shared.lock().violations.clone()
    }

    /// The races in the work that has run so far: two accesses to the same bytes, at least one of them a
    /// write, that no edge, event or wait orders. Each is listed once, up to 100.
    ///
    /// It knows the accesses of copies, fills, kernels that run from their PTX and
    /// [closures](Self::define_kernel), and none of a compiled kernel's. A race is no
    /// [violation](Self::violations), because some are meant, as when a flag is raised for a running loop.
    pub fn races(&self) -> Vec<String> {
        self.shared.lock().races.reports.messages.clone()
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sim").field(&self.shared.options).finish()
    }
}
