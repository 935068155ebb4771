//! Where and when other libraries' objects are dropped.

use std::{
    ffi::CString,
    ptr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use cuda_graph::{
    sys::{CUstream_flags, CUstreamCaptureMode},
    *,
};
use cuda_suite::{OnDrop, PTX, Probe, eventually, on_sim, run};

const PATIENCE: Duration = Duration::from_secs(20);

#[test]
fn an_owner_is_dropped_on_the_cleanup_thread_with_its_context_current() {
    run(|t| {
        let ((sender, seen), driver) = (mpsc::channel(), t.context.handle().driver().clone());
        drop(t.context.foreign_owner(OnDrop::new(move || {
            let mut current = ptr::null_mut();
            // SAFETY: the place is valid.
            unsafe { driver.cuCtxGetCurrent(&mut current) }.unwrap();
            sender.send((thread::current().name().map(String::from), current.addr())).unwrap();
        })));
        let expected = (Some("cuda-cleanup".into()), t.context.handle().as_raw().addr());
        assert_eq!(seen.recv_timeout(PATIENCE)?, expected);
        Ok(())
    });
}

#[test]
fn owners_wait_for_the_end_of_our_capture_and_of_one_on_a_lent_stream() {
    run(|t| {
        let state = t.word(0)?;
        let (probes, owners): (Vec<_>, Vec<_>) = (0..3).map(|_| Probe::new()).unzip();
        let owners = Vec::from_iter(owners.into_iter().map(|owner| t.context.foreign_owner(owner)));
        Graph::capture(&t.context, |capture| {
            drop(owners);
            probes.iter().for_each(Probe::assert_held);
            Ok(capture.submit(t.kernels.fold(&state, 1))?)
        })?;
        flush()?;
        assert!(probes.iter().all(Probe::is_released));

        for stream in [Stream::non_blocking(&t.context)?, Stream::new(&t.context)?] {
            let (raw, (probe, owner)) = (stream.handle().as_raw(), Probe::new());
            let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
            // SAFETY: the stream is alive, and the graph is the test's.
            t.raw(|driver| unsafe {
                let mut graph = ptr::null_mut();
                driver.cuStreamBeginCapture(raw, mode)?;
                drop(t.context.foreign_owner(owner));
                probe.assert_held();
                driver.cuStreamEndCapture(raw, &mut graph)?;
                driver.cuGraphDestroy(graph)
            })?;
            probe.assert_cleaned_up();
        }
        Ok(())
    });
}

#[test]
fn a_capture_waits_for_a_drop_that_is_under_way_but_not_for_ever() {
    run(|t| {
        let (state, model) = (t.word(0)?, Arc::new(Mutex::new(())));
        let capture = || Graph::capture(&t.context, |c| Ok(c.submit(t.kernels.fold(&state, 1))?));

        let ((started, has_started), (report, reported)) = (mpsc::channel(), mpsc::channel());
        let (context, (go_on, may_go_on)) = (t.context.handle().clone(), mpsc::channel::<()>());
        drop(t.context.foreign_owner(OnDrop::new(move || {
            started.send(()).unwrap();
            // This ends early only if the capture has begun.
            let _ = may_go_on.recv_timeout(Duration::from_millis(20));
            report.send(context.has_captures()).unwrap();
        })));
        has_started.recv_timeout(PATIENCE)?;
        Graph::capture(&t.context, |capture| {
            drop(go_on);
            assert!(!reported.recv_timeout(PATIENCE)?);
            Ok(capture.submit(t.kernels.fold(&state, 1))?)
        })?;

        let ((started, has_started), theirs) = (mpsc::channel(), model.clone());
        let locked = model.lock().unwrap();
        drop(t.context.foreign_owner(OnDrop::new(move || {
            started.send(()).unwrap();
            drop(theirs.lock());
        })));
        has_started.recv_timeout(PATIENCE)?;
        let (graph, _) = capture()?;
        drop(locked);
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [1]);
        Ok(())
    });
}

