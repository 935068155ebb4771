//! Building graphs and changing their definitions.

use cuda_graph::{ErrorKind, Fill, Graph, Node, Stream};
use cuda_suite::{Probe, folded, refused, run};

#[test]
fn nodes_run_after_their_dependencies() {
    run(|t| {
        let (left, right, log) = (t.word(0)?, t.word(0)?, t.log()?);
        let mut graph = Graph::new(&t.context)?;
        let root = graph.add(Fill::new(&left, 1)?, &[])?;
        let a = graph.add(t.kernels.fold(&left, 2), &[&root])?;
        let b = graph.add(t.kernels.fold(&right, 9), &[&root])?;
        let join = graph.add(t.kernels.append(&log, &left), &[&a, &b])?;
        graph.add(t.kernels.append(&log, &right), &[&join])?;
        let exec = graph.instantiate()?;
        exec.launch(&t.stream)?;
        exec.launch(&t.stream)?;
        assert_eq!(t.entries(&log)?, [5, 9, 5, 36]);
        Ok(())
    });
}

#[test]
fn an_empty_graph_launches_and_updates() {
    run(|t| {
        let graph = Graph::new(&t.context)?;
        let mut exec = graph.instantiate()?;
        exec.launch(&t.stream)?;
        exec.update(&graph)?;
        assert_eq!(format!("{exec:?}"), "Executable(0 nodes)");
        Ok(())
    });
}

#[test]
fn launches_of_one_executable_never_overlap() {
    run(|t| {
        let (state, other) = (t.word(0)?, Stream::new(&t.context)?);
        let (mut exec, node) = t.exec_of(t.kernels.fold(&state, 1))?;
        let gate = t.gate()?;
        exec.launch(&t.stream)?;
        exec.update_node(&node, t.kernels.fold(&state, 2))?;
        exec.launch(&other)?;
        assert!(!other.completion()?.is_done()?);
        gate.open();
        assert_eq!(state.to_vec()?, [folded(0, [1, 2])]);
        Ok(())
    });
}

#[test]
fn a_changed_node_lets_go_of_its_old_owners_once_no_executable_has_them() {
    run(|t| {
        let (state, (first, a), (second, b)) = (t.word(0)?, Probe::new(), Probe::new());
        let (mut graph, node) = t.graph_of(t.kernels.fold(&state, 1).keep(a))?;
        let earlier = graph.instantiate()?;
        graph.update_node(&node, t.kernels.fold(&state, 2).keep(b))?;
        graph.update_node(&node, t.kernels.fold(&state, 3))?;
        second.assert_cleaned_up();
        first.assert_held();

        earlier.launch(&t.stream)?;
        graph.instantiate()?.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(0, [1, 3])]);
        drop(earlier);
        first.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn bad_dependencies_are_refused_by_name_and_add_nothing() {
    run(|t| {
        let (state, (probe, owner)) = (t.word(0)?, Probe::new());
        let (mut graph, ours) = t.graph_of(t.kernels.fold(&state, 1))?;
        let (_, theirs) = t.graph_of(t.kernels.fold(&state, 2).label("theirs"))?;
        let step = t.kernels.fold(&state, 3).label("step").keep(owner);
        let phrases = ["cannot add `step` (a kernel)", "node `theirs`", "another graph"];
        let error = refused(graph.add(&step, &[&ours, &theirs]), ErrorKind::WrongGraph, &phrases);
        assert_eq!(error.label(), Some("step"));
        refused(graph.add(step, &[&ours, &ours]), ErrorKind::InvalidArgument, &["node 0", "twice"]);
        probe.await_release();
        graph.instantiate()?.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [1]);
        Ok(())
    });
}

#[test]
fn a_node_keeps_its_label_and_its_type() {
    run(|t| {
        let state = t.word(0)?;
        let (mut graph, node): (_, Node) = t.graph_of(t.kernels.fold(&state, 1).label("step"))?;
        let (mut other, _) = t.graph_of(t.kernels.fold(&state, 2))?;
        graph.update_node(&node, t.kernels.fold(&state, 4).label("ignored"))?;
        assert_eq!(node.label(), Some("step"));

        let fill = Fill::new(&state, 0)?;
        let error = refused(graph.update_node(&node, &fill), ErrorKind::UpdateRefused, &[]);
        assert_eq!(
            error.to_string(),
            "cannot update node `step` in a graph: it is a kernel and cannot become a fill; \
             build a new graph"
        );
        refused(other.update_node(&node, fill), ErrorKind::WrongGraph, &["node `step`"]);
        graph.instantiate()?.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [4]);
        Ok(())
    });
}
