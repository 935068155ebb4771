//! Each driver call of the larger changes fails in turn, and what only the simulator can pose as.

use cuda_graph::{sys::CUresult, *};
use cuda_sim::Options;
use cuda_suite::{RawMemory, folded, on_sim, refused};

use crate::fail_each_call;

#[test]
fn a_change_that_cannot_be_undone_keeps_the_graph_from_running() {
    on_sim(Options::default(), |t, sim| {
        let mut graph = Graph::new(&t.context)?;
        for function in ["cuGraphKernelNodeSetAttribute", "cuGraphDestroyNode"] {
            sim.fail_next(function, CUresult::CUDA_ERROR_UNKNOWN);
        }
        refused(
            graph.add(t.kernels.fold(&t.word(0)?, 1).cooperative(), &[]),
            ErrorKind::Driver,
            &[],
        );
        refused(
            graph.instantiate(),
            ErrorKind::Driver,
            &["could not be undone", "build a new graph"],
        );
        refused(graph.try_clone(), ErrorKind::Driver, &["could not be undone"]);
        Ok(())
    });
}

#[test]
fn a_failed_set_leaves_a_replay_working_on_each_of_its_ways() {
    on_sim(Options::default(), |t, sim| {
        let (state, pinned) = (t.word(0)?, PinnedBuffer::from_slice(&t.context, &[2])?);
        let ways = [(t.word(2)?.into(), 9), (t.word(2)?.into(), 0), (AnyBuffer::from(pinned), 9)];
        for (new, owners) in ways {
            fail_each_call(|arm, struck| {
                let (mut plan, kernels, [to, word]) = (
                    Replay::builder(&t.context),
                    t.kernels.clone(),
                    [(); 2].map(|()| state.clone()),
                );
                let (source, value) = (
                    plan.parameter("source", AnyBuffer::from(t.word(1)?)),
                    plan.parameter("value", 1u32),
                );
                plan = plan.budget(Budget { owners, bytes: 1 << 20 });
                let copy = plan.add(move |v| Transfer::new(v.get(source)?, &to), &[]);
                plan.add(move |v| Ok(kernels.fold(&word, *v.get(value)?)), &[copy]);
                let mut replay = plan.build()?;
                arm(sim);
                // SAFETY: the kernel folds any value.
                let outcome = unsafe { replay.rebind().swap(source, &new).set(value, 2) }.apply();
                assert!(struck(sim) || outcome.is_ok());
                replay.launch(&t.stream)?;
                let expected = if outcome.is_ok() { 2 } else { 1 };
                assert_eq!(
                    (state.to_vec()?[0], *replay.get(value)?),
                    (folded(expected, [expected]), expected)
                );
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_rollback_that_fails_too_is_made_up_before_the_next_launch() {
    on_sim(Options::default(), |t, sim| {
        let (mut plan, state) = (Replay::builder(&t.context), t.word(0)?);
        let (value, mut last) = (plan.parameter("value", 1u32), None);
        for _ in 0..2 {
            let (kernels, state) = (t.kernels.clone(), state.clone());
            last =
                Some(plan.add(move |v| Ok(kernels.fold(&state, *v.get(value)?)), last.as_slice()));
        }
        let mut replay = plan.build()?;
        // The second patch fails, both on the short way and when it is tried again. So does the undo.
        t.context.handle().enter(|_| {
            (2..5).for_each(|calls| sim.fail_after(calls, CUresult::CUDA_ERROR_UNKNOWN));
            // SAFETY: the kernel folds any value.
            refused(unsafe { replay.rebind().set(value, 2) }.apply(), ErrorKind::Driver, &[]);
            Ok(())
        })?;
        let patches = sim.calls("cuGraphExecKernelNodeSetParams");
        replay.launch(&t.stream)?;
        assert_eq!(
            (state.to_vec()?, sim.calls("cuGraphExecKernelNodeSetParams") - patches),
            (vec![folded(0, [1, 1])], 1)
        );
        Ok(())
    });
}

#[test]
fn setting_a_parameter_calls_the_driver_once_for_each_node_that_changes() {
    on_sim(Options::default(), |t, sim| {
        let (mut plan, mut last) = (Replay::builder(&t.context), None);
        let (value, state) = (plan.parameter("value", 1u32), t.word(0)?);
        for node in 0..200 {
            let (kernels, state) = (t.kernels.clone(), state.clone());
            let describe = move |v: &Values| {
                Ok(kernels.fold(&state, if node % 70 == 0 { *v.get(value)? } else { 0 }))
            };
            last = Some(plan.add(describe, last.as_slice()));
        }
        let mut replay = plan.build()?;
        for new in [1, 2, 2] {
            // SAFETY: the kernel folds any value.
            unsafe { replay.rebind().set(value, new) }.apply()?;
        }
        let calls = ["cuGraphExecKernelNodeSetParams", "cuGraphNodeSetParams", "cuGraphExecUpdate"]
            .map(|name| sim.calls(name));
        assert_eq!(calls, [3, 0, 0]);
        Ok(())
    });
}

#[test]
fn a_unified_operand_is_managed_memory_only_with_concurrent_managed_access() {
    for has_access in [true, false] {
        let mut options = Options::default();
        options.concurrent_managed_access = has_access;
        on_sim(options, |t, _| {
            let (from, to, managed) = (t.word(1)?, t.word(0)?, RawMemory::managed(&t.context, 4)?);
            // SAFETY: the owner keeps four bytes, which the host does not use.
            let change = unsafe { Change::new().raw_source(managed.address, 4, managed.owner()) };
            let (mut graph, node) = t.captured_copy(&from, &to, 4)?;
            let mut exec = graph.instantiate()?;
            let outcomes =
                [graph.change_node(&node, change.clone()), exec.change_node(&node, change.clone())];
            let [in_graph, in_exec] = outcomes;
            if has_access {
                in_graph?;
                refused(in_exec, ErrorKind::UpdateRefused, &["is now managed memory"]);
            } else {
                for outcome in [in_graph, in_exec] {
                    refused(
                        outcome,
                        ErrorKind::ManagedMemory,
                        &["node `copy`", "device 0 lacks concurrent managed access"],
                    );
                }
            }
            assert_eq!(t.after(&exec, &to)?, [1]);
            // A device operand is not affected.
            let (mut graph, node) = t.graph_of(Transfer::new(&from, &to)?)?;
            Ok(graph.change_node(&node, change)?)
        });
    }
}

#[test]
fn a_trim_that_waits_to_destroy_an_executable_holds_up_no_other_cleanup() {
    on_sim(Options::default(), |t, sim| {
        let (wide, _) = t.fan(7, Operation::empty())?;
        let (other, word) = (t.exec_of(t.kernels.fold(&t.word(0)?, 1))?, t.word(0)?);
        let (exec, hold) = (wide.instantiate()?, crate::hold_unseen(t, sim)?);
        drop(exec);
        std::thread::scope(|scope| {
            let trim = scope.spawn(|| t.context.trim());
            cuda_suite::eventually("the trim waits", || sim.calls("cuGraphExecDestroy") == 1);
            drop((other, word));
            assert_eq!(t.device_bytes(), 4);
            drop(hold);
            trim.join().unwrap()
        })?;
        t.await_device_bytes(0);
        Ok(())
    });
}

#[test]
fn a_child_with_an_add_that_was_undone_takes_an_update_from_itself() {
    on_sim(Options::default(), |t, sim| {
        let (word, mut graph) = (t.word(0)?, Graph::new(&t.context)?);
        let (mut child, _) = t.fan(8, t.kernels.fold(&t.word(0)?, 1))?;
        sim.fail_next("cuGraphKernelNodeSetAttribute", crate::FAILURE);
        child.add(t.kernels.fold(&word, 1).cooperative(), &[]).unwrap_err();
        let last = child.add(t.kernels.fold(&word, 2), &[])?;
        let node = graph.embed(&child, &[])?;
        let mut exec = graph.instantiate()?;
        child.update_node(&last, t.kernels.fold(&word, 3))?;
        exec.update_child(&node, &child)?;
        assert_eq!(t.after(&exec, &word)?, [3]);
        Ok(())
    });
}

#[test]
fn a_graph_is_instantiated_again_while_other_executables_are_being_destroyed() {
    on_sim(Options::default(), |t, sim| {
        let (state, mut graph) = (t.word(0)?, Graph::new(&t.context)?);
        let (_buffer, ready) = graph.allocate::<u32>(2, &[])?;
        graph.add(t.kernels.fold(&state, 5), &[&ready])?;
        graph.add(Operation::empty(), &[&ready])?;
        let (exec, wide) = (graph.instantiate()?, t.fan(7, Operation::empty())?.0.instantiate()?);
        let hold = crate::hold_unseen(t, sim)?;
        drop(wide);
        cuda_suite::eventually("a destroy waits", || sim.calls("cuGraphExecDestroy") == 1);
        drop(exec);
        flush()?;
        let again = std::thread::scope(|scope| {
            let again = scope.spawn(|| graph.instantiate());
            drop(hold);
            again.join().unwrap()
        })?;
        assert_eq!(t.after(&again, &state)?, [5]);
        Ok(())
    });
}