#[test]
fn captures_that_always_overlap_make_room_for_an_owner() {
    run(|t| {
        let (state, (probe, owner), begun) = (t.word(0)?, Probe::new(), AtomicUsize::new(0));
        let owner = t.context.foreign_owner(owner);
        // Each capture lasts until the other thread's next has begun, if that is soon.
        let capture_until_released = || {
            eventually("the owner is released", || {
                let record = |capture: &Capture| {
                    let (number, start) = (begun.fetch_add(1, SeqCst) + 1, Instant::now());
                    while begun.load(SeqCst) == number
                        && start.elapsed() < Duration::from_millis(200)
                    {
                        thread::sleep(Duration::from_millis(1));
                    }
                    Ok(capture.submit(t.kernels.fold(&state, 1))?)
                };
                Graph::capture(&t.context, record).is_ok() && probe.is_released()
            });
        };
        thread::scope(|scope| {
            scope.spawn(capture_until_released);
            scope.spawn(capture_until_released);
            eventually("both threads capture", || begun.load(SeqCst) > 2);
            drop(owner);
        });
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_panic_in_one_drop_does_not_keep_the_next_from_running() {
    run(|t| {
        let (probe, owner) = Probe::new();
        drop(t.context.foreign_owner(OnDrop::new(|| std::panic::resume_unwind(Box::new(())))));
        drop(t.context.foreign_owner(owner));
        probe.assert_cleaned_up();
        Ok(())
    });
}

/// As NCCL does, the library attaches state to the graph, and its handle's drop waits for that to end.
#[test]
fn what_is_kept_outlasts_what_the_library_attaches_however_the_capture_ends() {
    #[derive(Clone, Copy, PartialEq)]
    enum Ending {
        NodeRemoved,
        Error,
        Panic,
    }
    unsafe extern "C" fn destructor(state: *mut std::ffi::c_void) {
        // SAFETY: it is the box from below, and the driver gives it back once.
        drop(unsafe { Box::from_raw(state.cast::<mpsc::Sender<()>>()) });
    }
    run(|t| {
        for ending in [Ending::NodeRemoved, Ending::Error, Ending::Panic] {
            let (word, (state, ended), (report, reported)) =
                (t.word(0)?, mpsc::channel::<()>(), mpsc::channel());
            let handle = OnDrop::new(move || report.send(ended.recv_timeout(PATIENCE)).unwrap());
            // SAFETY: the fill fits its buffer, and the graph takes the object's one reference.
            let record = || unsafe {
                t.foreign_graph(|driver, work| {
                    let stream = work.keep(Arc::new(handle)).writes(&word).stream();
                    let (mut status, mut graph, mut object) =
                        (sys::CUstreamCaptureStatus(0), ptr::null_mut(), ptr::null_mut());
                    let (nodes, data) = (ptr::null_mut(), ptr::null_mut());
                    driver.cuStreamGetCaptureInfo(
                        stream,
                        &mut status,
                        &mut 0,
                        &mut graph,
                        nodes,
                        data,
                        &mut 0,
                    )?;
                    let state = Box::into_raw(Box::new(state)).cast();
                    driver.cuUserObjectCreate(&mut object, state, Some(destructor), 1, 1)?;
                    driver.cuGraphRetainUserObject(graph, object, 1, 1)?;
                    driver.cuMemsetD32Async(word.address(), 1, 1, stream)?;
                    match ending {
                        Ending::NodeRemoved => Ok(()),
                        Ending::Error => Err(sys::Error::NoDevice),
                        Ending::Panic => std::panic::resume_unwind(Box::new(())),
                    }
                })
            };
            match std::panic::catch_unwind(std::panic::AssertUnwindSafe(record)) {
                Ok(Ok((mut graph, nodes))) => graph.remove(&nodes[0]).and_then(|()| flush())?,
                _ => assert!(ending != Ending::NodeRemoved),
            }
            assert_eq!(
                reported.recv_timeout(2 * PATIENCE)?,
                Err(mpsc::RecvTimeoutError::Disconnected)
            );
        }
        Ok(())
    });
}

#[test]
fn a_capture_waits_for_the_module_that_an_idle_context_is_unloading_and_for_no_other() {
    on_sim(Default::default(), |t, sim| {
        let (state, flags) = (t.word(0)?, CUstream_flags::CU_STREAM_NON_BLOCKING.0);
        let modules = [Module::from_ptx(&t.context, PTX)?, Module::from_ptx(&t.context, PTX)?];
        // SAFETY: the place is valid.
        let unseen = t.raw_handle(|driver, raw| unsafe { driver.cuStreamCreate(raw, flags) })?;
        let (hold, is_held) = (sim.hold(unseen).unwrap(), AtomicBool::new(true));
        let unloads = || sim.calls("cuModuleUnload");
        drop(modules);
        eventually("an unload waits for the stream", || unloads() == 1);
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(200));
                is_held.store(false, SeqCst);
                drop(hold);
            });
            Graph::capture(&t.context, |capture| {
                assert_eq!((is_held.load(SeqCst), unloads()), (false, 1));
                Ok(capture.submit(t.kernels.fold(&state, 1))?)
            })
        })?;
        eventually("the other is unloaded", || unloads() == 2);
        // SAFETY: the stream is the test's.
        t.raw(|driver| unsafe { driver.cuStreamDestroy(unseen) })?;
        Ok(())
    });
}

