//! The simulator poses as other drivers, and reports each kind of misuse.

use std::{ffi::c_void, ptr};

use cuda_graph::{
    Context, ErrorKind, Grid, PinnedBuffer,
    handles::{self, DeviceMemory},
    sys::{self, Driver, Version},
};
use cuda_sim::{Options, Sim};
use cuda_suite::{Outcome, Rig, on_sim, raw_conditional, raw_handle, refused, simulator};

fn options(change: impl FnOnce(&mut Options)) -> Options {
    let mut options = Options::default();
    change(&mut options);
    options
}

#[track_caller]
fn reports(violation: &str, misuse: impl FnOnce(&Rig, &Sim) -> Outcome) {
    let sim = simulator(Options::default());
    misuse(&Rig::new(&Context::with_driver(sim.driver(), 0).unwrap()).unwrap(), &sim).unwrap();
    let violations = sim.violations();
    assert!(violations.len() == 1 && violations[0].contains(violation), "{violations:?}");
}

#[test]
fn it_poses_as_an_old_driver_or_one_without_devices() {
    let old = Sim::with_options(options(|o| o.version = Version::new(12, 2))).unwrap_err();
    assert_eq!(old, sys::Error::DriverTooOld(Version::new(12, 2)));
    assert_eq!(Sim::with_options(options(|o| o.devices = 0)).unwrap_err(), sys::Error::NoDevice);
    assert_eq!(cuda_graph::Error::from(old).kind(), ErrorKind::Unavailable);

    on_sim(options(|o| o.version = Version::OLDEST_SUPPORTED), |t, _| {
        let state = t.word(0)?;
        t.exec_of(t.kernels.fold(&state, 1))?.0.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [1]);
        Ok(())
    });
}

#[test]
fn a_call_on_one_device_restores_the_context_of_another() {
    on_sim(options(|o| o.devices = 2), |t, sim| {
        let second = Rig::new(&Context::with_driver(sim.driver(), 1)?)?;
        let (state, mut current) = (second.word(0)?, ptr::null_mut());
        t.context.handle().enter(|driver| {
            second.stream.submit(second.kernels.fold(&state, 2))?;
            // SAFETY: `current` is a valid place.
            Ok(unsafe { driver.cuCtxGetCurrent(&mut current) }?)
        })?;
        assert_eq!((current, state.to_vec()?), (t.context.handle().as_raw(), vec![2]));
        refused(t.stream.submit(t.kernels.fold(&state, 1)), ErrorKind::WrongContext, &[]);
        Ok(())
    });
}

#[test]
fn it_reports_a_use_after_free() {
    reports("kernel `fold` uses freed memory", |t, sim| {
        let fold = t.kernels.module.kernel::<(u64, u32)>("fold")?;
        let memory = DeviceMemory::zeroed(t.context.handle(), 4)?;
        let hold = sim.hold(t.stream.handle().as_raw());
        // SAFETY: the simulator stops this kernel before it touches the memory.
        t.stream.submit(unsafe { fold.launch(Grid::new(1, 1), (memory.address(), 1)) })?;
        drop(memory);
        t.context.trim()?;
        drop(hold);
        refused(t.stream.synchronize(), ErrorKind::DeviceFault, &["ILLEGAL_ADDRESS"]);
        Ok(())
    });
}

#[test]
fn it_reports_a_closures_access_out_of_bounds() {
    reports("kernel `fold` goes out of bounds: 8 bytes", |t, sim| {
        sim.define_kernel("fold", |call| call.write(call.arg(0), &[call.arg::<u32>(1); 2]));
        t.stream.submit(t.kernels.fold(&t.word(0)?, 1))?;
        refused(t.stream.synchronize(), ErrorKind::DeviceFault, &[]);
        Ok(())
    });
}

