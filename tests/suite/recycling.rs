//! Dropped executables: which are destroyed at once, and what the others carry into their next use.

use std::{
    thread,
    time::{Duration, Instant},
};

use cuda_graph::*;
use cuda_suite::{Gate, Probe, Rig, Traces, eventually, folded, refused, run};
use fastrand::Rng;

/// Keeps the context from falling idle, so that dropped executables stay.
fn keep_busy(t: &Rig) -> Result<Gate> {
    // The first instantiation of a wider graph than any before can wait for the device.
    let (graph, _) = t.fan(16, t.kernels.fold(&t.word(0)?, 1))?;
    graph.instantiate()?.launch(&t.stream)?;
    t.stream.synchronize()?;
    t.context.trim()?;
    t.gate_on(&Stream::non_blocking(&t.context)?)
}

fn spare_bytes(t: &Rig) -> Result<usize> {
    flush().map(|()| t.context.memory_in_use().dropped_device)
}

#[test]
fn no_executable_that_is_destroyed_at_once_waits_for_the_device() {
    run(|t| {
        let (mut rng, state, mut destroyed) = (Rng::with_seed(1), t.word(0)?, 0);
        let mut random = || {
            let (mut graph, mut nodes) = (Graph::new(&t.context)?, Vec::<Node>::new());
            let (reach, most, kinds) = (rng.usize(2..8), rng.usize(1..4), rng.u8(..4)..12);
            for _ in 0..rng.usize(2..16) {
                let recent = &nodes[nodes.len().saturating_sub(reach)..];
                let count = rng.usize(1..=most);
                let after = rng.choose_multiple(recent, count);
                nodes.push(match rng.u8(kinds.clone()) {
                    0 => graph.add(Fill::new(&state, 1)?, &after),
                    1 => graph.add(Operation::empty(), &after),
                    2 => graph.embed(&t.fan(rng.usize(1..3), t.kernels.fold(&state, 1))?.0, &after),
                    _ => graph.add(t.kernels.fold(&state, 1), &after),
                }?);
            }
            let exec = graph.instantiate()?;
            exec.launch(&t.stream).map(|()| exec)
        };
        for _ in 0..300 {
            let exec = random()?;
            t.stream.synchronize()?;
            let gate = t.gate()?;
            drop(exec);
            destroyed += usize::from(spare_bytes(t)? == 0);
            gate.open();
            t.context.trim()?;
        }
        assert!((100..290).contains(&destroyed), "{destroyed}");
        Ok(())
    });
}

#[test]
fn a_join_is_destroyed_at_once_only_among_kernels_behind_one_start() {
    run(|t| {
        let state = t.word(0)?;
        let kernel = || Operation::from(t.kernels.fold(&state, 1));
        let fill = Operation::from(Fill::new(&state, 1)?);
        for (start, is_kept) in [
            (Some(kernel()), false),
            (Some(fill), true),
            (Some(Operation::empty()), true),
            (None, true),
        ] {
            let mut graph = Graph::new(&t.context)?;
            let start = start.map(|start| graph.add(start, &[])).transpose()?;
            let after = Vec::from_iter(&start);
            let sides = [graph.add(kernel(), &after)?, graph.add(kernel(), &after)?];
            graph.add(kernel(), &sides.each_ref())?;
            let (exec, gate) = (graph.instantiate()?, t.gate()?);
            drop(exec);
            assert_eq!(spare_bytes(t)? > 0, is_kept);
            gate.open();
            t.context.trim()?;
        }
        Ok(())
    });
}

#[test]
fn a_recycled_executable_keeps_nothing_of_its_last_use_and_takes_every_update() {
    run(|t| {
        let (gate, mut spares) = (keep_busy(t)?, None);
        for round in 0..6 {
            let words = DeviceBuffer::<u32>::zeroed(&t.context, 12)?;
            let word = |index: usize| words.slice(index..=index);
            let fold = |index, value| Result::<_>::Ok(t.kernels.fold(&word(index)?, value + round));
            let ((defined, a), (patched, b)) = (Probe::new(), Probe::new());
            let (mut graph, root) = t.graph_of(fold(0, 1)?.keep(a))?;
            let lanes = (1..8).map(|index| graph.add(fold(index, 2)?, &[&root]));
            let lanes = lanes.collect::<Result<Vec<_>>>()?;
            let fill = graph.add(Fill::new(&word(8)?, 3 + round)?, &[&root])?;
            graph.add(Transfer::new(&word(8)?, &word(9)?)?, &[&fill])?;
            let last = graph.add(fold(10, 4)?, &[&root])?;
            let mut exec = graph.instantiate()?;
            assert_eq!(spare_bytes(t)?, 0);
            let mut expected =
                [1, 2, 2, 2, 2, 2, 2, 2, 3, 3, 4].map(|value| value + round).to_vec();
            expected.push(0);
            assert_eq!(t.after(&exec, &words)?, expected);

            t.stream.submit(Fill::new(&words, 0)?)?;
            exec.update_node(&lanes[round as usize], fold(11, 5)?.keep(b))?;
            exec.update_node(&last, fold(10, 6)?)?;
            (expected[1 + round as usize], expected[10], expected[11]) = (0, 6 + round, 5 + round);
            assert_eq!(t.after(&exec, &words)?, expected);
            t.stream.synchronize()?;
            drop((exec, graph, root, lanes, fill, last));
            defined.assert_cleaned_up();
            patched.assert_cleaned_up();
            assert_eq!(*spares.get_or_insert(spare_bytes(t)?), spare_bytes(t)?.max(1));
        }
        gate.open();
        Ok(())
    });
}

