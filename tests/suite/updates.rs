//! Changing executables.

use cuda_graph::{ErrorKind, Fill, Graph, Node, PinnedBuffer, Result, Transfer};
use cuda_suite::{Rig, folded, refused, run};

#[test]
fn each_launch_in_flight_keeps_the_buffer_that_it_was_queued_with() {
    run(|t| {
        let log = t.log()?;
        let (mut exec, node) = t.exec_of(t.kernels.append(&log, &t.word(0)?))?;
        let gate = t.gate()?;
        for value in 1..=20 {
            exec.update_node(&node, t.kernels.append(&log, &t.word(value)?))?;
            exec.launch(&t.stream)?;
        }
        drop((exec, node));
        gate.open();
        assert!(t.entries(&log)?.into_iter().eq(1..=20));
        Ok(())
    });
}

#[test]
fn only_nodes_that_were_instantiated_can_be_updated() {
    run(|t| {
        let state = t.word(0)?;
        let step = |value| t.kernels.fold(&state, value);
        let (mut graph, ours) = t.graph_of(step(1))?;
        let (twin, theirs) = t.graph_of(step(2).label("twin"))?;
        let mut exec = graph.instantiate()?;
        let late = graph.add(step(3).label("late"), &[])?;
        exec.update(&twin)?;

        let phrases = ["node `twin` in an executable", "not of the graph"];
        refused(exec.update_node(&theirs, step(4)), ErrorKind::WrongGraph, &phrases);
        let phrases = ["node `late`", "added after"];
        let error = refused(exec.update_node(&late, step(4)), ErrorKind::WrongGraph, &phrases);
        assert_eq!(error.label(), Some("late"));
        let fill = Fill::new(&state, 0)?;
        refused(exec.update_node(&ours, fill), ErrorKind::UpdateRefused, &["cannot become a fill"]);
        exec.launch(&t.stream)?;
        exec.update_node(&ours, step(5))?;
        exec.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(0, [2, 5])]);
        Ok(())
    });
}

#[test]
fn a_copy_changes_direction_in_a_graph_but_not_in_an_executable() {
    run(|t| {
        let (device, pinned, out) =
            (t.word(1)?, PinnedBuffer::from_slice(&t.context, &[2])?, t.word(0)?);
        let (mut graph, node) = t.graph_of(Transfer::new(&device, &out)?.label("feed"))?;
        let mut exec = graph.instantiate()?;
        let upload = Transfer::new(&pinned, &out)?;
        graph.update_node(&node, &upload)?;

        let phrases = [
            "node `feed`",
            "its source was device pool memory (D) and is now pinned memory (H)",
            "instantiate the graph again",
        ];
        for result in [exec.update_node(&node, upload), exec.update(&graph)] {
            assert_eq!(refused(result, ErrorKind::UpdateRefused, &phrases).label(), Some("feed"));
        }
        exec.update_node(&node, Transfer::new(&t.word(3)?, &out)?)?;
        exec.launch(&t.stream)?;
        assert_eq!(out.to_vec()?, [3]);
        graph.instantiate()?.launch(&t.stream)?;
        assert_eq!(out.to_vec()?, [2]);
        Ok(())
    });
}

#[test]
fn a_refused_whole_update_names_the_node_and_applies_nothing() {
    run(|t| {
        let state = t.word(0)?;
        let (mut graph, first) = t.graph_of(t.kernels.fold(&state, 1))?;
        graph.add(t.kernels.fold(&state, 2), &[&first])?;
        let mut exec = graph.instantiate()?;
        let (mut other, first) = t.graph_of(Fill::new(&state, 7)?.label("reset"))?;
        other.add(t.kernels.fold(&state, 8), &[&first])?;

        let phrases = ["node `reset`", "it was a kernel and is now a fill"];
        refused(exec.update(&other), ErrorKind::UpdateRefused, &phrases);
        exec.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(0, [1, 2])]);
        Ok(())
    });
}

