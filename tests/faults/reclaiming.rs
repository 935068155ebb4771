//! When releases happen, and what the hot paths cost in driver calls.

use cuda_graph::{sys::CUresult, *};
use cuda_sim::Options;
use cuda_suite::{Kernels, Rig, eventually, on_sim, refused};

#[test]
fn releases_that_would_wait_are_put_off_until_the_context_is_idle() {
    on_sim(Options::default(), |t, sim| {
        let releases = || (sim.calls("cuModuleUnload"), sim.calls("cuMemFreeHost"));
        let small = PinnedBuffer::<u8>::zeroed(&t.context, 100)?;
        let large = PinnedBuffer::<u8>::zeroed(&t.context, 257 << 20)?;
        let (kernels, gate) = (Kernels::load(&t.context)?, t.gate()?);
        drop((small, large, kernels));
        flush()?;
        assert_eq!(releases(), (0, 0));
        gate.open();
        eventually("the idle context has released both", || releases() == (1, 1));
        // The small block and the gate's are cached until then.
        t.context.trim()?;
        assert_eq!(releases(), (1, 3));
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

        drop(PinnedBuffer::<u8>::zeroed(&t.context, 100)?);
        sim.fail_next("cuMemHostAlloc", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        PinnedBuffer::<u8>::zeroed(&t.context, 100_000)?;
        assert_eq!(sim.calls("cuMemFreeHost"), 1);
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
        let (kernels, foreign) = (Kernels::load(&t.context)?, Stream::non_blocking(&t.context)?);
        let hold = sim.hold(foreign.handle().as_raw());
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
        let (mut graph, _) = t.graph_of(t.kernels.fold(&t.word(0)?, 1).keep(owner))?;
        graph.add(t.kernels.fold(&t.word(0)?, 1), &[])?;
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

/// An executable of two independent fills.
fn branching(t: &Rig, buffer: &DeviceBuffer<u8>) -> Result<Executable> {
    let (mut graph, _) = t.graph_of(Fill::new(buffer, 1)?)?;
    graph.add(Fill::new(buffer, 1)?, &[])?;
    graph.instantiate()
}

#[test]
fn executables_with_branches_do_not_pile_up_while_the_work_has_short_pauses() {
    on_sim(Options::default(), |t, sim| {
        let (buffer, gate) = (DeviceBuffer::zeroed(&t.context, 1)?, t.gate()?);
        (0..40).try_for_each(|_| branching(t, &buffer).map(drop))?;
        flush()?;
        assert_eq!(sim.calls("cuGraphExecDestroy"), 0);
        gate.open();
        eventually("most are destroyed", || {
            t.stream.submit(Fill::new(&buffer, 2).unwrap()).unwrap();
            t.stream.synchronize().unwrap();
            sim.calls("cuGraphExecDestroy") > 40 - 16
        });
        Ok(())
    });
}

#[test]
fn an_executable_with_branches_lets_go_of_its_memory_when_the_device_is_full() {
    let mut options = Options::default();
    options.device_memory = 1008;
    on_sim(options, |t, _| {
        let (exec, gate) = (branching(t, &DeviceBuffer::zeroed(&t.context, 1000)?)?, t.gate()?);
        drop(exec);
        assert_eq!(t.device_bytes(), 0);
        gate.open();
        Ok(())
    });
}

#[test]
fn a_poll_does_not_wait_behind_a_launch_that_blocks_in_the_driver() {
    on_sim(Options::default(), |t, sim| {
        let output = PinnedBuffer::zeroed(&t.context, 1)?;
        let ((exec, _), gate) = (t.exec_of(t.kernels.fold(&output, 1))?, t.gate()?);
        std::thread::scope(|scope| {
            scope.spawn(|| (0..29).try_for_each(|_| exec.launch(&t.stream)).unwrap());
            eventually("the last launch blocks", || sim.calls("cuGraphLaunch") == 29);
            assert!(output.try_read().unwrap().is_none());
            gate.open();
        });
        Ok(())
    });
}
