//! cudarc's own objects, and the pitfalls that `docs/guide/cudarc.md` names.

use std::{
    ptr,
    sync::{Arc, Mutex},
};

use cuda_graph::{
    Custody::{Adopted, Borrowed},
    *,
};
use cuda_suite::{Outcome, PTX, Probe, Rig, eventually, folded, refused, run, wants_gpu};
use cudarc::{
    cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N},
    driver::{
        CudaContext, CudaFunction, CudaGraph, CudaSlice, CudaStream, DevicePtr as _, DriverError,
        LaunchConfig, PushKernelArg, sys as theirs,
    },
    nvrtc::Ptx,
};

/// A stream as each library has it, and the suite's `fold` as cudarc has.
#[derive(Clone)]
struct Both {
    stream: Arc<CudaStream>,
    ours: Stream,
    fold: CudaFunction,
}

impl Both {
    fn on(t: &Rig, stream: Arc<CudaStream>) -> Result<Self, Box<dyn std::error::Error>> {
        let fold = stream.context().load_module(Ptx::from_src(PTX))?.load_function("fold")?;
        // SAFETY: the clone keeps the stream alive.
        let ours = unsafe {
            Stream::from_raw(&t.context, stream.cu_stream().cast(), Borrowed(stream.clone()))
        }?;
        Ok(Self { stream, ours, fold })
    }

    fn fold(&self, state: &CudaSlice<u32>, value: u32) -> Result<(), DriverError> {
        let one = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        assert!(!state.is_empty());
        // SAFETY: one thread touches the first element.
        unsafe { self.stream.launch_builder(&self.fold).arg(state).arg(&value).launch(one) }
            .map(drop)
    }

    fn borrow<T: Pod + Send>(&self, slice: &Arc<CudaSlice<T>>) -> Result<DeviceBuffer<T>> {
        let (context, address) = (self.ours.context(), slice.device_ptr(&self.stream).0);
        // SAFETY: the clone keeps it alive, and the tests use it only on this stream.
        unsafe { DeviceBuffer::from_raw(context, address, slice.len(), Borrowed(slice.clone())) }
    }

    /// # Safety
    /// As for [`Capture::foreign`]. The kernel is kept.
    unsafe fn capture(&self, work: impl FnOnce(&mut Foreign) -> CallbackResult) -> Result<Graph> {
        let captured = Graph::capture_with(
            self.ours.context(),
            CaptureOptions::new().on(&self.ours),
            |capture| {
                // SAFETY: the caller's promise.
                Ok(unsafe {
                    capture.foreign(|foreign| work(foreign.keep(Arc::new(self.fold.clone()))))
                }?)
            },
        );
        captured.map(|(graph, _)| graph)
    }
}

fn await_drops(device: &Arc<CudaContext>) {
    eventually("all of cudarc's objects are dropped", || Arc::strong_count(device) == 1);
}