#[test]
fn a_child_whose_nodes_were_added_in_another_order_is_patched_at_the_right_node() {
    run(|t| {
        let (gate, words) = (keep_busy(t)?, DeviceBuffer::<u32>::zeroed(&t.context, 3)?);
        let fold =
            |index, value| Result::<_>::Ok(t.kernels.fold(&words.slice(index..=index)?, value));
        let child = |order: [usize; 2]| {
            let mut graph = Graph::new(&t.context)?;
            let mut nodes =
                order.map(|index| (index, graph.add(fold(index, 1).unwrap(), &[]).unwrap()));
            nodes.sort_by_key(|(index, _)| *index);
            graph.add(Operation::empty(), &[&nodes[0].1, &nodes[1].1])?;
            Result::<_>::Ok((graph, nodes[0].1.clone()))
        };
        for order in [[0, 1], [1, 0], [1, 0], [0, 1]] {
            let ((mut graph, _), (inner, first)) = (t.fan(8, Operation::empty())?, child(order)?);
            let node = graph.embed(&inner, &[])?;
            let mut exec = graph.instantiate()?;
            exec.update_child(&node, &child(order)?.0)?;
            exec.update_node(&graph.find_in(&node, &first)?, fold(2, 3)?)?;
            t.stream.submit(Fill::new(&words, 0)?)?;
            assert_eq!(t.after(&exec, &words)?, [0, 1, 3]);
            drop(exec);
            flush()?;
        }
        gate.open();
        Ok(())
    });
}

#[test]
fn an_executable_with_a_child_is_reused_unless_that_has_lost_a_node() {
    run(|t| {
        let (gate, words) = (keep_busy(t)?, DeviceBuffer::<u32>::zeroed(&t.context, 2)?);
        let chains = |value, has_gap| {
            let (mut graph, first) = t.graph_of(Operation::empty())?;
            for index in 0..2 {
                let fold = t.kernels.fold(&words.slice(index..=index)?, value);
                let start = graph.add(&fold, &[])?;
                graph.add(fold, &[&start])?;
            }
            if has_gap { graph.remove(&first) } else { Ok(()) }.map(|()| graph)
        };
        for (value, has_gap) in (1..).zip([false, false, false, true, true]) {
            let (mut graph, kept) = (Graph::new(&t.context)?, spare_bytes(t)?);
            let node = graph.embed(&chains(0, has_gap)?, &[])?;
            let mut exec = graph.instantiate()?;
            assert_eq!(spare_bytes(t)?, if has_gap { kept } else { 0 });
            exec.update_child(&node, &chains(value, has_gap)?)?;
            t.stream.submit(Fill::new(&words, 0)?)?;
            assert_eq!(t.after(&exec, &words)?, [folded(0, [value; 2]); 2]);
            t.stream.synchronize()?;
        }
        gate.open();
        Ok(())
    });
}

#[test]
fn a_child_is_not_updated_from_one_that_has_lost_other_nodes() {
    run(|t| {
        let (state, mut graph) = (t.word(0)?, Graph::new(&t.context)?);
        let node = graph.embed(&t.graph_of(t.kernels.fold(&state, 1))?.0, &[])?;
        let (mut exec, (mut other, _)) =
            (graph.instantiate()?, t.graph_of(t.kernels.fold(&state, 2))?);
        let extra = other.add(Operation::empty(), &[])?;
        other.remove(&extra)?;
        refused(exec.update_child(&node, &other), ErrorKind::UpdateRefused, &["removed nodes"]);
        assert_eq!(t.after(&exec, &state)?, [1]);
        Ok(())
    });
}

#[test]
fn a_graph_with_a_condition_and_a_child_is_instantiated_again_while_a_stream_is_held() {
    run(|t| {
        let (state, mut graph) = (t.word(0)?, Graph::new(&t.context)?);
        let condition = graph.condition("taken", 1)?;
        let (_, body) = graph.add_if(&condition, &[])?;
        graph.embed(&t.graph_of(t.kernels.fold(&state, 5))?.0, &[&body])?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [5]);
        let gate = keep_busy(t)?;
        for runs in 2..5 {
            assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, vec![5; runs])]);
        }
        gate.open();
        Ok(())
    });
}

