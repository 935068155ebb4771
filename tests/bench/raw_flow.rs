//! The baselines' graphs with conditional nodes, built and launched by raw calls. They own nothing.

use std::{ffi::c_void, ptr};

use cuda_graph::{
    Result,
    handles::{Executable, Graph, GraphEditor, Teardown},
    sys::*,
};
use cuda_suite::{Rig, raw_conditional, raw_handle};

/// A launch of one of the suite's kernels. Each argument has a word, of which it takes the low bytes.
pub struct RawLaunch {
    params: CUDA_KERNEL_NODE_PARAMS,
    args: Vec<u64>,
}

impl RawLaunch {
    /// # Safety
    /// The launch is sound, and what it uses outlives it.
    pub unsafe fn new(
        t: &Rig,
        name: &str,
        [blocks, threads]: [u32; 2],
        args: &[u64],
    ) -> Result<Self> {
        let func = crate::raw::function(t, name)?;
        let mut params = CUDA_KERNEL_NODE_PARAMS { func, ..Default::default() };
        [params.gridDimX, params.gridDimY, params.gridDimZ] = [blocks, 1, 1];
        [params.blockDimX, params.blockDimY, params.blockDimZ] = [threads, 1, 1];
        Ok(Self { params, args: args.into() })
    }

    fn pointers(&self) -> [*mut c_void; 5] {
        std::array::from_fn(|index| self.args.as_ptr().wrapping_add(index).cast_mut().cast())
    }

    /// The context must be current.
    pub fn submit(&self, t: &Rig) -> Result<()> {
        let (CUDA_KERNEL_NODE_PARAMS { func, gridDimX: blocks, blockDimX: threads, .. }, mut args) =
            (self.params, self.pointers());
        let (driver, stream) = (t.context.handle().driver(), t.stream.handle().as_raw());
        // SAFETY: whoever made this vouched for it.
        Ok(unsafe {
            driver.cuLaunchKernel(
                func,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                args.as_mut_ptr(),
                ptr::null_mut(),
            )
        }?)
    }
}

/// A chain of nodes in a graph or a body.
pub struct RawChain<'a> {
    root: &'a GraphEditor<'a>,
    graph: CUgraph,
    last: Option<CUgraphNode>,
}

impl RawChain<'_> {
    pub fn instantiate(
        t: &Rig,
        build: impl FnOnce(&mut RawChain) -> Result<()>,
    ) -> Result<Executable> {
        Graph::new(t.context.handle())?.edit(|root| {
            build(&mut RawChain { root, graph: root.as_raw(), last: None })?;
            Ok(Executable::instantiate(root, CUgraphInstantiate_flags(0), Teardown::WhenIdle)?)
        })
    }

    pub fn handle(&self, initial: u32) -> Result<CUgraphConditionalHandle> {
        raw_handle(self.root, initial)
    }

    pub fn kernel(&mut self, launch: &RawLaunch) -> Result<()> {
        let (mut node, after, mut args) =
            (ptr::null_mut(), self.last.as_slice(), launch.pointers());
        let params = CUDA_KERNEL_NODE_PARAMS { kernelParams: args.as_mut_ptr(), ..launch.params };
        // SAFETY: the graph is locked and has the last node, and whoever made the launch vouched for it.
        unsafe {
            self.root.driver().cuGraphAddKernelNode(
                &mut node,
                self.graph,
                after.as_ptr(),
                after.len(),
                &params,
            )
        }?;
        self.last = Some(node);
        Ok(())
    }

    pub fn conditional(
        &mut self,
        kind: CUgraphConditionalNodeType,
        handle: CUgraphConditionalHandle,
        body: impl FnOnce(&mut RawChain) -> Result<()>,
    ) -> Result<()> {
        let (root, place) = (self.root, (self.graph, self.last.as_slice()));
        // SAFETY: this chain is in that graph.
        let (node, graph) = unsafe { raw_conditional(root, place, kind, handle) }?;
        self.last = Some(node);
        body(&mut RawChain { root, graph, last: None })
    }
}

/// Also waits. The context must be current, and what the graph uses alive.
pub fn launch(t: &Rig, exec: &Executable) -> Result<()> {
    let (driver, stream) = (t.context.handle().driver(), t.stream.handle().as_raw());
    // SAFETY: no other thread has the executable, and whoever made its launches vouched for them.
    Ok(unsafe {
        driver
            .cuGraphLaunch(exec.as_raw(), stream)
            .and_then(|()| driver.cuStreamSynchronize(stream))
    }?)
}