/// cudarc keeps the errors of its drops for later, so each test ends by asking for those.
fn with_cudarc(test: impl FnOnce(&Rig, &Arc<CudaContext>) -> Outcome) {
    assert!(wants_gpu(), "set CUDA_SUITE_BACKEND=gpu");
    run(|t| {
        let device = CudaContext::new(0)?;
        // SAFETY: the tests order their streams themselves.
        unsafe { device.disable_event_tracking() };
        test(t, &device)?;
        await_drops(&device);
        Ok(device.check_err()?)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cudarcs_buffers_kernels_events_and_every_kind_of_stream_can_be_dropped_in_flight() {
    with_cudarc(|t, device| {
        for kind in 0..3 {
            let stream = match kind {
                0 => device.new_stream()?,
                1 => device.default_stream(),
                _ => device.per_thread_stream(),
            };
            let (both, out) = (Both::on(t, stream)?, PinnedBuffer::zeroed(&t.context, 1)?);
            let (state, event) =
                (Arc::new(both.stream.clone_htod(&[1u32])?), device.new_event(None)?);
            // SAFETY: the owners keep them alive, and one thread touches the first element.
            let (event, launch) = unsafe {
                let (raw, owner) = (both.fold.cu_function().cast(), Borrowed(both.fold.clone()));
                let fold = Kernel::<(DevicePtr<u32>, u32)>::from_raw(&t.context, raw, owner)?;
                let event = Event::from_raw(&t.context, event.cu_event().cast(), Borrowed(event))?;
                (event, fold.launch(Grid::new(1, 1), (&both.borrow(&state)?, 3)))
            };
            let (alive, gate) = (Arc::downgrade(&state), t.gate_on(&both.ours)?);
            both.fold(&state, 2)?;
            t.exec_of(launch)?.0.launch(&both.ours)?;
            both.ours.submit(Transfer::new(&both.borrow(&state)?, &out)?)?;
            both.ours.record(&event)?;
            drop((both, state));
            flush()?;
            assert!(alive.strong_count() > 0 && !event.is_done()?);
            gate.open();
            assert_eq!(*out.read()?, [folded(1, [2, 3])]);
            // The module's drop waits for the device, and so would wait for the next gate.
            drop(event);
            await_drops(device);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn our_stream_and_buffer_can_be_lent_to_cudarc_and_its_allocation_adopted() {
    with_cudarc(|t, device| {
        let word = t.word(1)?;
        // SAFETY: ours outlive the loans, and the slice is leaked and not freed.
        let (both, slice) = unsafe {
            let both = Both::on(t, device.wrap_borrowed_stream(t.stream.handle().as_raw().cast()))?;
            let slice = both.stream.upgrade_device_ptr::<u32>(word.address(), 1);
            (both, slice)
        };
        both.fold(&slice, 2)?;
        let copy = both.stream.clone_dtod(&slice)?.leak();
        slice.leak();
        // SAFETY: nothing else has it, and it is used behind its allocation.
        let adopted = unsafe { DeviceBuffer::<u32>::from_raw(&t.context, copy, 1, Adopted(())) }?;
        t.stream.submit(t.kernels.fold(&adopted, 3))?;
        assert_eq!((word.to_vec()?, adopted.to_vec()?), (vec![5], vec![18]));
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_context_of_cudarcs_that_is_not_primary_can_be_borrowed() {
    with_cudarc(|t, _| {
        let (device, (probe, owner)) = (CudaContext::new_non_primary(0, 0)?, Probe::new());
        let (driver, raw) = (t.context.handle().driver(), device.cu_ctx().cast());
        // SAFETY: the owner keeps it alive. cudarc has left it current, which this undoes.
        let rig = unsafe {
            driver.cuCtxPopCurrent(&mut ptr::null_mut())?;
            Rig::new(&Context::from_raw(driver, raw, Borrowed((device, owner)))?)?
        };
        let state = rig.word(1)?;
        assert_eq!(rig.after(&rig.exec_of(rig.kernels.fold(&state, 2))?.0, &state)?, [5]);
        drop((rig, state));
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_that_cudarc_has_captured_can_be_launched_and_changed_after_all_else_is_dropped() {
    struct Captured(CudaGraph);
    // SAFETY: it is only dropped, by one thread.
    unsafe impl Send for Captured {}

    with_cudarc(|t, device| {
        let both = Both::on(t, device.new_stream()?)?;
        let (state, other) = (Arc::new(both.stream.clone_htod(&[1u32])?), t.word(0)?);
        both.stream
            .begin_capture(theirs::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        both.fold(&state, 2)?;
        let captured =
            Captured(both.stream.end_capture(theirs::CUgraphInstantiate_flags(0))?.unwrap());
        let (graph, exec) = (captured.0.cu_graph().cast(), captured.0.cu_graph_exec().cast());
        let owner = Arc::new(Mutex::new((captured, state.clone(), both.fold.clone())));
        // SAFETY: the owner keeps both alive, with all that they use.
        let (graph, exec) = unsafe {
            (
                Graph::from_raw(&t.context, graph, Borrowed(owner.clone()), |_| ())?,
                Executable::from_raw(&t.context, exec, Borrowed(owner))?,
            )
        };
        let mut changed = graph.instantiate()?;
        changed.update_node(&graph.nodes()[0], t.kernels.fold(&other, 9))?;
        let (stream, word) = (both.ours.clone(), both.borrow(&state)?);
        drop((both, state, graph));
        [&exec, &changed, &exec].into_iter().try_for_each(|exec| exec.launch(&stream))?;
        drop((exec, changed));
        stream.synchronize()?;
        assert_eq!((word.to_vec()?, other.to_vec()?), (vec![folded(1, [2, 2])], vec![9]));
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU and cuBLAS"]
fn a_step_with_cudarcs_temporaries_and_a_cublas_product_follows_its_parameter_and_leaks_nothing() {
    const SIDE: usize = 64;
    with_cudarc(|t, device| {
        let both = Both::on(t, device.new_stream()?)?;
        let (blas, out) = (
            Arc::new(CudaBlas::new(both.stream.clone())?),
            PinnedBuffer::<f32>::zeroed(&t.context, SIDE * SIDE)?,
        );
        let mut plan = Replay::builder(&t.context);
        let (value, result, stream) =
            (plan.parameter("value", 1.0f32), out.clone(), both.stream.clone());
        let record = move |capture: &Capture, v: &Values| {
            let (side, alpha) = (SIDE as i32, *v.get(value)?);
            let (transa, transb, beta) = (CUBLAS_OP_N, CUBLAS_OP_N, 0.0);
            let product = GemmConfig {
                transa,
                transb,
                m: side,
                n: side,
                k: side,
                alpha,
                lda: side,
                ldb: side,
                beta,
                ldc: side,
            };
            let driver = result.context().handle().driver();
            // SAFETY: the matrices are the work's own, have that size, and are written first.
            unsafe {
                capture.foreign(|work| {
                    let (ones, mut square) =
                        (stream.alloc::<f32>(SIDE * SIDE)?, stream.alloc::<f32>(SIDE * SIDE)?);
                    driver.cuMemsetD32Async(
                        ones.device_ptr(&stream).0,
                        1f32.to_bits(),
                        SIDE * SIDE,
                        work.stream(),
                    )?;
                    blas.gemm(product, &ones, &ones, &mut square)?;
                    work.keep(blas.clone()).returns(square.leak(), &result);
                    Ok(())
                })
            }?;
            Ok(())
        };
        plan.capture_with("square", CaptureOptions::new().on(&both.ours), record, &[]);
        let mut replay = plan.build()?;
        for alpha in [1.0, 1.0, 2.0, 0.5] {
            // SAFETY: any factor does.
            let applied = unsafe { replay.rebind().set(value, alpha) }.apply()?;
            assert!(matches!(applied, Applied::Unchanged | Applied::Patched(1)), "{applied}");
            assert_eq!(replay.blocks()[0].not_imported, None);
            (0..3).try_for_each(|_| replay.launch(&both.ours))?;
            assert!(out.read()?.iter().all(|&sum| sum == alpha * SIDE as f32));
        }
        let (profile, ()) = replay.profile(|replay| replay.launch(&both.ours))?;
        let steps = profile.steps();
        assert!(steps.len() >= 3 && steps.iter().all(|it| it.runs == 1), "{profile}");
        assert!(steps.iter().any(|it| it.name.contains("gemm")), "{profile}");
        assert_eq!(replay.compare_with_plain(&both.ours)?, None);
        replay.set_checking(debug::Checking::Floats).and_then(|()| replay.launch(&both.ours))?;
        assert!(out.read()?.iter().all(|&sum| sum == 0.5 * SIDE as f32));
        drop(replay);
        assert_eq!(t.graph_memory()?, 0);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_table_that_cudarc_uploads_from_a_temporary_is_refused() {
    with_cudarc(|t, device| {
        let both = Both::on(t, device.new_stream()?)?;
        let upload = |_: &mut Foreign| Ok(both.fold(&both.stream.clone_htod(&vec![1u32; 4])?, 1)?);
        // SAFETY: the graph is refused.
        refused(
            unsafe { both.capture(upload) },
            ErrorKind::Unowned,
            &["node 1 is a copy", "16 bytes"],
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_slice_that_cudarc_allocates_in_a_capture_and_keeps_is_refused() {
    with_cudarc(|t, device| {
        let (both, mut result) = (Both::on(t, device.new_stream()?)?, None);
        let keep = |_: &mut Foreign| Ok(both.fold(result.insert(both.stream.alloc_zeros(4)?), 1)?);
        // SAFETY: the graph is refused.
        refused(unsafe { both.capture(keep) }, ErrorKind::Unowned, &["16 bytes", "returns"]);
        // Its memory never existed, so there is nothing to free.
        result.map(CudaSlice::leak);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_slice_that_is_let_go_during_a_capture_of_its_stream_is_freed_afterwards() {
    with_cudarc(|t, device| {
        let both = Both::on(t, device.new_stream()?)?;
        let [state, doomed] =
            [both.stream.clone_htod(&[0u32])?, both.stream.clone_htod(&[0u32])?].map(Arc::new);
        let (word, borrowed) = (both.borrow(&state)?, both.borrow(&doomed)?);
        drop(doomed);
        // SAFETY: the kernel uses the word, which is declared.
        let graph = unsafe {
            both.capture(|work| {
                drop(borrowed);
                flush()?;
                work.writes(&word);
                Ok(both.fold(&state, 4)?)
            })
        }?;
        assert_eq!(graph.nodes().len(), 1);
        graph.instantiate()?.launch(&both.ours)?;
        assert_eq!(both.stream.clone_dtoh(&*state)?, [4]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn event_tracking_fails_a_capture() {
    with_cudarc(|t, device| {
        // SAFETY: tracking only adds order.
        unsafe { device.enable_event_tracking() };
        let both = Both::on(t, device.new_stream()?)?;
        let mut tracked = both.stream.alloc_zeros::<u32>(1)?;
        // SAFETY: the graph is refused.
        let captured = unsafe { both.capture(|_| Ok(both.stream.memset_zeros(&mut tracked)?)) };
        refused(captured, ErrorKind::CaptureFailed, &["CAPTURE_INVALIDATED", "event tracking"]);
        let cause = theirs::CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
        assert_eq!(device.check_err(), Err(DriverError(cause)));
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_read_on_the_host_fails_a_capture_and_so_does_the_free_of_an_earlier_slice() {
    with_cudarc(|t, device| {
        let both = Both::on(t, device.new_stream()?)?;
        let [state, earlier] = [both.stream.alloc_zeros::<u32>(1)?, both.stream.alloc_zeros(1)?];
        // SAFETY: the graphs are refused.
        let (read, freed) = unsafe {
            let read = both.capture(|_| Ok(both.stream.clone_dtoh(&state).map(drop)?));
            let freed = both.capture(|_| {
                drop(earlier);
                Ok(both.fold(&state, 1)?)
            });
            (read, freed)
        };
        refused(read, ErrorKind::Unowned, &["would write"]);
        refused(freed, ErrorKind::CaptureFailed, &["INVALID_VALUE"]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cudarcs_module_can_go_before_the_executable_that_ran_it_is_destroyed() {
    with_cudarc(|t, device| {
        let (both, words) = (Both::on(t, device.new_stream()?)?, [t.word(0)?, t.word(0)?]);
        let ((probe, owner), raw) = (Probe::new(), both.fold.cu_function().cast());
        // SAFETY: the owner keeps it alive.
        let fold = unsafe {
            Kernel::<(DevicePtr<u32>, u32)>::from_raw(&t.context, raw, Borrowed((both, owner)))
        }?;
        let mut graph = Graph::new(&t.context)?;
        for word in &words {
            // SAFETY: one thread touches the first element.
            graph.add(unsafe { fold.launch(Grid::new(1, 1), (word, 2)) }, &[])?;
        }
        graph.instantiate()?.launch(&t.stream)?;
        drop((graph, fold));
        // The context is never idle meanwhile, so the executable stays.
        eventually("the module is unloaded", || {
            t.stream.submit(t.kernels.count_down(&words[1])).is_ok() && probe.is_released()
        });
        t.context.trim()?;
        assert_eq!(words[0].to_vec()?, [2]);
        Ok(())
    });
}