#[test]
fn it_reports_a_double_destroy_and_lists_what_is_alive() {
    reports("cuGraphDestroy: the graph was destroyed", |t, sim| {
        Ok(t.context.handle().enter(|driver| {
            let mut graph = ptr::null_mut();
            // SAFETY: the simulator refuses an unknown handle.
            unsafe {
                driver.cuGraphCreate(&mut graph, 0)?;
                let mut kinds = sim.live_objects();
                kinds.dedup();
                assert_eq!(
                    kinds,
                    [
                        "context",
                        "device memory",
                        "graph",
                        "module",
                        "pinned memory",
                        "pool",
                        "stream"
                    ]
                );
                driver.cuGraphDestroy(graph)?;
                assert!(driver.cuGraphDestroy(graph).is_err());
            }
            Ok(())
        })?)
    });
}

#[test]
fn it_reports_a_call_without_a_context() {
    reports("cuGraphCreate: no live context is current", |_, sim| {
        // SAFETY: the place is valid.
        assert!(unsafe { sim.driver().cuGraphCreate(&mut ptr::null_mut(), 0) }.is_err());
        Ok(())
    });
}

#[test]
fn it_reports_a_driver_call_from_a_destructor() {
    unsafe extern "C" fn destructor(driver: *mut c_void) {
        // SAFETY: the driver outlives the call that runs this, and the place is valid.
        let _ = unsafe { (*driver.cast::<Driver>()).cuDeviceGetCount(&mut 0) };
    }
    reports("cuDeviceGetCount: called from a host callback or a destructor", |t, _| {
        Ok(t.context.handle().enter(|driver| {
            let (mut object, data) = (ptr::null_mut(), ptr::from_ref(driver).cast_mut().cast());
            // SAFETY: the object has one reference, which is ours.
            unsafe {
                driver.cuUserObjectCreate(&mut object, data, Some(destructor), 1, 1)?;
                Ok(driver.cuUserObjectRelease(object, 1)?)
            }
        })?)
    });
}

#[test]
fn an_injected_fault_ends_the_work_and_success_cannot_be_injected() {
    reports("success cannot be injected", |t, sim| {
        sim.fail_next("cuMemHostAlloc", sys::CUresult::CUDA_SUCCESS);
        let buffer = PinnedBuffer::zeroed(&t.context, 1)?;
        let hold = sim.hold(t.stream.handle().as_raw());
        t.stream.submit(t.kernels.fold(&buffer, 7))?;
        sim.fail_next("cuEventSynchronize", sys::CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
        refused(t.stream.synchronize(), ErrorKind::DeviceFault, &[]);
        drop(hold);
        refused(buffer.read(), ErrorKind::DeviceFault, &[]);
        // SAFETY: the buffer is alive, and nothing runs after a fault.
        assert_eq!(unsafe { *ptr::with_exposed_provenance::<u32>(buffer.address() as usize) }, 0);
        Ok(())
    });
}

#[test]
fn it_reports_a_loop_whose_body_has_separate_parts() {
    use sys::CUgraphConditionalNodeType as Kind;
    reports("in several parts", |t, _| {
        let outcome = handles::Graph::new(t.context.handle())?.edit(|graph| {
            // SAFETY: the loop goes into the outermost graph, and the branches into its body, after nothing.
            let add = |to, kind| unsafe {
                raw_conditional(graph, (to, &[]), kind, raw_handle(graph, 0)?)
            };
            let (_, body) = add(graph.as_raw(), Kind::CU_GRAPH_COND_TYPE_WHILE)?;
            (0..2).try_for_each(|_| add(body, Kind::CU_GRAPH_COND_TYPE_IF).map(drop))?;
            let flags = sys::CUgraphInstantiate_flags(0);
            Ok(handles::Executable::instantiate(graph, flags, handles::Teardown::WhenIdle)?)
        });
        assert!(outcome.is_err());
        Ok(())
    });
}

#[test]
fn a_call_that_waits_only_for_an_event_and_a_free_is_no_stall() {
    on_sim(Options::default(), |t, sim| {
        let event = cuda_graph::Event::new(&t.context)?;
        for _ in 0..100 {
            let (mut pinned, word) = (PinnedBuffer::pin(&t.context, &mut vec![0u8])?, t.word(0)?);
            drop(word);
            t.stream.record(&event)?;
            pinned.unpin()?;
        }
        assert_eq!(sim.stalls(), [""; 0]);
        Ok(())
    });
}