#[test]
fn a_graph_whose_last_executable_cannot_be_destroyed_yet_waits_for_that_with_a_limit() {
    run(|t| {
        let (state, mut graph) = (t.word(0)?, Graph::new(&t.context)?);
        let (_buffer, ready) = graph.allocate::<u32>(2, &[])?;
        graph.add(t.kernels.fold(&state, 5), &[&ready])?;
        graph.add(Operation::empty(), &[&ready])?;
        let gate = keep_busy(t)?;
        drop(graph.instantiate()?);
        refused(graph.instantiate(), ErrorKind::Unsupported, &["work in flight"]);
        assert_eq!(t.after(&gate.open_during(|| graph.instantiate())?, &state)?, [5]);
        Ok(())
    });
}

#[test]
fn a_flush_between_launches_does_not_make_the_context_idle() {
    run(|t| {
        let exec = t.fan(8, t.kernels.fold(&t.word(0)?, 1))?.0.instantiate()?;
        let start = Instant::now();
        exec.launch(&t.stream)?;
        t.stream.synchronize()?;
        drop(exec);
        eventually("it is destroyed", || spare_bytes(t).unwrap() == 0);
        assert!(start.elapsed() >= Duration::from_millis(50));
        Ok(())
    });
}

#[test]
fn a_context_is_not_idle_while_another_library_has_work_on_a_shared_stream() {
    run(|t| {
        let (state, shared) = (t.word(0)?, Stream::non_blocking(&t.context)?);
        let exec = t.fan(8, t.kernels.fold(&state, 0))?.0.instantiate()?;
        assert_eq!(t.after(&exec, &state)?, [0]);
        let (gate, _flags) = t.foreign_gate_on(&shared)?;
        drop(exec);
        // Time for a release to begin.
        thread::sleep(Duration::from_millis(150));
        t.stream.submit(t.kernels.fold(&state, 5))?;
        assert_eq!(state.to_vec()?, [5]);
        assert!(spare_bytes(t)? > 0);
        gate.open();
        eventually("it is destroyed", || spare_bytes(t).unwrap() == 0);
        Ok(shared.synchronize()?)
    });
}

#[test]
fn a_node_that_was_disabled_runs_for_the_next_graph() {
    run(|t| {
        let (gate, words) = (keep_busy(t)?, DeviceBuffer::<u32>::zeroed(&t.context, 1)?);
        let (mut graph, nodes) = t.fan(8, t.kernels.fold(&t.word(0)?, 1))?;
        let last = graph.add(t.kernels.fold(&words, 1), &[&nodes[0]])?;
        graph.instantiate()?.set_enabled(&last, false)?;
        flush()?;
        assert_eq!(t.after(&graph.instantiate()?, &words)?, [1]);
        gate.open();
        Ok(())
    });
}

#[test]
fn a_recycled_conditional_has_its_new_graphs_initial_value() {
    run(|t| {
        let branch = |initial, state: &DeviceBuffer<u32>| {
            let mut graph = Graph::new(&t.context)?;
            let condition = graph.condition("taken", initial)?;
            let (_, body) = graph.add_if(&condition, &[])?;
            graph.add(t.kernels.fold(state, 5), &[&body])?;
            graph.instantiate()
        };
        let state = t.word(0)?;
        assert_eq!(t.after(&branch(1, &state)?, &state)?, [5]);
        let gate = keep_busy(t)?;
        for initial in [1, 0, 1, 1, 0, 0, 1] {
            let state = t.word(0)?;
            let exec = branch(initial, &state)?;
            assert_eq!(spare_bytes(t)?, 0);
            exec.launch(&t.stream)?;
            assert_eq!(t.after(&exec, &state)?, [folded(0, [5 * initial; 2])]);
            t.stream.synchronize()?;
            drop(exec);
            assert!(spare_bytes(t)? > 0);
        }
        gate.open();
        Ok(())
    });
}

#[test]
fn close_destroys_at_once_and_lets_queued_launches_finish() {
    run(|t| {
        let traces = Traces::watch();
        for width in [1, 16] {
            let ((probe, owner), state) = (Probe::new(), t.word(0)?);
            let (mut graph, nodes) = t.fan(width, t.kernels.fold(&t.word(0)?, 1))?;
            graph.add(t.kernels.fold(&state, 7).keep(owner), &Vec::from_iter(&nodes))?;
            let (exec, gate) = (graph.instantiate()?, t.gate()?);
            drop((graph, nodes));
            exec.launch(&t.stream)?;
            if width == 1 {
                exec.close()?;
                probe.assert_held();
                gate.open();
            } else {
                gate.open();
                t.stream.synchronize()?;
                t.gate()?.open_during(|| exec.close())?;
            }
            assert_eq!(traces.take(&["stalled", "closed"]), usize::from(width > 1));
            assert_eq!((state.to_vec()?, spare_bytes(t)?), (vec![7], 0));
            probe.assert_cleaned_up();
        }
        Ok(())
    });
}