#[test]
fn a_drop_that_waits_for_the_device_holds_up_no_other_cleanup() {
    run(|t| {
        let (driver, ptx) = (t.context.handle().driver().clone(), CString::new(PTX)?);
        let (image, none) = (ptx.as_ptr().cast(), ptr::null_mut());
        // SAFETY: the text is terminated, and there are no options.
        let raw = t.raw_handle(|d, raw| unsafe {
            d.cuModuleLoadDataEx(raw, image, 0, none, none.cast())
        })?;
        let raw = AtomicPtr::new(raw);
        // SAFETY: nothing else has the module.
        let module =
            OnDrop::new(move || unsafe { driver.cuModuleUnload(raw.into_inner()) }.unwrap());
        let (gate, held) = (t.gate()?, t.context.memory_in_use().device);
        drop(t.context.foreign_owner(module));
        for _ in 0..3 {
            let ((ours, owner), (theirs, foreign)) = (Probe::new(), Probe::new());
            t.context.handle().drop_later(owner);
            drop((t.context.foreign_owner(foreign), t.word(0)?));
            ours.assert_cleaned_up();
            theirs.assert_cleaned_up();
            eventually("the word is freed", || t.context.memory_in_use().device == held);
        }
        gate.open();
        Ok(())
    });
}

#[test]
fn a_flush_covers_slow_drops_and_all_that_they_release_in_turn() {
    run(|t| {
        let (probe, mut owner) = Probe::new();
        for is_slow in [false, true, false, false, true] {
            owner = t.context.foreign_owner(OnDrop::new(move || {
                thread::sleep(Duration::from_millis(if is_slow { 40 } else { 0 }));
                drop(owner);
            }));
        }
        drop(owner);
        flush()?;
        assert!(probe.is_released());
        Ok(())
    });
}

#[test]
fn many_drops_that_wait_take_few_threads_and_hold_up_none_of_our_own() {
    run(|t| {
        let (model, begun) = (Arc::new(Mutex::new(())), Arc::new(AtomicUsize::new(0)));
        let locked = model.lock().unwrap();
        for (model, begun) in vec![(model.clone(), begun.clone()); 1000] {
            drop(t.context.foreign_owner(OnDrop::new(move || {
                begun.fetch_add(1, SeqCst);
                drop(model.lock());
            })));
        }
        eventually("the drops have begun", || begun.load(SeqCst) >= 16);
        let (probe, owner) = Probe::new();
        t.context.handle().drop_later(owner);
        probe.assert_cleaned_up();
        assert_eq!(begun.load(SeqCst), 16);
        drop(locked);
        flush()?;
        assert_eq!(begun.load(SeqCst), 1000);
        Ok(())
    });
}

#[test]
fn a_long_list_of_slow_drops_holds_up_no_other_cleanup_and_a_flush_covers_it_all() {
    run(|t| {
        for (count, milliseconds) in [(200, 5), (200, 200)] {
            let (dropped, (probe, owner)) = (Arc::new(AtomicUsize::new(0)), Probe::new());
            for dropped in vec![dropped.clone(); count] {
                drop(t.context.foreign_owner(OnDrop::new(move || {
                    thread::sleep(Duration::from_millis(milliseconds));
                    dropped.fetch_add(1, SeqCst);
                })));
            }
            eventually("the drops have begun", || dropped.load(SeqCst) > 0);
            t.context.handle().drop_later(owner);
            probe.assert_cleaned_up();
            assert!(dropped.load(SeqCst) < count);
            flush()?;
            assert_eq!(dropped.load(SeqCst), count);
        }
        Ok(())
    });
}

#[test]
fn a_flush_ends_while_slow_drops_keep_coming() {
    run(|t| {
        let (dropped, is_over) = (Arc::new(AtomicUsize::new(0)), AtomicBool::new(false));
        let keep_the_list_filled = || {
            for made in (0..5000).take_while(|_| !is_over.load(SeqCst)) {
                eventually("there is room", || made < dropped.load(SeqCst) + 20);
                let dropped = dropped.clone();
                drop(t.context.foreign_owner(OnDrop::new(move || {
                    thread::sleep(Duration::from_millis(3));
                    dropped.fetch_add(1, SeqCst);
                })));
            }
        };
        thread::scope(|scope| {
            let filler = scope.spawn(keep_the_list_filled);
            eventually("the drops have begun", || dropped.load(SeqCst) > 10);
            flush().unwrap();
            assert!(!filler.is_finished(), "the flush waited for the very last drop");
            is_over.store(true, SeqCst);
        });
        Ok(flush()?)
    });
}

#[test]
fn the_slow_drop_of_a_contexts_owner_holds_up_no_other_cleanup() {
    run(|t| {
        let ((go_on, may_go_on), (probe, owner)) = (mpsc::channel::<()>(), Probe::new());
        let slow = Custody::Borrowed(OnDrop::new(move || _ = may_go_on.recv()));
        // SAFETY: a null handle is refused.
        let null = unsafe {
            handles::Context::from_raw(t.context.handle().driver(), ptr::null_mut(), slow)
        };
        assert_eq!(null.unwrap_err().kind(), ErrorKind::InvalidArgument);
        drop(t.context.foreign_owner(owner));
        probe.assert_cleaned_up();
        drop(go_on);
        Ok(())
    });
}
