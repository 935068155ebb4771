//! What a body cannot hold, and what cannot be done to one.

use cuda_graph::*;
use cuda_suite::{Probe, Rig, folded, refused, run};

const PATH: &str = "within `newton/body` > `full/then`";

/// A graph with an IF in a WHILE that never runs, and the body of the IF.
fn nested(t: &Rig) -> Result<(Graph, Node)> {
    let mut graph = Graph::new(&t.context)?;
    let (newton, full) = (graph.condition("newton", 0)?, graph.condition("full", 0)?);
    let (_, pass) = graph.add_while(&newton, &[])?;
    let (_, body) = graph.add_if(&full, &[&pass])?;
    Ok((graph, body))
}

#[test]
fn what_a_body_cannot_hold_is_refused_when_added_with_its_label_the_path_and_the_remedy() {
    run(|t| {
        let ((mut graph, body), event) = (nested(t)?, Event::new(&t.context)?);
        let (probe, owner) = Probe::new();
        let operations: [(Operation, _); 3] = [
            (Operation::from(HostCall::new(|_| Ok(()))).keep(owner), "a host callback"),
            (EventRecord::new(&event).into(), "an event record"),
            (EventWait::new(&event).into(), "an event wait"),
        ];
        for (operation, what) in operations {
            let operation = operation.label("culprit");
            let mut child = Graph::new(&t.context)?;
            child.embed(&t.graph_of(&operation)?.0, &[])?;
            let harmless = graph.embed(&t.graph_of(Operation::empty())?.0, &[&body])?;
            let within = graph.children(&harmless)?.remove(0);
            let outcomes = [
                graph.add(&operation, &[&body]).map(drop),
                graph.add(&operation, &[&within]).map(drop),
                graph.embed(&child, &[&body]).map(drop),
                graph.update_child(&harmless, &child),
            ];
            for outcome in outcomes {
                let phrases = ["`culprit`", PATH, what, "where it runs exactly once"];
                assert_eq!(
                    refused(outcome, ErrorKind::Unsupported, &phrases).label(),
                    Some("culprit")
                );
            }
        }
        probe.await_release();
        let phrases = [PATH, "an allocation", "allocate before the loop"];
        refused(graph.allocate::<u8>(1, &[&body]), ErrorKind::Unsupported, &phrases);
        let (scratch, _) = graph.allocate::<u8>(1, &[])?;
        refused(graph.free(&scratch, &[&body]), ErrorKind::Unsupported, &[PATH, "a free"]);
        assert_eq!(graph.children(&body)?.len(), 3);
        Ok(graph.instantiate()?.launch(&t.stream)?)
    });
}

#[test]
fn no_update_gives_a_body_a_copy_with_pageable_memory() {
    run(|t| {
        let ((mut graph, body), word) = (nested(t)?, t.word(0)?);
        let pinned = PinnedBuffer::<u32>::zeroed(&t.context, 1)?;
        let copy = graph.add(Transfer::new(&word, &pinned)?.label("out"), &[&body])?;
        let child = graph.embed(&t.graph_of(Transfer::new(&word, &pinned)?)?.0, &[&copy])?;
        let mut exec = graph.instantiate()?;

        let memory = std::sync::Arc::new([0u32]);
        let (address, owner) = (memory.as_ptr() as u64, Owner::new(memory));
        // SAFETY: the owner has four bytes there, and the copy never runs.
        let change = || unsafe { Change::new().raw_destination(address, 4, owner.clone()) };
        let (mut pageable, node) = t.graph_of(Transfer::new(&word, &pinned)?)?;
        pageable.change_node(&node, change())?;
        let outcomes = [
            graph.change_node(&copy, change()),
            exec.change_node(&copy, change()),
            graph.embed(&pageable, &[&body]).map(drop),
            exec.update_child(&child, &pageable),
        ];
        for outcome in outcomes {
            refused(
                outcome,
                ErrorKind::Unsupported,
                &[PATH, "pageable memory", "device or pinned"],
            );
        }
        Ok(exec.launch(&t.stream)?)
    });
}

