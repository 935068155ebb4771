//! What an executable owns. The paths that need an injected failure are in `faults`.

use std::{
    sync::{Arc, Barrier},
    thread,
};

use cuda_graph::{
    DeviceBuffer, ErrorKind, Executable, Fill, Graph, HostCall, Operation, Owner, PinnedBuffer,
    Transfer,
};
use cuda_suite::{Probe, RawMemory, eventually, folded, refused, run};

#[test]
fn two_executables_of_one_graph_share_nothing() {
    run(|t| {
        let state = t.word(0)?;
        let (graph, node) = t.graph_of(t.kernels.fold(&state, 1))?;
        let (mut first, mut second) = (graph.instantiate()?, graph.instantiate()?);
        let ((of_first, a), (of_second, b)) = (Probe::new(), Probe::new());
        first.update_node(&node, t.kernels.fold(&state, 2).keep(a))?;
        second.update_node(&node, t.kernels.fold(&state, 3).keep(b))?;
        let third = graph.instantiate()?;
        [&first, &second, &third].iter().try_for_each(|exec| exec.launch(&t.stream))?;
        assert_eq!(state.to_vec()?, [folded(0, [2, 3, 1])]);

        drop(first);
        of_first.assert_cleaned_up();
        of_second.assert_held();
        drop(second);
        of_second.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn executables_instantiated_on_two_threads_at_once_share_nothing() {
    run(|t| {
        let state = t.word(0)?;
        let (graph, node) = t.graph_of(t.kernels.fold(&state, 1))?;
        let start = Barrier::new(2);
        let instantiate = || {
            start.wait();
            let (mut exec, (probe, owner)) = (graph.instantiate().unwrap(), Probe::new());
            exec.update_node(&node, t.kernels.fold(&state, 2).keep(owner)).unwrap();
            (exec, probe)
        };
        let many = || (0..50).map(|_| instantiate()).collect::<Vec<_>>();
        let (ours, theirs) = thread::scope(|scope| {
            let theirs = scope.spawn(many);
            (many(), theirs.join().unwrap())
        });
        // Each goes while the graph and all that were made with or after it are alive.
        for (exec, probe) in ours.into_iter().zip(theirs).flat_map(|(a, b)| [a, b]) {
            probe.assert_held();
            drop(exec);
            probe.assert_cleaned_up();
        }
        Ok(())
    });
}

#[test]
fn an_executable_does_not_retain_the_graph_that_it_was_instantiated_from() {
    run(|t| {
        let (state, (used, a), (later, b)) = (t.word(0)?, Probe::new(), Probe::new());
        let (mut graph, node) = t.graph_of(t.kernels.fold(&state, 1).keep(a))?;
        let exec = graph.instantiate()?;
        graph.add(t.kernels.fold(&state, 2).keep(b), &[&node])?;
        drop(graph);
        later.assert_held();
        drop(node);
        later.assert_cleaned_up();

        used.assert_held();
        exec.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [1]);
        drop(exec);
        used.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn an_executable_does_not_retain_the_graph_that_it_was_updated_from() {
    run(|t| {
        let (state, (used, a), (later, b)) = (t.word(0)?, Probe::new(), Probe::new());
        let (mut exec, _) = t.exec_of(t.kernels.fold(&state, 1))?;
        let (mut graph, node) = t.graph_of(t.kernels.fold(&state, 2).keep(a))?;
        exec.update(&graph)?;
        graph.add(t.kernels.fold(&state, 3).keep(b), &[])?;
        drop((graph, node));
        later.assert_cleaned_up();

        used.assert_held();
        exec.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [2]);
        drop(exec);
        used.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn an_executable_dropped_in_flight_releases_everything_after_the_launch_and_nothing_before() {
    run(|t| {
        let (log, (defined, a), (updated, b)) = (t.log()?, Probe::new(), Probe::new());
        let (mut exec, node) = t.exec_of(t.kernels.append(&log, &t.word(1)?).keep(a))?;
        let gate = t.gate()?;
        exec.launch(&t.stream)?;
        exec.update_node(&node, t.kernels.append(&log, &t.word(2)?).keep(b))?;
        exec.launch(&t.stream)?;
        drop((exec, node));
        defined.assert_held();
        updated.assert_held();

        gate.open();
        defined.assert_cleaned_up();
        updated.assert_cleaned_up();
        t.await_device_bytes(4 * log.len());
        assert_eq!(t.entries(&log)?, [1, 2]);
        Ok(())
    });
}

#[test]
fn a_whole_update_starts_afresh_and_the_old_owners_go_after_their_launch() {
    run(|t| {
        let (log, (old, a), (new, b)) = (t.log()?, Probe::new(), Probe::new());
        let (graph, node) = t.graph_of(t.kernels.append(&log, &t.word(1)?))?;
        let mut exec = graph.instantiate()?;
        exec.update_node(&node, t.kernels.append(&log, &t.word(2)?).keep(a))?;
        let gate = t.gate()?;
        exec.launch(&t.stream)?;

        exec.update(&graph)?;
        assert_eq!((exec.accumulated_owners(), exec.accumulated_bytes()), (0, 0));
        exec.launch(&t.stream)?;
        exec.update_node(&node, t.kernels.append(&log, &t.word(3)?).keep(b))?;
        exec.launch(&t.stream)?;
        old.assert_held();
        gate.open();
        old.assert_cleaned_up();

        assert_eq!(t.entries(&log)?, [2, 1, 3]);
        new.assert_held();
        drop(exec);
        new.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_whole_update_that_changes_nothing_still_gives_a_working_accumulator() {
    run(|t| {
        let (state, (probe, owner)) = (t.word(0)?, Probe::new());
        let (graph, node) = t.graph_of(t.kernels.fold(&state, 1))?;
        let mut exec = graph.instantiate()?;
        for _ in 0..3 {
            exec.update(&graph)?;
        }
        cuda_graph::flush()?;
        exec.update_node(&node, t.kernels.fold(&state, 2).keep(owner))?;
        probe.assert_held();
        drop(exec);
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_refused_whole_update_keeps_the_old_owners_and_takes_none() {
    run(|t| {
        let (state, (old, a), (unused, b), (next, c)) =
            (t.word(0)?, Probe::new(), Probe::new(), Probe::new());
        let (mut exec, node) = t.exec_of(t.kernels.fold(&state, 1))?;
        exec.update_node(&node, t.kernels.fold(&state, 2).keep(a))?;
        let held = exec.accumulated_owners();

        let (mut longer, _) = t.graph_of(t.kernels.fold(&state, 8).keep(b))?;
        longer.add(t.kernels.fold(&state, 9), &[])?;
        let phrases = ["the executable has 1 nodes and the graph 2", "instantiate the graph again"];
        refused(exec.update(&longer), ErrorKind::UpdateRefused, &phrases);
        assert_eq!(exec.accumulated_owners(), held);
        drop(longer);
        unused.assert_cleaned_up();

        exec.launch(&t.stream)?;
        exec.update_node(&node, t.kernels.fold(&state, 3).keep(c))?;
        exec.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(0, [2, 3])]);
        old.assert_held();
        next.assert_held();
        Ok(())
    });
}

#[test]
fn node_updates_keep_every_owner_and_add_none_twice() {
    run(|t| {
        let (buffers, (first, owner)) = ([t.word(0)?, t.word(0)?], Probe::new());
        let (mut exec, node) = t.exec_of(t.kernels.fold(&buffers[0], 0))?;
        exec.update_node(&node, t.kernels.fold(&buffers[0], 0).keep(owner.clone()).keep(owner))?;
        for round in 0..1000 {
            exec.update_node(&node, t.kernels.fold(&buffers[round % 2].slice(..)?, 1))?;
        }
        // The module, the probe and two buffers.
        assert_eq!((exec.accumulated_owners(), exec.accumulated_bytes()), (4, 100 + 2 * 4));
        first.assert_held();
        Ok(())
    });
}

#[test]
fn a_node_update_that_the_driver_refuses_restores_the_old_length() {
    run(|t| {
        let (source, out, (probe, owner)) = (t.word(1)?, t.word(0)?, Probe::new());
        let (mut exec, node) = t.exec_of(Transfer::new(&source, &out)?)?;
        exec.update_node(&node, Transfer::new(&source, &out)?)?;
        let theirs = RawMemory::new(t, &[2; 4])?;
        // SAFETY: it has one word.
        let unpooled = unsafe { theirs.borrow::<u32>(t, 0, 1) }?;
        let upload = Transfer::new(&unpooled, &out)?.keep(owner.clone());
        let error = refused(exec.update_node(&node, upload), ErrorKind::UpdateRefused, &[]);
        assert!(error.code().is_some(), "the driver was asked");
        assert_eq!((exec.accumulated_owners(), exec.accumulated_bytes()), (2, 8));
        exec.launch(&t.stream)?;
        assert_eq!(out.to_vec()?, [1]);

        // What was taken out again does not pass for held.
        exec.update_node(&node, Transfer::new(&source, &out)?.keep(owner))?;
        probe.assert_held();
        drop(unpooled);
        eventually("the refused operand is released", || Arc::strong_count(&theirs) == 1);
        Ok(())
    });
}

/// Destroying such an executable makes the driver wait for the device.
#[test]
fn an_executable_with_branches_lets_go_of_its_owners_while_the_device_stays_busy() {
    run(|t| {
        let ((defined, a), (updated, b)) = (Probe::new(), Probe::new());
        let (output, mut graph) = (PinnedBuffer::zeroed(&t.context, 1)?, Graph::new(&t.context)?);
        let large = DeviceBuffer::<u32>::zeroed(&t.context, 1 << 20)?;
        let pinned = || PinnedBuffer::zeroed(&t.context, 1);
        let branches: [Operation; 7] = [
            t.kernels.fold(&t.word(0)?, 1).keep(a).into(),
            Fill::new(&large, 1)?.into(),
            Fill::new(&pinned()?, 1)?.into(),
            Transfer::new(&pinned()?, &t.word(0)?)?.into(),
            Transfer::new(&t.word(0)?, &pinned()?)?.into(),
            Transfer::new(&t.word(0)?, &t.word(0)?)?.into(),
            HostCall::new(|_| Ok(())).into(),
        ];
        let roots: Vec<_> =
            branches.into_iter().map(|op| graph.add(op, &[])).collect::<Result<_, _>>()?;
        let join = graph.add(t.kernels.fold(&output, 1), &Vec::from_iter(&roots))?;
        let mut exec = graph.instantiate()?;
        exec.update_node(&join, t.kernels.fold(&output, 2).keep(b))?;

        let first = t.gate()?;
        exec.launch(&t.stream)?;
        drop((exec, graph, roots, join, large));
        defined.assert_held();
        updated.assert_held();
        let second = t.gate()?;
        first.open();
        defined.assert_cleaned_up();
        updated.assert_cleaned_up();
        t.await_device_bytes(0);
        assert_eq!(*output.read()?, [2]);
        t.stream.submit(t.kernels.fold(&output, 3))?;
        second.open();
        Ok(())
    });
}

#[test]
fn a_lent_executable_refuses_to_hoard_what_is_dropped_until_a_whole_update() {
    run(|t| {
        let (state, large) = (t.word(0)?, || Owner::with_bytes(Arc::new(()), 100 << 20));
        let (graph, node) = t.graph_of(t.kernels.fold(&state, 1))?;
        let (mut exec, in_use) = (graph.instantiate()?, [(); 20].map(|()| large()));
        exec.as_raw();
        let patch = |exec: &mut Executable, value, owner| {
            exec.update_node(&node, t.kernels.fold(&state, value).keep(owner))
        };
        in_use.iter().try_for_each(|owner| patch(&mut exec, 2, owner.clone()))?;
        let taken = (0..20).take_while(|_| patch(&mut exec, 3, large()).is_ok()).count();
        assert!((2..=4).contains(&taken), "{taken}");
        refused(
            patch(&mut exec, 4, large()),
            ErrorKind::OutOfMemory,
            &["as_raw", "whole `update`"],
        );
        assert_eq!(t.after(&exec, &state)?, [3]);
        exec.update(&graph)?;
        patch(&mut exec, 5, large())?;
        assert_eq!(t.after(&exec, &state)?, [folded(3, [5])]);
        Ok(())
    });
}
