//! When releases happen, and what the hot paths cost in driver calls.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use cuda_graph::{sys::CUresult, *};
use cuda_sim::Options;
use cuda_suite::{Kernels, OnDrop, Rig, eventually, on_sim, refused};

#[test]
fn releases_that_would_wait_are_put_off_until_the_context_is_idle() {
    on_sim(Options::default(), |t, sim| {
        let releases = || (sim.calls("cuModuleUnload"), sim.calls("cuMemHostUnregister"));
        let pinned = PinnedBuffer::pin(&t.context, &mut vec![0u8; 100])?;
        let (kernels, gate) = (Kernels::load(&t.context)?, t.gate()?);
        drop((pinned, kernels));
        flush()?;
        assert_eq!(releases(), (0, 0));
        gate.open();
        eventually("the idle context has released both", || releases() == (1, 1));
        assert_eq!(sim.stalls(), [""; 0]);
        Ok(())
    });
}

#[test]
fn out_of_memory_the_library_reclaims_and_tries_again() {
    let mut options = Options::default();
    options.device_memory = 1000;
    on_sim(options, |t, sim| {
        for _ in 0..200 {
            let buffer = DeviceBuffer::<u8>::zeroed(&t.context, 600)?;
            t.stream.submit(Fill::new(&buffer, 1)?)?;
            t.stream.synchronize()?;
        }
        let held = DeviceBuffer::<u8>::zeroed(&t.context, 600)?;
        refused(
            DeviceBuffer::<u8>::zeroed(&t.context, 600),
            ErrorKind::OutOfMemory,
            &["600 bytes"],
        );
        assert_eq!(held.to_vec()?, [0; 600]);

        drop(PinnedBuffer::<u8>::zeroed(&t.context, 4 << 20)?);
        let unmapped = sim.calls("cuMemUnmap");
        for function in ["cuMemCreate", "cuMemHostAlloc"] {
            sim.fail_next(function, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        }
        PinnedBuffer::<u8>::zeroed(&t.context, 8 << 20)?;
        assert!(sim.calls("cuMemUnmap") > unmapped && sim.cancel_failures() == 0);
        sim.fail_next("cuGraphInstantiateWithParams", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        t.exec_of(Fill::new(&held, 2)?)?.0.launch(&t.stream)?;
        assert_eq!(held.to_vec()?, [2; 600]);
        Ok(())
    });
}

#[test]
fn launching_and_updating_a_graph_without_pinned_memory_is_one_driver_call_each() {
    on_sim(Options::default(), |t, sim| {
        let state = t.word(0)?;
        let (mut exec, node) = t.exec_of(t.kernels.fold(&state, 1))?;
        Ok(t.context.handle().enter(|_| {
            // Each also asks which context is current.
            sim.fail_after(4, CUresult::CUDA_ERROR_UNKNOWN);
            exec.update_node(&node, t.kernels.fold(&state, 2))?;
            exec.launch(&t.stream)?;
            assert_eq!(sim.cancel_failures(), 1);
            Ok(())
        })?)
    });
}

#[test]
fn a_context_dies_after_all_that_lives_in_it() {
    let sim = cuda_suite::simulator(Options::default());
    let test = || -> cuda_suite::Outcome {
        let t = cuda_suite::Rig::new(&Context::with_driver(sim.driver(), 0)?)?;
        let hold = sim.hold(t.stream.handle().as_raw());
        t.exec_of(t.kernels.fold(&t.word(0)?, 1))?.0.launch(&t.stream)?;
        drop(t);
        flush()?;
        assert_eq!(sim.calls("cuDevicePrimaryCtxRelease"), 0);
        drop(hold);
        Ok(())
    };
    test().unwrap();
    eventually("the context is released", || sim.live_objects().is_empty());
    assert_eq!((sim.calls("cuDevicePrimaryCtxRelease"), sim.violations()), (1, vec![]));
}

#[test]
fn memory_that_a_finished_launch_has_yet_to_let_go_of_is_reclaimed() {
    let mut options = Options::default();
    options.device_memory = 1000;
    on_sim(options, |t, sim| {
        for _ in 0..3 {
            let hold = sim.hold(t.stream.handle().as_raw());
            let fill = Fill::new(&DeviceBuffer::<u8>::zeroed(&t.context, 600)?, 1)?;
            t.exec_of(fill)?.0.launch(&t.stream)?;
            flush()?;
            drop(hold);
            t.stream.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn an_unload_behind_another_librarys_work_holds_up_no_flush_no_launch_and_no_other_context() {
    on_sim(Options::default(), |t, sim| {
        let (kernels, hold) = (Kernels::load(&t.context)?, crate::hold_unseen(t, sim)?);
        drop(kernels);
        eventually("the unload has begun", || sim.calls("cuModuleUnload") == 1);
        let state = t.word(0)?;
        t.stream.submit(t.kernels.fold(&state, 1))?;
        assert_eq!(state.to_vec()?, [1]);
        drop(state);
        t.await_device_bytes(0);
        flush()?;
        Rig::foreign()?.context.trim()?;
        drop(hold);
        Ok(())
    });
}

#[test]
fn an_executable_that_cannot_be_blanked_keeps_its_owners_until_the_context_is_idle() {
    on_sim(Options::default(), |t, sim| {
        let (probe, owner) = cuda_suite::Probe::new();
        let (graph, _) = t.fan(7, t.kernels.fold(&t.word(0)?, 1).keep(owner))?;
        let (exec, gate) = (graph.instantiate()?, t.gate()?);
        sim.fail_next("cuGraphExecUpdate", CUresult::CUDA_ERROR_UNKNOWN);
        drop((exec, graph));
        probe.assert_held();
        assert_eq!(sim.calls("cuGraphExecDestroy"), 0);
        gate.open();
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn an_executable_with_branches_lets_go_of_its_memory_when_the_device_is_full() {
    let mut options = Options::default();
    options.device_memory = 1008;
    on_sim(options, |t, _| {
        let fill = Fill::new(&DeviceBuffer::<u8>::zeroed(&t.context, 1000)?, 1)?;
        let (exec, gate) = (t.fan(7, fill)?.0.instantiate()?, t.gate()?);
        drop(exec);
        assert_eq!(t.device_bytes(), 0);
        gate.open();
        Ok(())
    });
}
#[test]
fn the_simulator_notes_the_calls_that_stall_and_no_drop_makes_one() {
    on_sim(Options::default(), |t, sim| {
        let dropped = || {
            let wide = t.fan(7, t.kernels.fold(&t.word(0)?, 1))?.0.instantiate()?;
            Result::<_>::Ok((wide, PinnedBuffer::pin(&t.context, &mut vec![0u8])?))
        };
        let large = PinnedBuffer::<u8>::zeroed(&t.context, 257 << 20)?;
        let (narrow, gate) = (t.fan(6, Operation::empty())?.0.instantiate()?, t.gate()?);
        drop((dropped()?, large, narrow));
        flush()?;
        assert_eq!((sim.calls("cuGraphExecDestroy"), sim.calls("cuMemUnmap")), (1, 1));
        gate.open_during(|| t.context.trim())?;
        assert_eq!(sim.stalls(), [""; 0]);

        let (wide, mut pinned) = dropped()?;
        t.gate()?.open_during(|| wide.close())?;
        t.gate()?.open_during(|| pinned.unpin())?;
        assert_eq!(sim.stalls(), ["cuGraphExecDestroy", "cuMemHostUnregister"]);
        Ok(())
    });
}

#[test]
fn the_library_never_makes_the_call_that_a_full_stream_would_block() {
    on_sim(Options::default(), |t, sim| {
        let output = PinnedBuffer::zeroed(&t.context, 1)?;
        let ((exec, _), gate) = (t.exec_of(t.kernels.fold(&output, 1))?, t.gate()?);
        std::thread::scope(|scope| {
            scope.spawn(|| (0..29).try_for_each(|_| exec.launch(&t.stream)).unwrap());
            eventually("the stream is full", || !t.stream.has_room().unwrap());
            assert!(output.try_read().unwrap().is_none());
            assert_eq!(sim.calls("cuGraphLaunch"), 28);
            gate.open();
        });
        assert_eq!(sim.stalls(), [""; 0]);
        Ok(())
    });
}

/// The driver stalls all launches to make room for more executables than it has ever had.
#[test]
fn dropped_executables_do_not_pile_up_behind_a_cleanup_that_lags() {
    struct Slow;
    impl Drop for Slow {
        fn drop(&mut self) {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
    }
    on_sim(Options::default(), |t, sim| {
        let (state, gate) = (t.word(0)?, t.gate()?);
        for (width, most) in [(2, 4), (16, 1)] {
            let graph = t.fan(width, t.kernels.fold(&state, 1))?.0;
            flush()?;
            t.context.handle().drop_later(Slow);
            for _ in 0..40 {
                let _exec = graph.instantiate()?;
                let alive = sim.live_objects().into_iter().filter(|&kind| kind == "executable");
                assert!(alive.count() <= most, "width {width}");
            }
        }
        gate.open();
        Ok(())
    });
}

#[test]
fn an_update_that_waits_on_one_device_holds_up_none_on_another() {
    let mut options = Options::default();
    options.devices = 2;
    on_sim(options, |first, sim| {
        let second = &Rig::new(&Context::with_driver(sim.driver(), 1)?)?;
        let parts = |t: &Rig| {
            let (child, mut graph) = (t.graph_of(Operation::empty())?.0, Graph::new(&t.context)?);
            let node = graph.embed(&child, &[])?;
            Result::<_>::Ok((graph.instantiate()?, node, child))
        };
        let ((mut held, node, child), (mut free, other, its_child)) =
            (parts(first)?, parts(second)?);
        let (wide, gate) = (first.fan(7, Operation::empty())?.0.instantiate()?, first.gate()?);
        std::thread::scope(|scope| {
            scope.spawn(|| wide.close().unwrap());
            eventually("the close waits", || sim.calls("cuGraphExecDestroy") == 1);
            scope.spawn(|| held.update_child(&node, &child).unwrap());
            (0..100).for_each(|_| free.update_child(&other, &its_child).unwrap());
            gate.open();
        });
        Ok(())
    });
}

#[test]
fn an_allocation_gives_up_on_a_release_that_waits_for_another_librarys_work() {
    on_sim(Options::default(), |t, sim| {
        let (kernels, foreign) = (Kernels::load(&t.context)?, Stream::non_blocking(&t.context)?);
        let (_held, hold) = (t.word(0)?, sim.hold(foreign.handle().as_raw()));
        drop(kernels);
        let all = DeviceBuffer::<u8>::zeroed(&t.context, Options::default().device_memory);
        refused(all, ErrorKind::OutOfMemory, &["MiB free"]);
        drop(hold);
        Ok(())
    });
}

#[test]
fn a_release_that_waits_on_one_device_holds_up_none_on_another() {
    let mut options = Options::default();
    options.devices = 2;
    on_sim(options, |first, sim| {
        let second = Context::with_driver(sim.driver(), 1)?;
        let (kernels, hold) = (Kernels::load(&first.context)?, crate::hold_unseen(first, sim)?);
        drop(kernels);
        eventually("the first device's release waits", || sim.stalls() == ["cuModuleUnload"]);
        drop(PinnedBuffer::pin(&second, &mut vec![0u8; 100])?);
        eventually("the second has released", || second.memory_in_use().pinned == 0);
        drop(hold);
        Ok(())
    });
}

/// On a GPU, such threads keep all others from pinning memory.
#[test]
fn leftovers_are_released_beside_many_threads_that_launch_without_a_break() {
    on_sim(Options::default(), |t, sim| {
        let is_over = Arc::new(AtomicBool::new(false));
        let launch = || {
            let (stream, fold) =
                (Stream::non_blocking(&t.context)?, t.kernels.fold(&t.word(0)?, 1));
            while !is_over.load(Relaxed) {
                stream.submit(&fold)?;
            }
            stream.synchronize()
        };
        t.context.set_memory_budget(1 << 20);
        std::thread::scope(|scope| {
            let raised = is_over.clone();
            let _stop = OnDrop::new(move || raised.store(true, Relaxed));
            (0..8).for_each(|_| drop(scope.spawn(|| launch().unwrap())));
            for count in 1..4 {
                drop(PinnedBuffer::pin(&t.context, &mut vec![0u8; 1 << 20])?);
                eventually("it is released", || sim.calls("cuMemHostUnregister") == count);
            }
            Ok(())
        })
    });
}
