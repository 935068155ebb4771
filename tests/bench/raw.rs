//! The baselines' driver calls. They own nothing, and need the context to be current already.

use std::{ffi::c_void, ptr, sync::OnceLock, time::Duration};

use bytemuck::cast_slice;
use cuda_graph::{handles::Module, sys::*};
use cuda_suite::{PTX, Rig};

use crate::{chain::Chain, timing::timed};

type Result<T> = std::result::Result<T, Error>;

/// One of the suite's kernels, from its PTX as it was compiled. It lasts as long as the process, which has one context.
pub fn function(t: &Rig, name: &str) -> cuda_graph::Result<CUfunction> {
    static MODULE: OnceLock<cuda_graph::Result<Module>> = OnceLock::new();
    let module = MODULE.get_or_init(|| Module::from_ptx(t.context.handle(), PTX));
    Ok(module.clone()?.function(name)?.as_raw())
}

/// Whoever uses this keeps the buffers alive until the work has ended.
pub struct Raw<'a> {
    t: &'a Rig,
    driver: &'a Driver,
    function: CUfunction,
    stream: CUstream,
}

#[repr(C, packed)]
struct Args(CUdeviceptr, u32);

/// The arguments are packed, which the driver takes a little faster than one by one.
fn with_packed<T>(
    func: CUfunction,
    [blocks, threads]: [u32; 2],
    args: *const c_void,
    mut size: usize,
    call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T,
) -> T {
    let mut extra = [
        CU_LAUNCH_PARAM_BUFFER_POINTER,
        args.cast_mut(),
        CU_LAUNCH_PARAM_BUFFER_SIZE,
        (&raw mut size).cast(),
        CU_LAUNCH_PARAM_END,
    ];
    let extra = extra.as_mut_ptr();
    let mut params = CUDA_KERNEL_NODE_PARAMS { func, extra, ..Default::default() };
    [params.gridDimX, params.gridDimY, params.gridDimZ] = [blocks, 1, 1];
    [params.blockDimX, params.blockDimY, params.blockDimZ] = [threads, 1, 1];
    call(&params)
}

/// A launch of any kernel whose parameters are pointers and then words, so that none has padding.
pub struct PackedLaunch {
    function: CUfunction,
    grid: [u32; 2],
    args: Vec<u8>,
}

impl PackedLaunch {
    /// # Safety
    /// The launch is sound, and what it uses outlives the work that it is put in.
    pub unsafe fn new(
        function: CUfunction,
        grid: [u32; 2],
        pointers: &[CUdeviceptr],
        words: &[u32],
    ) -> Self {
        Self { function, grid, args: [cast_slice(pointers), cast_slice(words)].concat() }
    }

    fn with_params<T>(&self, call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
        with_packed(self.function, self.grid, self.args.as_ptr().cast(), self.args.len(), call)
    }
}

/// For each node of a chain, the nodes that it follows.
pub fn chain_edges(len: usize) -> Vec<Vec<usize>> {
    (0..len).map(|index| Vec::from_iter(index.checked_sub(1))).collect()
}

impl<'a> Raw<'a> {
    pub fn new(t: &'a Rig) -> cuda_graph::Result<Self> {
        let (function, stream) = (function(t, "fold")?, t.stream.handle().as_raw());
        Ok(Self { t, driver: t.context.handle().driver(), function, stream })
    }

    /// Makes the context current around `calls`.
    pub fn enter<T>(&self, calls: impl FnOnce() -> Result<T>) -> cuda_graph::Result<T> {
        self.t.context.handle().enter(|_| Ok(calls()?))
    }

    fn with_params<T>(&self, args: Args, call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
        with_packed(self.function, [1, 1], (&raw const args).cast(), size_of::<Args>(), call)
    }

    pub fn launch_kernel(&self, state: CUdeviceptr, value: u32) -> Result<()> {
        // SAFETY: these are the kernel's arguments.
        self.with_params(Args(state, value), |p| unsafe {
            self.driver.cuLaunchKernel(
                p.func,
                1,
                1,
                1,
                1,
                1,
                1,
                0,
                self.stream,
                p.kernelParams,
                p.extra,
            )
        })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the rig keeps the stream alive.
        unsafe { self.driver.cuStreamSynchronize(self.stream) }
    }

