//! A failed driver call leaves everything as it was.

use std::{cell::RefCell, fmt::Debug};

use cuda_graph::{sys::CUresult, *};
use cuda_sim::{Options, Sim};
use cuda_suite::{Kernels, PTX, Probe, eventually, folded, on_sim, refused, simulator};

use crate::FAILURE;

fn count(sim: &Sim, kind: &str) -> usize {
    flush().unwrap();
    sim.live_objects().iter().filter(|&&live| live == kind).count()
}

/// Fails each driver call of `attempt` in turn, with `unchanged` after each, until it succeeds.
#[track_caller]
fn until_it_succeeds<T: Debug>(
    sim: &Sim,
    mut attempt: impl FnMut() -> Result<T>,
    mut unchanged: impl FnMut() -> Result<()>,
) -> Result<T> {
    for calls in 0.. {
        sim.fail_after(calls, FAILURE);
        let outcome = attempt();
        sim.cancel_failures();
        match outcome {
            Ok(value) if calls > 0 => return Ok(value),
            outcome => assert_eq!(outcome.unwrap_err().code(), Some(FAILURE)),
        }
        unchanged()?;
    }
    unreachable!()
}

#[test]
fn a_failed_instantiation_leaves_no_reference_and_no_executable() {
    on_sim(Options::default(), |t, sim| {
        let (graph, _) = t.graph_of(t.kernels.fold(&t.word(0)?, 1))?;
        let left = || (count(sim, "user object"), count(sim, "executable"));
        for function in
            ["cuUserObjectCreate", "cuGraphRetainUserObject", "cuGraphInstantiateWithParams"]
        {
            sim.fail_next(function, FAILURE);
            refused(graph.instantiate(), ErrorKind::Driver, &["instantiate a graph", function]);
            assert_eq!(left(), (1, 0));
        }
        let _exec = graph.instantiate()?;
        assert_eq!(left(), (2, 1));
        Ok(())
    });
}

#[test]
fn a_failed_whole_update_releases_the_unused_accumulator() {
    on_sim(Options::default(), |t, sim| {
        let (state, (probe, owner)) = (t.word(0)?, Probe::new());
        let (graph, node) = t.graph_of(t.kernels.fold(&state, 1))?;
        let mut exec = graph.instantiate()?;
        exec.update_node(&node, t.kernels.fold(&state, 2).keep(owner))?;
        for function in ["cuUserObjectCreate", "cuGraphRetainUserObject", "cuGraphExecUpdate"] {
            sim.fail_next(function, FAILURE);
            refused(exec.update(&graph), ErrorKind::Driver, &[function]);
            assert_eq!(count(sim, "user object"), 2, "the node's and the old accumulator");
            probe.assert_held();
        }
        exec.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [2]);
        Ok(())
    });
}

#[test]
fn a_failed_change_of_a_node_keeps_the_old_work_and_none_of_the_new_owners() {
    on_sim(Options::default(), |t, sim| {
        let (log, one) = (t.log()?, t.word(1)?);
        let (graph, node) = t.graph_of(t.kernels.append(&log, &one))?;
        let (exec, graph) = (RefCell::new(graph.instantiate()?), RefCell::new(graph));
        // Each attempt brings an owner of its own.
        let probe = RefCell::new(Probe::new().0);
        let change = || {
            let (new, owner) = Probe::new();
            probe.replace(new);
            t.kernels.fold(&one, 0).keep(owner)
        };
        let runs_as_before = |exec: &Executable| {
            probe.borrow().await_release();
            let before = t.entries(&log)?.len();
            exec.launch(&t.stream)?;
            assert_eq!(t.entries(&log)?[before..], [1]);
            assert_eq!(exec.accumulated_owners(), 0);
            Ok(())
        };
        let update_exec = || exec.borrow_mut().update_node(&node, change());
        until_it_succeeds(sim, update_exec, || runs_as_before(&exec.borrow()))?;
        probe.borrow().assert_held();

        let update_graph = || graph.borrow_mut().update_node(&node, change());
        until_it_succeeds(sim, update_graph, || runs_as_before(&graph.borrow().instantiate()?))?;
        probe.borrow().assert_held();

        let graph = RefCell::new(t.graph_of(t.kernels.append(&log, &one))?.0);
        let add = || graph.borrow_mut().add(change(), &[]);
        until_it_succeeds(sim, add, || runs_as_before(&graph.borrow().instantiate()?))?;
        probe.borrow().assert_held();
        Ok(())
    });
}

#[test]
fn a_failed_submission_queues_nothing_and_claims_nothing() {
    on_sim(Options::default(), |t, sim| {
        let state = PinnedBuffer::zeroed(&t.context, 1)?;
        let (exec, _) = t.exec_of(t.kernels.fold(&state, 1))?;
        let submissions: [&dyn Fn() -> Result<()>; 2] =
            [&|| exec.launch(&t.stream), &|| t.stream.submit(t.kernels.fold(&state, 2))];
        for (index, submit) in submissions.into_iter().enumerate() {
            let hold = sim.hold(t.stream.handle().as_raw());
            let unclaimed = || state.try_write().map(|guard| assert!(guard.is_some()));
            // It succeeds at the first failure after the work is queued: that of its fence.
            until_it_succeeds(sim, submit, unclaimed)?;
            assert!(state.try_read()?.is_none());
            drop(hold);
            assert_eq!(*state.read()?, [folded(0, 1..=index as u32 + 1)]);
        }
        Ok(())
    });
}

