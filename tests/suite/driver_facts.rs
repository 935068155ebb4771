//! Behaviour of the driver that the library relies on and the simulator models, shown with raw
//! calls. What updates do to user objects and launches is shown in `accumulator` and `updates`.

use std::{
    ffi::c_void,
    ptr,
    sync::OnceLock,
    thread::{self, ThreadId},
};

use cuda_graph::{
    DeviceBuffer, Result, handles,
    sys::{self, *},
};
use cuda_suite::{Kernels, Rig, eventually, run};

const INVALID_VALUE: Option<CUresult> = Some(CUresult::CUDA_ERROR_INVALID_VALUE);

/// Where a destructor notes its thread.
type Destroyed = OnceLock<ThreadId>;

/// A raw graph, whose nodes copy within a buffer of two words.
struct Raw<'a> {
    driver: &'a Driver,
    context: CUcontext,
    graph: CUgraph,
    words: &'a DeviceBuffer<u32>,
}

impl Raw<'_> {
    fn copy(&self, bytes: usize) -> CUgraphNodeParams {
        let type_ = CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY;
        let mut params = CUgraphNodeParams { type_, ..Default::default() };
        // SAFETY: zeros are a valid value of this member.
        let node = unsafe { &mut params.__bindgen_anon_1.memcpy };
        let (copy, device) = (&mut node.copyParams, CUmemorytype::CU_MEMORYTYPE_DEVICE);
        (copy.srcMemoryType, copy.srcDevice) = (device, self.words.address());
        (copy.dstMemoryType, copy.dstDevice) = (device, self.words.address() + 4);
        (copy.WidthInBytes, copy.Height, copy.Depth, node.copyCtx) = (bytes, 1, 1, self.context);
        params
    }

    fn add(&self, bytes: usize) -> Result<CUgraphNode, sys::Error> {
        let (mut node, params) = (ptr::null_mut(), &mut self.copy(bytes));
        // SAFETY: the graph is alive, and the buffer outlives all work.
        unsafe {
            self.driver.cuGraphAddNode(&mut node, self.graph, ptr::null(), ptr::null(), 0, params)
        }?;
        Ok(node)
    }

    fn attach(&self) -> Result<(CUuserObject, &'static Destroyed), sys::Error> {
        unsafe extern "C" fn note(destroyed: *mut c_void) {
            // SAFETY: it is the leaked cell below.
            unsafe { &*destroyed.cast::<Destroyed>() }.get_or_init(|| thread::current().id());
        }
        let (mut object, destroyed) = (ptr::null_mut(), &*Box::leak(Box::<Destroyed>::default()));
        // SAFETY: the graph is alive, and takes the object's one reference.
        unsafe {
            let data = ptr::from_ref(destroyed).cast_mut().cast();
            self.driver.cuUserObjectCreate(&mut object, data, Some(note), 1, 1)?;
            self.driver.cuGraphRetainUserObject(self.graph, object, 1, 1)?;
        }
        Ok((object, destroyed))
    }

    fn instantiate(&self) -> Result<CUgraphExec, sys::Error> {
        let (mut exec, params) = (ptr::null_mut(), &mut Default::default());
        // SAFETY: the graph is alive, and both places are valid.
        unsafe { self.driver.cuGraphInstantiateWithParams(&mut exec, self.graph, params) }?;
        Ok(exec)
    }
}

/// Runs `test` on a new graph, and destroys that.
fn with_raw<T>(
    t: &Rig,
    words: &DeviceBuffer<u32>,
    test: impl FnOnce(&Raw) -> Result<T>,
) -> Result<T> {
    t.context.handle().enter(|driver| {
        let mut graph = ptr::null_mut();
        // SAFETY: `graph` is a valid place.
        unsafe { driver.cuGraphCreate(&mut graph, 0) }?;
        let outcome = test(&Raw { driver, context: t.context.handle().as_raw(), graph, words });
        // SAFETY: the graph is ours.
        unsafe { driver.cuGraphDestroy(graph) }?;
        outcome
    })
}

