//! Failures around other libraries' handles, futures and the cache, and two devices in one process.

use std::{ptr, thread, time::Duration};

use cuda_graph::{
    Custody::{Adopted, Borrowed},
    sys::CUresult,
    *,
};
use cuda_sim::Options;
use cuda_suite::{Probe, RawMemory, Rig, Traces, eventually, on_sim, refused};

use crate::fail_each_call;

/// The driver can crash in that call if another thread is ending the capture.
#[test]
fn a_read_never_asks_which_capture_a_stream_is_in() {
    on_sim(Options::default(), |t, sim| {
        let (lent, shared) =
            (PinnedBuffer::<u32>::zeroed(&t.context, 1)?, Stream::non_blocking(&t.context)?);
        let (_, raw) = (lent.address(), shared.handle().as_raw());
        let can_read = || {
            let asked = sim.calls("cuStreamGetCaptureInfo");
            let read =
                thread::scope(|scope| scope.spawn(|| lent.try_read().unwrap().is_some()).join());
            assert_eq!(sim.calls("cuStreamGetCaptureInfo"), asked);
            read.unwrap()
        };
        let ours = shared.handle().begin_capture(CaptureMode::ThreadLocal)?;
        eventually("a read gets past our capture", can_read);
        ours.end()?;

        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let mut graph = ptr::null_mut();
        // SAFETY: the stream is held, and the graph is the test's.
        unsafe {
            t.raw(|driver| driver.cuStreamBeginCapture(raw, mode))?;
            assert!(!can_read());
            t.raw(|driver| driver.cuStreamEndCapture(raw, &mut graph))?;
            Ok(t.raw(|driver| driver.cuGraphDestroy(graph))?)
        }
    });
}

#[test]
fn a_failed_adoption_leaves_the_handle_with_the_caller_and_drops_its_owner() {
    on_sim(Options::default(), |t, sim| {
        let (context, word) = (&t.context, t.word(0)?);
        let (driver, mut address) = (context.handle().driver(), 0);
        // SAFETY: the places are valid, and the fill fits its buffer.
        let (stream, graph, other) = unsafe {
            t.raw(|driver| driver.cuMemAlloc(&mut address, 4))?;
            (
                t.raw_handle(|driver, raw| driver.cuStreamCreate(raw, 0))?,
                t.raw_graph(|driver, stream| {
                    driver.cuMemsetD32Async(word.address(), 1, 1, stream)
                })?,
                t.raw_handle(|driver, raw| {
                    driver.cuCtxCreate(raw, ptr::null_mut(), 0, 0, 0)?;
                    driver.cuCtxPopCurrent(&mut ptr::null_mut())
                })?,
            )
        };
        let fold = t.kernels.fold.handle().as_raw();
        // SAFETY: each handle is adopted until that succeeds, and what is borrowed outlives its owner.
        let takes: [&dyn Fn(Owner) -> Result<()>; 6] = unsafe {
            [
                &|owner| Stream::from_raw(context, stream, Adopted(owner)).map(drop),
                &|owner| {
                    DeviceBuffer::<u32>::from_raw(context, address, 1, Adopted(owner)).map(drop)
                },
                &|owner| Kernel::<(u64, u32)>::from_raw(context, fold, Borrowed(owner)).map(drop),
                &|owner| Graph::from_raw(context, graph, Borrowed(owner), |_| ()).map(drop),
                &|owner| Graph::from_raw(context, graph, Adopted(owner), |_| ()).map(drop),
                &|owner| handles::Context::from_raw(driver, other, Adopted(owner)).map(drop),
            ]
        };
        let mut probes = Vec::new();
        // A failure to restore the thread's context is no failure of the call, so none is needed.
        context.handle().enter(|_| {
            for take in takes {
                let failures = (0..).take_while(|&calls| {
                    let (probe, owner) = Probe::new();
                    probes.push(probe);
                    sim.fail_after(calls, CUresult::CUDA_ERROR_UNKNOWN);
                    let outcome = take(owner);
                    sim.cancel_failures();
                    flush().unwrap();
                    outcome.is_err()
                });
                assert!(failures.count() > 0);
            }
            Ok(())
        })?;
        probes.iter().for_each(Probe::assert_cleaned_up);
        Ok(())
    });
}

