//! Sets a test up on the chosen driver, and checks afterwards that it left nothing behind.

use std::{env, ptr, sync::OnceLock};

use cuda_graph::{
    Context, Custody, DeviceBuffer, Executable, Graph, MemoryUse, Node, Operation, Owner, Pod,
    Replay, Result, Stream, flush, handles,
    sys::{CUcontext, CUgraphMem_attribute, Driver, Version},
};
use cuda_sim::{Options, Sim};

use crate::{Gate, Kernels, eventually};

const LOG_ENTRIES: usize = 4096;

/// What a test's body returns.
pub type Outcome = Result<(), Box<dyn std::error::Error>>;

/// What most tests need.
pub struct Rig {
    /// Device 0.
    pub context: Context,
    /// A blocking stream.
    pub stream: Stream,
    /// See [`Kernels`].
    pub kernels: Kernels,
}

/// A simulator that has the suite's kernels.
pub fn simulator(options: Options) -> Sim {
    let sim = Sim::with_options(options).unwrap();
    // SAFETY: `host.cpp` compiles these from the source of the PTX that has their names.
    unsafe {
        cuda_sim::define_compiled!(
            sim,
            sample,
            fold,
            append,
            scale,
            dimensions,
            structs,
            aligned,
            follow,
            nothing,
            fault,
            hold,
            set_condition,
            count_down,
            count_down_slowly,
            mark,
            affine
        );
    }
    crate::hopper::define(&sim);
    crate::kernels::define_mix(&sim);
    sim
}

/// What the suite runs on, from `CUDA_SUITE_BACKEND`.
#[derive(Clone, Copy, PartialEq)]
enum Backend {
    Sim,
    /// The simulator, as the oldest supported driver.
    OldestSim,
    Gpu,
}

fn backend() -> Backend {
    match env::var("CUDA_SUITE_BACKEND").as_deref() {
        Ok("sim") | Err(env::VarError::NotPresent) => Backend::Sim,
        Ok("sim-12.4") => Backend::OldestSim,
        Ok("gpu") => Backend::Gpu,
        other => panic!("CUDA_SUITE_BACKEND must be `sim`, `sim-12.4` or `gpu`, and is {other:?}"),
    }
}

/// Whether the suite runs on the real driver.
pub fn wants_gpu() -> bool {
    backend() == Backend::Gpu
}

/// What the simulator poses as in this run of the suite.
pub fn sim_options() -> Options {
    let mut options = Options::default();
    if backend() == Backend::OldestSim {
        options.version = Version::OLDEST_SUPPORTED;
    }
    options
}

/// The driver that `CUDA_SUITE_BACKEND` names. A missing GPU is a panic, never a skip.
pub fn test_driver() -> Driver {
    if wants_gpu() {
        Driver::load().unwrap_or_else(|error| panic!("no GPU: {error}"))
    } else {
        simulator(sim_options()).driver().clone()
    }
}

/// Runs a test on the driver that `CUDA_SUITE_BACKEND` names, by default the simulator.
#[track_caller]
pub fn run(test: impl FnOnce(&Rig) -> Outcome) {
    if wants_gpu() {
        // Making the context anew would take longer than most tests.
        static GPU: OnceLock<handles::Context> = OnceLock::new();
        run_on(
            GPU.get_or_init(|| handles::Context::new(&test_driver(), 0).unwrap()).driver(),
            test,
        );
    } else {
        on_sim(sim_options(), |rig, _| test(rig));
    }
}

/// As [`run`], and asserts that the simulator finds no race.
#[track_caller]
pub fn run_without_races(test: impl FnOnce(&Rig) -> Outcome) {
    if wants_gpu() {
        return run(test);
    }
    on_sim(sim_options(), |rig, sim| {
        test(rig)
            .and_then(|()| Ok(rig.stream.synchronize()?))
            .map(|()| assert_eq!(sim.races(), [""; 0]))
    });
}

/// Runs a test that needs the simulator's controls.
#[track_caller]
pub fn on_sim(options: Options, test: impl FnOnce(&Rig, &Sim) -> Outcome) {
    let sim = simulator(options);
    run_on(sim.driver(), |rig| test(rig, &sim));
    await_nothing_left(&sim);
}

/// Asserts that every object of the simulator is soon destroyed, and that nothing was misused.
#[track_caller]
pub fn await_nothing_left(sim: &Sim) {
    eventually("every driver object is destroyed", || {
        flush().unwrap();
        assert_eq!(sim.violations(), [""; 0]);
        sim.live_objects().is_empty()
    });
    assert_eq!(sim.violations(), [""; 0]);
}

/// Runs a test on this driver.
#[track_caller]
pub fn run_on(driver: &Driver, test: impl FnOnce(&Rig) -> Outcome) {
    let rig = Rig::new(&Context::with_driver(driver, 0).unwrap()).unwrap();
    let context = rig.context.handle().clone();
    test(&rig).unwrap();
    rig.stream.synchronize().unwrap();
    drop(rig);
    eventually("all memory is released", || context.memory_in_use() == MemoryUse::default());
    context.trim().unwrap();
}

impl Rig {
    /// A stream and the kernels, in `context`.
    pub fn new(context: &Context) -> Result<Self> {
        let (stream, kernels) = (Stream::new(context)?, Kernels::load(context)?);
        Ok(Self { context: context.clone(), stream, kernels })
    }