#[test]
fn the_destructor_runs_inside_the_call_that_drops_the_last_reference() {
    run(|t| {
        let here = thread::current().id();
        let with_graph = with_raw(t, &t.word(0)?, |raw| {
            let (object, released) = raw.attach()?;
            // SAFETY: the graph has this reference.
            unsafe { raw.driver.cuGraphReleaseUserObject(raw.graph, object, 1) }?;
            assert_eq!(released.get(), Some(&here));
            Ok(raw.attach()?.1)
        })?;
        assert_eq!(with_graph.get(), Some(&here));
        Ok(())
    });
}

#[test]
fn after_a_launch_the_destructor_runs_on_a_driver_thread_with_no_further_call() {
    run(|t| {
        let (words, gate) = (DeviceBuffer::from_slice(&t.context, &[7, 0])?, t.gate()?);
        let destroyed = with_raw(t, &words, |raw| {
            let (_, (_, destroyed), exec) = (raw.add(4)?, raw.attach()?, raw.instantiate()?);
            // SAFETY: the executable is ours, and the buffer outlives the launch.
            unsafe {
                raw.driver.cuGraphLaunch(exec, t.stream.handle().as_raw())?;
                raw.driver.cuGraphExecDestroy(exec)?;
            }
            Ok(destroyed)
        })?;
        assert_eq!(destroyed.get(), None);
        gate.open();
        eventually("the destructor has run", || destroyed.get().is_some());
        assert_ne!(destroyed.get(), Some(&thread::current().id()));
        assert_eq!(words.to_vec()?, [7, 7]);
        Ok(())
    });
}

#[test]
fn node_updates_take_only_instantiated_nodes_and_no_empty_copy() {
    run(|t| {
        let words = DeviceBuffer::zeroed(&t.context, 2)?;
        Ok(with_raw(t, &words, |raw| {
            assert_eq!(raw.add(0).unwrap_err().code(), INVALID_VALUE);
            let (ours, exec, late) = (raw.add(4)?, raw.instantiate()?, raw.add(4)?);
            let update = |node, bytes| {
                // SAFETY: the executable and the node are alive.
                let updated = unsafe {
                    raw.driver.cuGraphExecNodeSetParams(exec, node, &mut raw.copy(bytes))
                };
                updated.err().and_then(|error| error.code())
            };
            with_raw(t, &words, |twin| {
                let theirs = twin.add(4)?;
                // SAFETY: both objects are alive.
                unsafe { raw.driver.cuGraphExecUpdate(exec, twin.graph, &mut Default::default()) }?;
                assert_eq!(
                    [update(theirs, 2), update(late, 2), update(ours, 0)],
                    [INVALID_VALUE; 3]
                );
                assert_eq!(update(ours, 2), None);
                Ok(())
            })?;
            // SAFETY: the executable is ours.
            Ok(unsafe { raw.driver.cuGraphExecDestroy(exec) }?)
        })?)
    });
}

#[test]
fn unloading_a_module_and_unpinning_a_vec_wait_for_running_work() {
    run(|t| {
        let context = t.context.handle();
        let module = Kernels::load(&t.context)?.module.handle().clone();
        let pinned = handles::PinnedMemory::pin(context, &mut vec![0u8; 4 << 20])?;
        let closes: [Box<dyn FnOnce() -> Result<handles::Closed> + Send>; 2] =
            [Box::new(|| module.close()), Box::new(|| pinned.close())];
        for close in closes {
            assert_eq!(t.gate()?.open_during(close)?, handles::Closed::Destroyed);
        }
        Ok(())
    });
}

#[test]
fn a_stream_takes_1021_kernels_and_soon_blocks() {
    run(|t| {
        let kernel = t.kernels.module.kernel::<()>("nothing")?;
        let (function, stream) = (kernel.handle().as_raw(), t.stream.handle().as_raw());
        let none = ptr::null_mut();
        let launch = |_| {
            // SAFETY: the kernel has no parameters and does nothing.
            t.raw(|d| unsafe {
                d.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, none, none)
            })
        };
        let gate = t.gate()?;
        // The gate is one of them.
        (1..1021).try_for_each(launch)?;
        gate.open();
        t.stream.synchronize()?;
        t.gate()?.open_during(|| (0..1100).try_for_each(launch))?;
        Ok(t.stream.synchronize()?)
    });
}
