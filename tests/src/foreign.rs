//! Stands in for another library: raw calls on a capturing stream, and memory that is no buffer.

use std::{ptr, sync::Arc};

use cuda_graph::{
    Buffer, Capture, Context, Foreign, Graph, Memory, Node, Owner, Pod, Result, handles,
    sys::{self, CUdeviceptr, CUmemAttach_flags, Driver},
};

use crate::Rig;

/// Device memory from `cuMemAlloc` or `cuMemAllocManaged`. Freeing it waits for the device, so a test
/// keeps it until its work has ended.
pub struct RawMemory {
    context: handles::Context,
    /// Its start.
    pub address: CUdeviceptr,
}

impl RawMemory {
    /// A copy of `bytes`.
    pub fn new(t: &Rig, bytes: &[u8]) -> Result<Arc<Self>> {
        let mut address = 0;
        // SAFETY: the copy fits the new memory, and is waited for.
        t.context.handle().enter(|driver| unsafe {
            driver.cuMemAlloc(&mut address, bytes.len())?;
            let stream = t.stream.handle().as_raw();
            driver.cuMemcpyHtoDAsync(address, bytes.as_ptr().cast(), bytes.len(), stream)?;
            Ok(driver.cuStreamSynchronize(stream)?)
        })?;
        Ok(Arc::new(Self { context: t.context.handle().clone(), address }))
    }

    /// Managed memory of any contents.
    pub fn managed(context: &Context, len: usize) -> Result<Arc<Self>> {
        let (mut address, flags) = (0, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0);
        context
            .handle()
            // SAFETY: `address` is a valid place.
            .enter(|driver| Ok(unsafe { driver.cuMemAllocManaged(&mut address, len, flags) }?))?;
        Ok(Arc::new(Self { context: context.handle().clone(), address }))
    }

    /// Keeps it alive.
    pub fn owner(self: &Arc<Self>) -> Owner {
        Owner::new(self.clone())
    }
}

impl Drop for RawMemory {
    fn drop(&mut self) {
        // SAFETY: this is its last owner.
        let _ = self.context.enter_relaxed(|driver| Ok(unsafe { driver.cuMemFree(self.address) }?));
    }
}

impl Rig {
    /// Captures the raw calls of `work`.
    ///
    /// # Safety
    /// As for [`Capture::foreign`].
    pub unsafe fn foreign_graph(
        &self,
        work: impl FnOnce(&Driver, &mut Foreign) -> Result<(), sys::Error>,
    ) -> Result<(Graph, Vec<Node>)> {
        let driver = self.context.handle().driver();
        Graph::capture(&self.context, |capture| {
            // SAFETY: the caller's promise.
            Ok(unsafe { capture.foreign(|f| Ok(work(driver, f)?)) }?)
        })
    }

    /// A graph of one `cuMemcpyAsync` of `bytes`, labelled `copy`.
    pub fn captured_copy<T: Pod>(
        &self,
        from: &Buffer<T, impl Memory>,
        to: &Buffer<T, impl Memory>,
        bytes: usize,
    ) -> Result<(Graph, Node)> {
        assert!(bytes <= from.len().min(to.len()) * size_of::<T>());
        // SAFETY: the copy fits the buffers that are declared.
        let (graph, mut nodes) = unsafe {
            self.foreign_graph(|driver, work| {
                work.reads(from).writes(to).label("copy");
                driver.cuMemcpyAsync(to.address(), from.address(), bytes, work.stream())
            })
        }?;
        assert_eq!(nodes.len(), 1);
        Ok((graph, nodes.remove(0)))
    }
}

impl crate::Kernels {
    /// As [`fold`](Self::fold), launched by a raw call with its arguments one by one.
    pub fn foreign_fold(
        &self,
        capture: &Capture,
        state: &Buffer<u32, impl Memory>,
        mut value: u32,
    ) -> Result<Node> {
        assert!(!state.is_empty());
        let (driver, mut address) = (state.context().handle().driver(), state.address());
        let (function, mut args) =
            (self.fold.handle().as_raw(), [(&raw mut address).cast(), (&raw mut value).cast()]);
        // SAFETY: one thread touches the first element, and the buffer and the module are named.
        let mut nodes = unsafe {
            capture.foreign(|work| {
                let stream = work.writes(state).keep(self.module.handle().owner()).stream();
                Ok(driver.cuLaunchKernel(
                    function,
                    1,
                    1,
                    1,
                    1,
                    1,
                    1,
                    0,
                    stream,
                    args.as_mut_ptr(),
                    ptr::null_mut(),
                )?)
            })
        }?;
        assert_eq!(nodes.len(), 1);
        Ok(nodes.remove(0))
    }
}