    /// A rig in another context, which every host has: that of a new simulator.
    pub fn foreign() -> Result<Self> {
        Self::new(&Context::with_driver(simulator(Options::default()).driver(), 0)?)
    }

    /// A rig in a second context of the same device.
    pub fn sibling(&self) -> Result<Self> {
        let (driver, raw) = (self.context.handle().driver(), self.new_context()?);
        // SAFETY: the context is new, and nothing else destroys it.
        Self::new(&unsafe { Context::from_raw(driver, raw, Custody::Adopted(())) }?)
    }

    /// A context of the same device that is not its primary one. The caller destroys it.
    pub fn new_context(&self) -> Result<CUcontext> {
        let device = self.context.handle().device();
        // SAFETY: the places are valid, and the new context is taken off the thread again.
        self.raw_handle(|driver, raw| unsafe {
            driver.cuCtxCreate(raw, ptr::null_mut(), 0, 0, device)?;
            driver.cuCtxPopCurrent(&mut ptr::null_mut())
        })
    }

    /// Whether the driver is for this version of CUDA or a later one.
    pub fn has_cuda(&self, version: Version) -> bool {
        self.context.handle().driver().version() >= version
    }

    /// Holds the rig's stream.
    pub fn gate(&self) -> Result<Gate> {
        self.gate_on(&self.stream)
    }

    /// Holds another stream.
    pub fn gate_on(&self, stream: &Stream) -> Result<Gate> {
        Gate::close(&self.kernels, stream)
    }

    /// The same by a raw launch, which the library does not see. The caller keeps the second result until it has
    /// waited for the stream.
    pub fn foreign_gate_on(&self, stream: &Stream) -> Result<(Gate, Owner)> {
        Gate::close_raw(self, stream.handle().as_raw())
    }

    /// The same on the default stream.
    pub fn default_gate(&self) -> Result<(Gate, Owner)> {
        Gate::close_raw(self, ptr::null_mut())
    }

    /// This many fifths of the device. The test fills the elements that it uses.
    pub fn fifths(&self, count: usize) -> Result<DeviceBuffer<u32>> {
        let len = self.context.handle().total_memory() / 5 * count / size_of::<u32>();
        // SAFETY: no test reads an element that it has not filled.
        unsafe { DeviceBuffer::uninit(&self.context, len) }
    }

    /// One word on the device.
    pub fn word(&self, value: u32) -> Result<DeviceBuffer<u32>> {
        DeviceBuffer::from_slice(&self.context, &[value])
    }

    /// An empty log for [`Kernels::append`].
    pub fn log(&self) -> Result<DeviceBuffer<u32>> {
        DeviceBuffer::zeroed(&self.context, 1 + LOG_ENTRIES)
    }

    /// Waits for a log's entries.
    pub fn entries(&self, log: &DeviceBuffer<u32>) -> Result<Vec<u32>> {
        let words = log.to_vec()?;
        Ok(words[1..=words[0] as usize].to_vec())
    }

    /// A graph of one node.
    pub fn graph_of(&self, operation: impl Into<Operation>) -> Result<(Graph, Node)> {
        let mut graph = Graph::new(&self.context)?;
        let node = graph.add(operation, &[])?;
        Ok((graph, node))
    }

    /// A program of these steps, in order.
    pub fn program_of(&self, steps: impl IntoIterator<Item = Operation>) -> Result<Replay> {
        Replay::builder(&self.context)
            .program(|p| steps.into_iter().try_for_each(|step| p.run(step)))
    }

    /// A graph of `width` nodes side by side behind an empty one. From 7 on, the driver is slow to destroy
    /// its executables.
    pub fn fan(&self, width: usize, operation: impl Into<Operation>) -> Result<(Graph, Vec<Node>)> {
        let ((mut graph, root), operation) = (self.graph_of(Operation::empty())?, operation.into());
        let nodes = (0..width).map(|_| graph.add(operation.clone(), &[&root]));
        let nodes = nodes.collect::<Result<_>>()?;
        Ok((graph, nodes))
    }

    /// An executable of one node, which keeps its graph alive.
    pub fn exec_of(&self, operation: impl Into<Operation>) -> Result<(Executable, Node)> {
        let (graph, node) = self.graph_of(operation)?;
        Ok((graph.instantiate()?, node))
    }

    /// Launches `exec`, and returns what `buffer` then holds.
    pub fn after<T: Pod>(&self, exec: &Executable, buffer: &DeviceBuffer<T>) -> Result<Vec<T>> {
        exec.launch(&self.stream)?;
        buffer.to_vec()
    }

    /// Waits until exactly this much device memory is held.
    #[track_caller]
    pub fn await_device_bytes(&self, bytes: usize) {
        eventually("the device memory is released", || {
            self.context.memory_in_use().device == bytes
        });
    }

    /// What the stream's launches have allocated and not freed.
    pub fn graph_memory(&self) -> Result<u64> {
        self.stream.synchronize()?;
        self.context.trim()?;
        let (device, mut bytes) = (self.context.handle().device(), 0u64);
        let used = CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT;
        // SAFETY: the attribute is a `u64`.
        self.raw(|driver| unsafe {
            driver.cuDeviceGetGraphMemAttribute(device, used, (&raw mut bytes).cast())
        })?;
        Ok(bytes)
    }

    /// The device memory that is held after all pending cleanup.
    pub fn device_bytes(&self) -> usize {
        flush().unwrap();
        self.context.memory_in_use().device
    }
}