    pub fn capture(&self, chain: &Chain) -> Result<RawGraph<'_>> {
        let (mode, mut graph) =
            (CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, ptr::null_mut());
        // SAFETY: the rig keeps the stream alive.
        unsafe { self.driver.cuStreamBeginCapture(self.stream, mode) }?;
        let launched = chain
            .values
            .iter()
            .try_for_each(|&value| self.launch_kernel(chain.state.address(), value));
        // SAFETY: this thread began the capture.
        unsafe { self.driver.cuStreamEndCapture(self.stream, &mut graph) }?;
        launched.map(|()| RawGraph(self, graph, ptr::null_mut()))
    }

    pub fn build(&self, chain: &Chain) -> Result<RawGraph<'_>> {
        let (mut graph, state) =
            (RawGraph(self, ptr::null_mut(), ptr::null_mut()), chain.state.address());
        // SAFETY: the place is valid.
        unsafe { self.driver.cuGraphCreate(&mut graph.1, 0) }?;
        for (index, &value) in chain.values.iter().enumerate() {
            let before = graph.2;
            // SAFETY: the graph is ours, and has the node before unless this is the first.
            self.with_params(Args(state, value), |params| unsafe {
                self.driver.cuGraphAddKernelNode(
                    &mut graph.2,
                    graph.1,
                    &before,
                    index.min(1),
                    params,
                )
            })?;
        }
        Ok(graph)
    }

    /// A node for each launch, behind the earlier ones that `edges` lists for it. Returns the nodes too.
    pub fn wire(
        &self,
        launches: &[PackedLaunch],
        edges: &[Vec<usize>],
    ) -> Result<(RawGraph<'_>, Vec<CUgraphNode>)> {
        let mut graph = RawGraph(self, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the place is valid.
        unsafe { self.driver.cuGraphCreate(&mut graph.1, 0) }?;
        let (mut nodes, mut after) = (Vec::with_capacity(launches.len()), Vec::new());
        for (index, launch) in launches.iter().enumerate() {
            after.clear();
            after.extend(edges[index].iter().map(|&earlier| nodes[earlier]));
            let first = if after.is_empty() { ptr::null() } else { after.as_ptr() };
            // SAFETY: the graph is ours and has those nodes, and whoever made the launch vouched for it.
            launch.with_params(|params| unsafe {
                self.driver.cuGraphAddKernelNode(&mut graph.2, graph.1, first, after.len(), params)
            })?;
            nodes.push(graph.2);
        }
        Ok((graph, nodes))
    }
}

/// A graph, and its last node if it was built.
pub struct RawGraph<'a>(&'a Raw<'a>, CUgraph, CUgraphNode);

impl<'a> RawGraph<'a> {
    pub fn last_node(&self) -> CUgraphNode {
        self.2
    }

    pub fn nodes(&self) -> Result<Vec<CUgraphNode>> {
        let (driver, mut count) = (self.0.driver, 0);
        // SAFETY: the graph is ours, and the list has as many places as it has nodes.
        unsafe {
            driver.cuGraphGetNodes(self.1, ptr::null_mut(), &mut count)?;
            let mut nodes = vec![ptr::null_mut(); count];
            driver.cuGraphGetNodes(self.1, nodes.as_mut_ptr(), &mut count).map(|()| nodes)
        }
    }

    pub fn try_clone(&self) -> Result<Self> {
        let mut clone = ptr::null_mut();
        // SAFETY: the graph is ours.
        unsafe { self.0.driver.cuGraphClone(&mut clone, self.1) }?;
        Ok(Self(self.0, clone, ptr::null_mut()))
    }

    pub fn with_user_object(self) -> Result<Self> {
        extern "C" fn ignore(_: *mut c_void) {}
        let (driver, mut object) = (self.0.driver, ptr::null_mut());
        let flags = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.0;
        let moved = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE.0;
        // SAFETY: the graph is ours, and takes the object's one reference.
        unsafe {
            driver.cuUserObjectCreate(&mut object, ptr::dangling_mut(), Some(ignore), 1, flags)?;
            driver.cuGraphRetainUserObject(self.1, object, 1, moved)?;
        }
        Ok(self)
    }

    pub fn instantiate(&self) -> Result<RawExec<'a>> {
        let mut exec = ptr::null_mut();
        // SAFETY: the graph is ours.
        unsafe { self.0.driver.cuGraphInstantiateWithFlags(&mut exec, self.1, 0) }?;
        Ok(RawExec(self.0, exec))
    }
}

impl Drop for RawGraph<'_> {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        let _ = self.0.enter(|| unsafe { self.0.driver.cuGraphDestroy(self.1) });
    }
}

pub struct RawExec<'a>(&'a Raw<'a>, CUgraphExec);

impl RawExec<'_> {
    pub fn launch(&self) -> Result<()> {
        // SAFETY: the executable is ours, and the rig keeps the stream alive.
        unsafe { self.0.driver.cuGraphLaunch(self.1, self.0.stream) }
    }

    /// Times a launch and a wait.
    pub fn run(&self) -> cuda_graph::Result<Duration> {
        Ok(self.0.enter(|| timed(|| self.launch().and_then(|()| self.0.synchronize())))?.0)
    }

    pub fn update_node(&self, node: CUgraphNode, state: CUdeviceptr, value: u32) -> Result<()> {
        // SAFETY: both objects are ours, and these are the kernel's arguments.
        self.0.with_params(Args(state, value), |params| unsafe {
            self.0.driver.cuGraphExecKernelNodeSetParams(self.1, node, params)
        })
    }

    pub fn set_launch(&self, node: CUgraphNode, launch: &PackedLaunch) -> Result<()> {
        // SAFETY: both objects are ours, and whoever made the launch vouched for it.
        launch.with_params(|params| unsafe {
            self.0.driver.cuGraphExecKernelNodeSetParams(self.1, node, params)
        })
    }

    pub fn update(&self, graph: &RawGraph) -> Result<()> {
        // SAFETY: both objects are ours.
        unsafe { self.0.driver.cuGraphExecUpdate(self.1, graph.1, &mut Default::default()) }
    }
}

impl Drop for RawExec<'_> {
    fn drop(&mut self) {
        // SAFETY: the executable is ours.
        let _ = self.0.enter(|| unsafe { self.0.driver.cuGraphExecDestroy(self.1) });
    }
}
