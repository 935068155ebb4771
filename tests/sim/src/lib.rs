//! A simulated CUDA driver, for testing code that uses `cuda-graph` without a GPU.
//!
//! It answers the same symbol look-ups as the real driver, so the library runs on it unchanged. It
//! runs your kernels from their PTX, and checks each access that they make. Add it as a
//! dev-dependency from the same source as `cuda-graph`; building it needs a C++ compiler. Have the
//! code under test take a `Context`, and give it one that is opened on [`Sim::driver`]:
//!
//! ```
//! let sim = cuda_sim::Sim::new()?;
//! // Run the test on `cuda_graph::Context::with_driver(sim.driver(), 0)?`. Afterwards:
//! assert_eq!(sim.violations(), [""; 0]);
//! assert_eq!(sim.races(), [""; 0]);
//! assert_eq!(sim.live_objects(), [""; 0]);
//! # Ok::<(), cuda_sys::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | run a kernel that has no PTX, or stand in for a slow one | [`Sim::define_kernel`] or [`define_compiled!`] |
//! | hold a stream's later work in flight | [`Sim::hold`] |
//! | fail a driver call, or fault the device | [`Sim::fail_next`], [`Sim::fail_after`] |
//! | pose as an older driver or GPU, as several devices, or as one without memory pools | [`Options`] |
//! | see a kernel's mistake, or a misuse of the driver | [`Sim::violations`] |
//! | find a missing edge or event | [`Sim::races`], [`Options::seed`] |
//! | see leaks | [`Sim::live_objects`] |
//! | count a function's calls | [`Sim::calls`] |
//! | see which calls would have stalled other threads on a GPU | [`Sim::stalls`] |
//! | see which functions have returned an error | [`Sim::failed_calls`] |
//!
//! # Kernels
//!
//! A kernel runs from the PTX of its module, a warp at a time, with no set-up. Without optimizations
//! that is about nine times slower, so put this in your workspace's `Cargo.toml`:
//!
//! ```toml
//! [profile.dev.package.cuda-sim]
//! opt-level = 1
//! debug-assertions = false
//! ```
//!
//! ## What runs
//!
//! | Area | It runs | It does not run |
//! |---|---|---|
//! | Arithmetic | integers, bits and predicates; `f32`, `f64`, `f16`, `bf16` and their pairs, in each rounding mode; conversions, also of 8-bit floats; the math library | tensor cores; most SIMD intrinsics, such as `__vabsdiffu4` |
//! | Memory | global, static and dynamic shared, local, constant and generic accesses; vectors; a module's variables; atomics; fences; `cp.async` of 4, 8 or 16 whole bytes | textures; bulk copies and `mbarrier`; another block's shared memory; atomics on vectors or 128 bits; `malloc` and `alloca` |
//! | Threads | divergence; barriers, also named and reducing ones; shuffles, votes, matches and reductions in a warp; the grid's barrier in a cooperative launch | a cluster's barrier |
//! | Calls | device functions, by pointer and by recursion too; `printf`, which prints at once; `assert`; `cudaGraphSetConditional` | launches from the device; functions of another module |
//!
//! A statement that it cannot run is [reported](Sim::violations) when a thread comes to it, and is
//! never skipped. Such a kernel needs a [body](Sim::define_kernel).
//!
//! Arithmetic gives the bits that the PTX specifies. An approximate instruction, as in `__expf`, gives
//! the nearest result, and a GPU may also fuse a multiplication with an addition. So the last digits
//! can differ from a GPU's. The timer and the clock both count the host's nanoseconds.
//!
//! ## The order of threads
//!
//! The lanes of a warp run together. A warp runs until it waits, and blocks run one after another in
//! the order of their indices. A thread that spins on a volatile load, an atomic, a clock or
//! `nanosleep` gives way to the other lanes and warps of its block.
//!
//! While all running blocks spin, further ones start beside them, up to as many as 132 multiprocessors
//! hold. Blocks that wait for each other therefore end if the grid is no larger, and otherwise time
//! out. A GPU promises that only for a cooperative launch, and the simulator does not report a kernel
//! that relies on it without one.
//!
//! It does not look for races within a kernel, for which there is compute-sanitizer's racecheck. A
//! missing `__syncthreads` between warps still tends to show, since one warp runs far ahead of the
//! next, and shared memory starts as junk.
//!
//! # Modules
//!
//! It loads PTX, cubins and fatbins, compressed or not. It refuses what the driver and the GPU in its
//! [`Options`] would:
//!
//! | It checks | Against |
//! |---|---|
//! | PTX's `.version` | the driver's version: 8.4 for CUDA 12.4, and 9.0 for 13.0 |
//! | PTX's `.target`, and the architecture of machine code | the compute capability. PTX with no `.target` passes for any GPU, so that a test can give just an outline of its kernels. |
//! | the size of the parameters | 32,764 bytes, or 4,352 before PTX 8.1 |
//! | each launch | `__launch_bounds__`, a required shape of block or cluster, and the permission that more than 8 blocks in a cluster need |
//!
//! A parameter lies where it does on that GPU. So a `CUtensorMap` that comes first is at offset 32 on
//! sm_80, 112 on sm_90 and 0 on sm_100. A map from the simulator's `cuTensorMapEncodeTiled` has its
//! tensor's address in its first word, for a kernel's body to read.
//!
//! # Limits
//!
//! - Work runs asynchronously, on a thread for each stream. As on a GPU, loading a module waits for
//!   held work, a full stream blocks, and all host functions share one thread.
//! - It starts no kernel before those that it depends on have ended, even behind a programmatic edge.
//! - It is no assembler, so it runs some PTX that the driver would refuse. It knows no limit that
//!   registers or static shared memory set on a launch.
//! - The library's own kernels are compiled for the host, where one thread does a whole block's work.
//!   So only racecheck on a GPU tests their barriers.
//! - It has only the calls that the library and its tests make, and `driver().table().missing()` lists
//!   the others. A call that it takes for misuse, or does not model, gives
//!   `CUDA_ERROR_NOT_PERMITTED`, and [`Sim::violations`] says why.
//! - cudarc, cuBLAS and NCCL load the system's driver themselves, and so cannot run on it.
//! - The library never falls back to it by itself, and it says nothing of speed.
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
/// The shared memory that a block can have. No GPU has more.
const MAX_SHARED_BYTES: u32 = 227 << 10;