#[test]
fn a_failed_rebuild_of_a_block_that_allocates_leaves_the_replay_working() {
    fail_each_call(|arm, struck| {
        on_sim(Options::default(), |t, sim| {
            let (mut plan, out) = (Replay::builder(&t.context), t.word(0)?);
            let (value, result) = (plan.parameter("value", 1u32), out.clone());
            let driver = t.context.handle().driver().clone();
            let record = move |capture: &Capture, v: &Values| {
                // SAFETY: the fill fits the allocation.
                let nodes = unsafe {
                    capture.foreign(|work| {
                        let mut address = 0;
                        driver.cuMemAllocAsync(&mut address, 4, work.stream())?;
                        let stream = work.returns(address, &result).stream();
                        Ok(driver.cuMemsetD32Async(address, *v.get(value)?, 1, stream)?)
                    })
                };
                Ok(nodes.map(drop)?)
            };
            plan.capture("step", record, &[]);
            let mut replay = plan.build()?;
            let applied = t.context.handle().enter_relaxed(|_| {
                arm(sim);
                // SAFETY: any value does.
                let applied = unsafe { replay.rebind().set(value, 2) }.apply();
                Ok((struck(sim), applied.is_ok()))
            })?;
            assert!(applied != (false, false));
            replay.launch(&t.stream)?;
            assert_eq!(out.to_vec()?, [1 + u32::from(applied.1)]);
            Ok(())
        });
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_release_that_fails_is_an_event() {
    let (sim, traces) = (cuda_suite::simulator(Options::default()), Traces::watch());
    let t = Rig::new(&Context::with_driver(sim.driver(), 0).unwrap()).unwrap();
    let (graph, _) = t.graph_of(Operation::empty()).unwrap();
    let doomed: [(Box<dyn Send>, _, _); 4] = [
        (Box::new(t.word(0).unwrap()), "cuMemFreeAsync", "device memory"),
        (Box::new(graph.instantiate().unwrap()), "cuGraphExecDestroy", "executable"),
        (Box::new(Graph::new(&t.context).unwrap()), "cuGraphDestroy", "graph"),
        (
            Box::new(Module::from_ptx(&t.context, cuda_suite::PTX).unwrap()),
            "cuModuleUnload",
            "module",
        ),
    ];
    for (object, function, what) in doomed {
        sim.fail_next(function, CUresult::CUDA_ERROR_ILLEGAL_STATE);
        drop(object);
        let phrases =
            ["WARN cuda_handles::cleanup: a release failed", what, function, "ILLEGAL_STATE"];
        eventually("the failure is reported", || traces.take(&phrases) > 0);
    }
}

#[test]
fn a_failed_question_to_the_driver_loses_none_of_a_thousand_pending_futures() {
    on_sim(Options::default(), |t, sim| {
        let (word, hold) = (t.word(0)?, sim.hold(t.stream.handle().as_raw()));
        tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(async {
            let mut tasks = Vec::new();
            for _ in 0..1000 {
                t.stream.submit(t.kernels.fold(&word, 1))?;
                tasks.push(tokio::spawn(t.stream.completion()?));
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
            // One failure wakes all, and each then goes back to sleep.
            sim.fail_next("cuEventQuery", CUresult::CUDA_ERROR_UNKNOWN);
            let asked = sim.calls("cuEventQuery");
            while sim.calls("cuEventQuery") < asked + 1100 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            drop(hold);
            let mut failures = 0;
            for task in tasks {
                failures += usize::from(task.await?.is_err());
            }
            assert!(failures <= 1);
            Ok(())
        })
    });
}

#[test]
fn two_devices_capture_replay_and_are_awaited_side_by_side() {
    let mut options = Options::default();
    options.devices = 2;
    on_sim(options, |first, sim| {
        let second = &Rig::new(&Context::with_driver(sim.driver(), 1)?)?;
        let memory = RawMemory::new(second, &[0; 4])?;
        // SAFETY: it has one word.
        let (strayed, theirs) =
            unsafe { (memory.borrow::<u32>(first, 0, 1), memory.borrow(second, 0, 1)?) };
        refused(strayed, ErrorKind::WrongContext, &["on device 1"]);
        // SAFETY: the rig keeps the context alive.
        let same = unsafe {
            Context::from_raw(sim.driver(), second.context.handle().as_raw(), Borrowed(()))
        }?;
        assert_eq!((same.handle().ordinal(), &same), (1, &second.context));

        // A capture on one device does not hold back the other's owners.
        let (ours, (probe, owner)) = (first.word(0)?, Probe::new());
        let (graph, _) =
            Graph::capture_with(&first.context, CaptureOptions::new().on(&first.stream), |c| {
                drop(second.context.foreign_owner(owner));
                probe.assert_cleaned_up();
                Ok(first.kernels.foreign_fold(c, &ours, 1)?)
            })?;
        refused(graph.instantiate()?.launch(&second.stream), ErrorKind::WrongContext, &[]);
        refused(Transfer::new(&ours, &theirs), ErrorKind::WrongContext, &[]);

        let mut cache = ReplayCache::new(CacheBudget { replays: 1, bytes: usize::MAX });
        let (hold, mut steps) = (sim.hold(first.stream.handle().as_raw()), Vec::new());
        for (device, (t, word)) in [(first, &ours), (second, &theirs)].into_iter().enumerate() {
            let (mut plan, kernels, word) =
                (Replay::builder(&t.context), t.kernels.clone(), word.clone());
            plan.capture("step", move |c, _| Ok(kernels.foreign_fold(c, &word, 5).map(drop)?), &[]);
            steps.push(
                cache
                    .get_or_build(&device, || Ok((plan.build()?, ())))?
                    .0
                    .launch_with_outputs(&t.stream)?,
            );
        }
        tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
            steps.remove(1).await?;
            assert!(!steps[0].is_done()?);
            drop(hold);
            steps.remove(0).await
        })?;
        assert_eq!((ours.to_vec()?, theirs.to_vec()?), (vec![5], vec![5]));
        Ok(())
    });
}

#[test]
fn a_launch_beside_our_wait_succeeds_and_one_that_fails_beside_a_raw_wait_is_still_guarded() {
    on_sim(Options::default(), |t, sim| {
        for (function, is_raw) in [("cuEventSynchronize", false), ("cuStreamSynchronize", true)] {
            let state = PinnedBuffer::<u32>::zeroed(&t.context, 1)?;
            let (exec, _) = t.exec_of(t.kernels.fold(&state, 1))?;
            let (hold, before) = (sim.hold(t.stream.handle().as_raw()), sim.calls(function));
            let raw_wait = || {
                // SAFETY: the stream is alive.
                t.raw(|driver| unsafe { driver.cuStreamSynchronize(t.stream.handle().as_raw()) })
            };
            let launched = thread::scope(|scope| {
                scope.spawn(|| if is_raw { raw_wait() } else { t.stream.synchronize() }.unwrap());
                eventually("the other thread waits", || sim.calls(function) > before);
                let launched = exec.launch(&t.stream);
                assert!(state.try_read().unwrap().is_none());
                drop(hold);
                launched
            });
            match is_raw {
                true => _ = refused(launched, ErrorKind::Driver, &["may run all the same"]),
                false => launched?,
            }
            assert_eq!(*state.read()?, [1]);
        }
        Ok(())
    });
}

#[test]
fn a_read_of_lent_memory_fails_no_launch_on_the_borrowed_default_stream() {
    on_sim(Options::default(), |t, sim| {
        // SAFETY: the default stream needs no owner.
        let default =
            unsafe { Stream::from_raw(&t.context, std::ptr::null_mut(), Custody::Borrowed(())) }?;
        let (lent, state) = (t.word(7)?, t.word(0)?);
        let ((exec, _), _) = (t.exec_of(t.kernels.fold(&state, 1))?, lent.address());
        exec.launch(&default)?;
        let waits = || sim.calls("cuEventSynchronize") + sim.calls("cuStreamSynchronize");
        let (hold, before) = (sim.hold(default.handle().as_raw()), waits());
        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(lent.to_vec().unwrap(), [7]));
            eventually("the read waits", || waits() > before);
            exec.launch(&default).map(|()| drop(hold))
        })?;
        assert_eq!(state.to_vec()?, [cuda_suite::folded(0, [1, 1])]);
        Ok(())
    });
}