#[test]
fn a_failed_wait_releases_nothing() {
    on_sim(Options::default(), |t, sim| {
        let (hold, (probe, owner)) = (sim.hold(t.stream.handle().as_raw()), Probe::new());
        t.stream.submit(t.kernels.fold(&t.word(0)?, 1).keep(owner))?;
        sim.fail_next("cuEventSynchronize", FAILURE);
        refused(t.stream.synchronize(), ErrorKind::Driver, &["cuEventSynchronize"]);
        sim.fail_next("cuEventQuery", CUresult(54_321));
        eventually("the cleanup thread has met the failure", || {
            probe.assert_held();
            sim.calls("cuEventQuery") > 3
        });
        drop(hold);
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_failed_creation_leaks_nothing() {
    let sim = simulator(Options::default());
    let nothing_left = || {
        flush()?;
        assert_eq!(sim.live_objects(), [""; 0]);
        Ok(())
    };
    for function in
        ["cuDevicePrimaryCtxRetain", "cuMemPoolCreate", "cuMemPoolSetAttribute", "cuStreamCreate"]
    {
        sim.fail_next(function, FAILURE);
        refused(Context::with_driver(sim.driver(), 0), ErrorKind::Driver, &["device 0", function]);
        Result::<()>::unwrap(nothing_left());
    }
    on_sim(Options::default(), |t, sim| {
        for function in ["cuMemAllocFromPoolAsync", "cuMemcpy3DAsync", "cuStreamSynchronize"] {
            sim.fail_next(function, FAILURE);
            refused(
                DeviceBuffer::<u8>::zeroed(&t.context, 9),
                ErrorKind::Driver,
                &["9 bytes", function],
            );
        }
        for function in ["cuModuleGetFunction", "cuFuncGetParamInfo", "cuFuncGetAttribute"] {
            sim.fail_next(function, FAILURE);
            assert_eq!(Kernels::load(&t.context).err().and_then(|e| e.code()), Some(FAILURE));
        }
        Ok(())
    });
}

#[test]
fn close_reports_the_drivers_error_and_drop_swallows_it() {
    use handles::*;

    let sim = simulator(Options::default());
    let context = Context::new(sim.driver(), 0).unwrap();
    macro_rules! check {
        ($($function:literal => $handle:expr,)*) => {$(
            let handle = $handle.unwrap();
            flush().unwrap();
            sim.fail_next($function, FAILURE);
            let error = refused(handle.close(), ErrorKind::Driver, &["cannot close the", $function]);
            assert_eq!(error.code(), Some(FAILURE));
        )*};
    }
    sim.fail_next("cuGraphDestroy", FAILURE);
    drop(Graph::new(&context));
    assert_eq!((flush().is_ok(), sim.cancel_failures()), (true, 0));
    check! {
        "cuStreamDestroy" => Stream::new(&context),
        "cuEventDestroy" => Event::new(&context),
        "cuModuleUnload" => Module::from_ptx(&context, PTX),
        "cuMemFreeAsync" => DeviceMemory::zeroed(&context, 1),
        "cuMemHostUnregister" => PinnedMemory::pin(&context, &mut vec![0u8]),
        "cuMemUnmap" => PinnedMemory::zeroed(&context, 4 << 20),
        "cuUserObjectRelease" => UserObject::new(&context, ()),
        "cuGraphDestroy" => Graph::new(&context),
        "cuGraphExecDestroy" => Graph::new(&context).unwrap().edit(|g| Ok(Executable::instantiate(g, cuda_graph::sys::CUgraphInstantiate_flags(0), Teardown::AtOnce)?)),
        "cuDevicePrimaryCtxRelease" => Result::<_>::Ok(context),
    }
}

/// What the driver fails to destroy stays, so the rig cannot look for leaks.
#[test]
fn whichever_call_of_a_close_fails_the_launch_in_flight_runs() -> cuda_suite::Outcome {
    let sim = simulator(Options::default());
    let t = cuda_suite::Rig::new(&cuda_graph::Context::with_driver(sim.driver(), 0)?)?;
    crate::fail_each_call(|arm, struck| {
        let (word, gate) = (t.word(0)?, t.gate()?);
        let (exec, _) = t.exec_of(t.kernels.fold(&word, 1))?;
        exec.launch(&t.stream)?;
        arm(&sim);
        let closed = exec.close();
        assert!(struck(&sim) || closed.is_ok());
        assert!(closed.err().is_none_or(|error| error.code() == Some(FAILURE)));
        gate.open();
        assert_eq!((word.to_vec()?, sim.violations()), (vec![1], vec![]));
        Ok(())
    })
}