/// A graph in which node `i` adds to `cells[i]` after the nodes `edges[i]`, added in `order`.
fn build(
    t: &Rig,
    edges: &[Vec<usize>],
    order: &[usize],
    cells: &[PinnedBuffer<u32>],
) -> Result<(Graph, Vec<Node>)> {
    let (mut graph, mut nodes) = (Graph::new(&t.context)?, vec![None; edges.len()]);
    for &index in order {
        let after: Vec<&Node> = edges[index].iter().flat_map(|&other| &nodes[other]).collect();
        nodes[index] = Some(graph.add(t.kernels.fold(&cells[index], 1), &after)?);
    }
    Ok((graph, nodes.into_iter().flatten().collect()))
}

/// The library must know which node of the other graph each of ours became, or a node update would
/// stop guarding the wrong buffer.
#[test]
fn after_a_whole_update_the_guarded_buffers_are_exactly_those_that_launches_write() {
    run(|t| {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..60 {
            let count = rng.usize(2..9);
            let mut edges: Vec<Vec<usize>> =
                (0..count).map(|index| (0..index).filter(|_| rng.u8(..3) == 0).collect()).collect();
            edges.iter_mut().for_each(|after| rng.shuffle(after));
            let mut order = Vec::new();
            while order.len() < count {
                let index = rng.usize(..count);
                if !order.contains(&index) && edges[index].iter().all(|other| order.contains(other))
                {
                    order.push(index);
                }
            }
            let cells = |_| PinnedBuffer::zeroed(&t.context, 1);
            let old: Vec<_> = (0..count).map(cells).collect::<Result<_>>()?;
            let new: Vec<_> = (0..count).map(cells).collect::<Result<_>>()?;
            let (graph, nodes) = build(t, &edges, &Vec::from_iter(0..count), &old)?;
            let mut exec = graph.instantiate()?;
            // In another order the ends of the graph may not pair up, and nothing changes then.
            let updated = exec.update(&build(t, &edges, &order, &new)?.0);
            assert!(
                updated.is_ok() || updated.as_ref().unwrap_err().kind() == ErrorKind::UpdateRefused
            );
            exec.update_node(&nodes[rng.usize(..count)], t.kernels.fold(&t.word(0)?, 1))?;

            let gate = t.gate()?;
            exec.launch(&t.stream)?;
            let all = || old.iter().chain(&new);
            let guarded: Vec<_> = all().map(|cell| cell.try_read().unwrap().is_none()).collect();
            gate.open();
            t.stream.synchronize()?;
            let written: Vec<_> = all().map(|cell| cell.read().unwrap()[0] == 1).collect();
            assert_eq!(guarded, written, "edges {edges:?}, added as {order:?}: {updated:?}");
            assert_eq!(written.iter().filter(|&&written| written).count(), count - 1);
        }
        Ok(())
    });
}

#[test]
fn a_fill_changes_its_kind_of_memory_and_its_element_up_to_four_bytes() {
    run(|t| {
        let (device, pinned) = (t.word(0)?, PinnedBuffer::<u8>::zeroed(&t.context, 3)?);
        let (mut exec, node) = t.exec_of(Fill::new(&device, 1)?)?;
        exec.update_node(&node, Fill::new(&pinned, 2)?)?;
        exec.launch(&t.stream)?;
        assert_eq!((device.to_vec()?, pinned.read()?.to_vec()), (vec![0], vec![2; 3]));
        let wide = Fill::new(&PinnedBuffer::zeroed(&t.context, 1)?, 1.0f64)?;
        let phrase = "it is a fill and cannot become a fill of 8-byte elements";
        refused(exec.update_node(&node, wide), ErrorKind::UpdateRefused, &[phrase]);
        Ok(())
    });
}

#[test]
fn updates_to_empty_operations_accumulate_nothing() {
    run(|t| {
        let (from, to) = (PinnedBuffer::zeroed(&t.context, 1)?, t.word(0)?);
        let (mut exec, node) = t.exec_of(Transfer::new(&from, &to)?)?;
        for _ in 0..10 {
            exec.update_node(&node, Transfer::new(&from.slice(..0)?, &to.slice(..0)?)?)?;
        }
        assert_eq!(exec.accumulated_owners(), 2);
        Ok(())
    });
}