#[test]
fn a_body_is_no_node_to_link_change_or_remove() {
    run(|t| {
        let (mut graph, body) = nested(t)?;
        let (outside, inside) =
            (graph.add(Operation::empty(), &[])?, graph.add(Operation::empty(), &[&body])?);
        let (mut exec, empty, newton) =
            (graph.instantiate()?, Graph::new(&t.context)?, graph.nodes().remove(0));
        for node in [&body, &newton] {
            refused(graph.update_node(node, Operation::empty()), ErrorKind::UpdateRefused, &[]);
            refused(exec.update_node(node, Operation::empty()), ErrorKind::UpdateRefused, &[]);
            let outcomes = [
                graph.change_node(node, Change::new()),
                exec.change_node(node, Change::new()),
                graph.update_child(node, &empty),
                exec.update_child(node, &empty),
                exec.set_enabled(node, false),
            ];
            outcomes
                .into_iter()
                .for_each(|outcome| _ = refused(outcome, ErrorKind::InvalidArgument, &[]));
        }
        refused(graph.remove(&body), ErrorKind::InvalidArgument, &["`full/then`", "a body"]);
        let linked = graph.add_edge(&body, &inside, EdgeKind::Completion);
        refused(linked, ErrorKind::InvalidArgument, &["a body has no edges"]);
        let linked = graph.add_edge(&outside, &inside, EdgeKind::Completion);
        refused(linked, ErrorKind::WrongGraph, &["body"]);
        refused(
            graph.add(Operation::empty(), &[&body, &outside]),
            ErrorKind::WrongGraph,
            &["body"],
        );

        let child = graph.embed(&t.graph_of(Operation::empty())?.0, &[])?;
        let (within, spare) = (graph.children(&child)?.remove(0), graph.condition("spare", 0)?);
        refused(graph.add_if(&spare, &[&within]), ErrorKind::Unsupported, &["a child graph"]);
        Ok(exec.launch(&t.stream)?)
    });
}

#[test]
fn a_loop_whose_body_has_separate_parts_is_refused_until_a_kernel_joins_them() {
    run(|t| {
        let (mut graph, state, count) = (Graph::new(&t.context)?, t.word(1)?, t.word(3)?);
        let again = graph.condition("again", 1)?;
        let (_, body) = graph.add_while(&again, &[])?;
        let start = graph.add(Operation::empty(), &[&body])?;
        let work = graph.add(t.kernels.fold(&state, 5).label("work"), &[&start])?;
        let down = graph.add(t.kernels.count_down(&count).label("down"), &[&start])?;
        let set = graph.add(t.kernels.set_condition(&again, &count), &[&down])?;
        graph.add(Operation::empty(), &[&work, &set])?;
        let phrases = ["`again/body`", "`work`", "`down`", "can fault the device", "follow all"];
        refused(graph.instantiate(), ErrorKind::Unsupported, &phrases);

        // An empty node between two kernels passes their edge on.
        let between = graph.add(Operation::empty(), &[&work])?;
        graph.add_edge(&between, &set, EdgeKind::Completion)?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(1, [5; 3])]);
        Ok(())
    });
}

#[test]
fn the_end_of_a_programs_pass_joins_steps_that_have_no_edge_between_them() {
    run(|t| {
        let (state, count) = (t.word(1)?, t.word(3)?);
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.do_while(&count, |p| {
                p.run(t.kernels.fold(&state, 5)).and(p.run(t.kernels.count_down(&count)))
            })
        })?;
        let text = replay.to_text();
        assert!(text.contains("1: s1\n") && text.contains("2: [c0=w0] after 0, 1"), "{text}");
        replay.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(1, [5; 3])]);
        Ok(())
    });
}