/// What a [`Sim`] poses as.
///
/// ```
/// let mut options = cuda_sim::Options::default();
/// options.devices = 2;
/// options.compute_capability = (8, 0);
/// let sim = cuda_sim::Sim::with_options(options)?;
/// # Ok::<(), cuda_sys::Error>(())
/// ```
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
    /// Decides the order in which independent nodes of a graph run: 0 by default.
    ///
    /// A graph that lacks an edge can give the right result on a GPU for a long time. So each launch runs
    /// its nodes in a new random order that the edges allow, in child graphs and the bodies of
    /// conditional nodes too. The passes of a loop share their launch's order.
    ///
    /// With the same seed, an executable's launches take the same sequence of orders, so a failure can be
    /// repeated. To try more orders, launch an executable several times, or run the test with several
    /// seeds. The seed does not decide how streams interleave.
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
/// A process can have 64 at a time, each independent of the others. One lasts until it, and all that
/// was made on it, is gone.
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

    /// A simulator that poses as `options` say. If the process has 64 already, this waits up to 30
    /// seconds for one to end.
    ///
    /// # Errors
    /// As the real driver would fail, if its version is too old or it has no device.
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

    /// Gives each kernel of this name a body, which runs in place of its PTX, once for the whole grid.
    ///
    /// A kernel needs one if it comes from a cubin, if its PTX has empty braces, or if it has a statement
    /// that the simulator [cannot run](crate#what-runs). A body can also stand in for a slow kernel. Give
    /// it before the kernel is launched or put in a graph. A panic in the body faults the device.
    ///
    /// ```
    /// let sim = cuda_sim::Sim::new()?;
    /// // For `__global__ void scale(float *x, float factor)`, with a thread for each element.
    /// sim.define_kernel("scale", |call| {
    ///     let (x, factor) = (call.arg::<u64>(0), call.arg::<f32>(1));
    ///     let values = call.read::<f32>(x, call.threads()[0] as usize);
    ///     call.write(x, &Vec::from_iter(values.iter().map(|value| value * factor)));
    /// });
    /// # Ok::<(), cuda_sys::Error>(())
    /// ```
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

    /// Holds in flight whatever is queued on `stream` from now on, until the result is dropped. Gives
    /// `None` if that is not a stream of this simulator.
    ///
    /// A test can so drop or update an object while its work is certain not to have run. For a
    /// `cuda_graph::Stream`, pass `stream.handle().as_raw()`.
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

    /// The calls so far that waited for running work, and on a GPU would have stopped other threads
    /// meanwhile. Each is listed by the name of its function.
    pub fn stalls(&self) -> Vec<&'static str> {
        self.shared.lock().stalls.clone()
    }

    /// The kind of each object that exists now, such as `"graph"`, sorted. What is left once a test has
    /// dropped everything, and the library's cleanup thread has caught up, has leaked.
    pub fn live_objects(&self) -> Vec<&'static str> {
        self.shared.lock().live_objects()
    }

    /// A line for each misuse of the driver, and each mistake of a kernel, so far.
    ///
    /// Misuses include a use after free, a double destroy, a call from a callback or without a context, a
    /// context that is released before its objects, a programmatic edge into a kernel whose PTX has no
    /// wait, and two threads that copy or destroy related graphs at once.
    ///
    /// # A kernel's mistakes
    ///
    /// Each of these ends the kernel and faults the device. Its line names the source's file and line too,
    /// if the PTX was built with `-lineinfo`.
    ///
    /// ```text
    /// kernel `scale` goes out of bounds: it reads 4 bytes at 0x7f3a5c00120c, at offset 12 of a buffer of 12 bytes; thread (3, 0, 0) of block (0, 0, 0) is at `ld.global.f32 value, [at]`
    /// ```
    ///
    /// | Mistake | The fault's code |
    /// |---|---|
    /// | an access outside an allocation, a variable, dynamic shared memory or a function's local memory, by even one byte | `CUDA_ERROR_ILLEGAL_ADDRESS` |
    /// | an access to freed memory, or calls over 1,024 deep | `CUDA_ERROR_ILLEGAL_ADDRESS` |
    /// | a misaligned access | `CUDA_ERROR_MISALIGNED_ADDRESS` |
    /// | a failed `assert` | `CUDA_ERROR_ASSERT` |
    /// | a shuffle or a vote whose mask lacks the lane that runs it, or a statement that the simulator cannot run | `CUDA_ERROR_ILLEGAL_INSTRUCTION` |
    /// | a barrier that can never complete, or a kernel that outlasts [`Options::kernel_timeout`] | `CUDA_ERROR_LAUNCH_TIMEOUT` |
    ///
    /// A `trap` faults the device with `CUDA_ERROR_LAUNCH_FAILED`, and is no violation.
    ///
    /// # Limits
    ///
    /// The bounds are those of the driver's allocation. So it misses an access that leaves a slice and
    /// stays in its buffer, or that stays in the larger block from which the library took a pinned or a
    /// scratch buffer. It also misses one that goes from one local array into another of the same
    /// function, or that jumps so far as to land in another allocation. It does not check a kernel's
    /// writes against memory that was pinned read-only.
    pub fn violations(&self) -> Vec<String> {
        self.shared.lock().violations.clone()
    }

    /// A line for each race in the work that has run so far: two accesses to the same bytes, at least one
    /// of them a write, that nothing orders. Call it once the work has finished.
    ///
    /// A race is listed even if the result was right, so this finds a missing edge or event that a GPU
    /// would hide for a long time.
    ///
    /// ```text
    /// kernel `scale` reads and a fill writes 8 bytes at 0x7f3a5c001200, and no path of edges joins their nodes
    /// ```
    ///
    /// Races are kept apart from [violations](Self::violations) because some are meant, such as a `peek`,
    /// or a flag that is raised for a running loop.
    ///
    /// # What orders two accesses
    ///
    /// | Between | Order comes from |
    /// |---|---|
    /// | nodes of one launch, at any depth | a path of edges, which may lead through empty and disabled nodes, and the passes of a loop |
    /// | streams | events, the default stream's rules, launches of one executable, and waits for a value |
    /// | any work, and work that is queued later | what any thread has learned in between from a wait, a query, a host function, a stream's write of a value or a user object's destructor |
    ///
    /// A [`hold`](Self::hold) orders nothing. Neither does a flag in memory that a kernel sets or polls,
    /// so work that relies on one is reported. So are two unordered fills or copies of no elements,
    /// because the library runs each on the same scratch bytes.
    ///
    /// # Which accesses it knows
    ///
    /// It knows those of copies and fills, row by row, those of a kernel that runs from its PTX, byte by
    /// byte, and those that a [closure](Self::define_kernel) makes with `read` and `write`. Atomics race
    /// with reads and writes, and not with each other.
    ///
    /// It knows none of a [compiled](define_compiled!) kernel's, which only the
    /// [random orders](Options::seed) test. That includes the library's kernels for strided copies and
    /// conversions. Nor does it see what host code does with memory.
    ///
    /// # Limits
    ///
    /// When in doubt it counts work as ordered, so an empty list is no proof:
    ///
    /// - The library itself waits for and queries work, also on its cleanup thread. To be sure of seeing a
    ///   race between two streams, `hold` the first until the work of both is queued.
    /// - A wait for a value follows all the work that has begun by the time it ends. To other streams, an
    ///   event node orders all the nodes that happen to run before or after it.
    /// - Work that follows more than 64 streams or parallel branches counts as following all that ran
    ///   before the oldest of them.
    /// - It remembers the last write and four reads of up to 65,536 ranges of bytes, and compares a read
    ///   with up to 1,024 ranges.
    /// - It checks the first 1,024 rows of a copy or fill that has gaps, and the first 64 ranges that a
    ///   kernel reads, writes or updates in each allocation.
    /// - The list has the first 100 races. The same two kinds of work at the same address are listed once.
    pub fn races(&self) -> Vec<String> {
        self.shared.lock().races.reports.messages.clone()
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sim").field(&self.shared.options).finish()
    }
}
