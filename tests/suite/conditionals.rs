//! Conditional nodes in a definition: what they run, what they own, and how they change.

use cuda_graph::*;
use cuda_suite::{Kernels, Probe, Rig, folded, refused, run, run_as_12_4};

/// A condition that takes the value of `word`, and the node that sets it.
fn reading(t: &Rig, graph: &mut Graph, word: &DeviceBuffer<u32>) -> Result<(Condition, Node)> {
    let condition = graph.condition("word", 0)?;
    let set = graph.add(t.kernels.set_condition(&condition, word), &[])?;
    Ok((condition, set))
}

/// A loop of three passes over `work`. Returns the node of that, and the loop's.
fn three_passes(t: &Rig, work: impl Into<Operation>) -> Result<(Graph, Node, Node)> {
    let (mut graph, count) = (Graph::new(&t.context)?, t.word(0)?);
    let (again, start) = (graph.condition("again", 1)?, graph.add(Fill::new(&count, 3)?, &[])?);
    let (looping, body) = graph.add_while(&again, &[&start])?;
    let (node, down) =
        (graph.add(work, &[&body])?, graph.add(t.kernels.count_down(&count), &[&body])?);
    graph.add(t.kernels.set_condition(&again, &count), &[&node, &down])?;
    Ok((graph, node, looping))
}

/// What one launch makes of a `state` of zero.
fn from_zero(t: &Rig, exec: &Executable, state: &DeviceBuffer<u32>) -> Result<u32> {
    t.stream.submit(Fill::new(state, 0)?)?;
    Ok(t.after(exec, state)?[0])
}

#[test]
fn each_kind_of_branch_runs_the_body_that_its_condition_picks() {
    type Add = fn(&mut Graph, &Condition, &[&Node]) -> Result<(Node, Vec<Node>)>;
    let kinds: [(Add, [Option<u32>; 5]); 3] = [
        (
            |g, c, after| g.add_if(c, after).map(|(n, b)| (n, vec![b])),
            [None, Some(1), Some(1), Some(1), Some(1)],
        ),
        (
            |g, c, after| g.add_if_else(c, after).map(|(n, b)| (n, b.into())),
            [2, 1, 1, 1, 1].map(Some),
        ),
        (|g, c, after| g.add_switch(c, 3, after), [Some(1), Some(2), Some(3), None, None]),
    ];
    cuda_suite::run_from(sys::Version::new(13, 0), |t| {
        for (add, picked) in kinds {
            let (mut graph, word, state) = (Graph::new(&t.context)?, t.word(0)?, t.word(0)?);
            let (condition, set) = reading(t, &mut graph, &word)?;
            let (node, bodies) = add(&mut graph, &condition, &[&set])?;
            for (body, value) in bodies.iter().zip(1..) {
                graph.add(t.kernels.fold(&state, value), &[body])?;
            }
            graph.add(t.kernels.fold(&state, 9), &[&node])?;
            let exec = graph.instantiate()?;
            for (value, picked) in [0, 1, 2, 256, u32::MAX].into_iter().zip(picked) {
                t.stream.submit(Fill::new(&word, value)?)?;
                assert_eq!(from_zero(t, &exec, &state)?, folded(0, picked.into_iter().chain([9])));
            }
        }
        Ok(())
    });
}

#[test]
fn an_initial_value_holds_once_in_each_launch() {
    run(|t| {
        let (state, zero) = (t.word(0)?, t.word(0)?);
        let (mut graph, first, _) = three_passes(t, t.kernels.fold(&state, 1))?;
        let inner = graph.condition("inner", 1)?;
        let (_, body) = graph.add_while(&inner, &[&first])?;
        let fold = graph.add(t.kernels.fold(&state, 2), &[&body])?;
        graph.add(t.kernels.set_condition(&inner, &zero), &[&fold])?;
        let exec = graph.instantiate()?;
        for _ in 0..2 {
            assert_eq!(from_zero(t, &exec, &state)?, folded(0, [1, 2, 1, 1]));
        }
        Ok(())
    });
}

#[test]
fn bodies_are_listed_read_and_printed() {
    cuda_suite::run_from(sys::Version::new(13, 0), |t| {
        let mut graph = Graph::new(&t.context)?;
        let (condition, set) = reading(t, &mut graph, &t.word(0)?)?;
        let (node, [then, otherwise]) = graph.add_if_else(&condition, &[&set])?;
        let inner = graph.add(Operation::empty(), &[&otherwise])?;
        assert_eq!(graph.nodes(), [set, node.clone()]);
        assert_eq!(graph.children(&node)?, [then.clone(), otherwise.clone()]);
        assert_eq!(
            (graph.children(&then)?, graph.children(&otherwise)?),
            (vec![], vec![inner.clone()])
        );
        assert_eq!((graph.dependencies(&inner)?, graph.edges().len()), (vec![], 1));
        assert_eq!(graph.params(&node)?, NodeParams::Conditional(ConditionalKind::IfElse));
        assert_eq!((graph.params(&then)?, then.label()), (NodeParams::Body, Some("word/then")));
        let dot = graph.to_dot()?;
        for part in ["word\\nif/else", "label=\"word/else\"", "n1 -> n4 [style=dotted]"] {
            assert!(dot.contains(part), "{part} is not in {dot}");
        }
        Ok(())
    });
}

#[test]
fn the_nodes_of_a_body_are_updated_and_disabled_while_launches_are_in_flight() {
    run(|t| {
        let state = t.word(0)?;
        let (mut graph, node, _) = three_passes(t, t.kernels.fold(&state, 1))?;
        let (mut exec, twin) =
            (graph.instantiate()?, three_passes(t, t.kernels.fold(&state, 4))?.0);
        let gate = t.gate()?;
        exec.launch(&t.stream)?;
        exec.update_node(&node, t.kernels.fold(&state, 2))?;
        exec.launch(&t.stream)?;
        exec.set_enabled(&node, false)?;
        exec.launch(&t.stream)?;
        exec.set_enabled(&node, true)?;
        graph.update_node(&node, t.kernels.fold(&state, 3))?;
        for source in [&graph, &twin] {
            exec.update(source)?;
            exec.launch(&t.stream)?;
        }
        gate.open();
        assert_eq!(
            state.to_vec()?,
            [folded(0, [1, 2, 3, 4].into_iter().flat_map(|value| [value; 3]))]
        );
        Ok(())
    });
}

#[test]
fn a_body_holds_copies_fills_and_child_graphs_and_they_can_be_updated() {
    run(|t| {
        let (state, out) = (t.word(0)?, PinnedBuffer::<u32>::zeroed(&t.context, 1)?);
        let (mut graph, fill, _) = three_passes(t, Fill::new(&state, 1)?)?;
        let child = graph.embed(&t.graph_of(t.kernels.fold(&state, 2))?.0, &[&fill])?;
        let copy = graph.add(Transfer::new(&state, &out)?, &[&child])?;
        let mut exec = graph.instantiate()?;
        exec.launch(&t.stream)?;
        assert_eq!(*out.read()?, [5]);

        let other = PinnedBuffer::<u32>::zeroed(&t.context, 1)?;
        exec.update_node(&fill, Fill::new(&state, 2)?)?;
        exec.update_child(&child, &t.graph_of(t.kernels.fold(&state, 1))?.0)?;
        exec.update_node(&copy, Transfer::new(&state, &other)?)?;
        let guard = other.write()?;
        refused(exec.launch(&t.stream), ErrorKind::Guarded, &[]);
        drop(guard);
        exec.launch(&t.stream)?;
        assert_eq!((other.read()?[0], out.read()?[0]), (7, 5));
        Ok(())
    });
}

#[test]
fn a_body_can_use_an_allocation_that_its_node_follows() {
    run(|t| {
        let (mut graph, out) = (Graph::new(&t.context)?, t.word(0)?);
        let ((scratch, ready), yes) = (graph.allocate::<u32>(1, &[])?, graph.condition("yes", 1)?);
        let (_, body) = graph.add_if(&yes, &[&ready])?;
        let fold = graph.add(t.kernels.fold(&scratch, 7), &[&body])?;
        graph.add(Transfer::new(&scratch, &out)?, &[&fold])?;

        let early = graph.condition("early", 1)?;
        let (_, early) = graph.add_if(&early, &[])?;
        graph.add(Operation::empty(), &[&early])?;
        let added = graph.add(t.kernels.fold(&scratch, 1), &[&early]);
        refused(added, ErrorKind::InvalidArgument, &["does not follow"]);
        let free = graph.free(&scratch, &[])?;
        assert_eq!(graph.dependencies(&free)?[0].label(), Some("yes"));
        assert_eq!(t.after(&graph.instantiate()?, &out)?, [7]);
        Ok(())
    });
}

#[test]
fn removing_a_conditional_node_releases_its_bodies_and_frees_its_condition() {
    run(|t| {
        let (mut graph, state, (probe, owner)) =
            (Graph::new(&t.context)?, t.word(0)?, Probe::new());
        let yes = graph.condition("yes", 1)?;
        let (node, body) = graph.add_if(&yes, &[])?;
        let inner = graph.add(t.kernels.fold(&state, 1).keep(owner), &[&body])?;
        refused(
            graph.add_while(&yes, &[]),
            ErrorKind::InvalidArgument,
            &["`yes`", "a node already"],
        );
        probe.assert_held();
        graph.remove(&node)?;
        probe.assert_cleaned_up();
        for gone in [&body, &inner] {
            refused(graph.add(Operation::empty(), &[gone]), ErrorKind::Removed, &[]);
        }
        let error =
            refused(graph.instantiate(), ErrorKind::InvalidArgument, &["no conditional node"]);
        assert_eq!(error.label(), Some("yes"));

        let (_, body) = graph.add_if(&yes, &[])?;
        graph.add(t.kernels.fold(&state, 2), &[&body])?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [2]);
        Ok(())
    });
}

#[test]
fn an_executable_that_is_dropped_in_flight_stalls_no_thread_and_lets_go_while_the_device_is_busy() {
    run(|t| {
        let (state, other, (probe, owner)) = (t.word(0)?, t.word(0)?, Probe::new());
        let (graph, ..) = three_passes(t, t.kernels.fold(&state, 1).keep(owner))?;
        let (exec, beside) = (graph.instantiate()?, Stream::non_blocking(&t.context)?);
        let (bystander, _) = t.exec_of(t.kernels.fold(&other, 1))?;
        let gate = t.gate()?;
        exec.launch(&t.stream)?;
        let (done, busy) = (t.stream.completion()?, t.gate()?);

        drop((exec, graph));
        probe.assert_held();
        bystander.launch(&beside)?;
        beside.submit(t.kernels.fold(&other, 2))?;
        gate.open();
        done.wait()?;
        probe.assert_cleaned_up();
        busy.open();
        beside.synchronize()?;
        assert_eq!((state.to_vec()?, other.to_vec()?), (vec![13], vec![5]));
        Ok(())
    });
}

#[test]
fn a_graph_with_conditions_has_one_executable_at_a_time_and_no_copies() {
    run(|t| {
        let state = t.word(0)?;
        let (graph, ..) = three_passes(t, t.kernels.fold(&state, 1))?;
        let first = graph.instantiate()?;
        refused(graph.instantiate(), ErrorKind::Unsupported, &["conditions", "one executable"]);
        refused(graph.try_clone(), ErrorKind::Unsupported, &["conditions"]);
        refused(
            Graph::new(&t.context)?.embed(&graph, &[]),
            ErrorKind::Unsupported,
            &["conditions"],
        );
        first.launch(&t.stream)?;
        drop(first);
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, [1; 6])]);
        Ok(())
    });
}

#[test]
fn a_twin_with_other_conditional_nodes_is_refused_and_then_rebuilt() {
    run(|t| {
        let state = t.word(0)?;
        let twin = |is_swapped: bool, initial: u32| -> Result<Graph> {
            let mut graph = Graph::new(&t.context)?;
            let mut conditions = [graph.condition("a", initial)?, graph.condition("b", 0)?];
            conditions.rotate_left(is_swapped.into());
            for (condition, value) in conditions.iter().zip(1..) {
                let (_, body) = graph.add_if(condition, &[])?;
                graph.add(t.kernels.fold(&state, value), &[&body])?;
            }
            Ok(graph)
        };
        let mut exec = twin(false, 0)?.instantiate()?;
        assert_eq!(from_zero(t, &exec, &state)?, 0);
        exec.update(&twin(false, 1)?)?;
        refused(exec.update(&twin(true, 1)?), ErrorKind::UpdateRefused, &["`b`", "condition"]);
        assert_eq!(from_zero(t, &exec, &state)?, 1);
        assert!(matches!(exec.update_or_rebuild(&twin(true, 1)?)?, Applied::Rebuilt(_)));
        assert_eq!(from_zero(t, &exec, &state)?, 2);
        Ok(())
    });
}

#[test]
fn a_condition_of_another_graph_is_refused_by_name_everywhere() {
    run(|t| {
        let word = t.word(0)?;
        let (mut graph, mut other) = (Graph::new(&t.context)?, Graph::new(&t.context)?);
        let ((ours, set), theirs) = (reading(t, &mut graph, &word)?, other.condition("theirs", 0)?);
        let (_, body) = graph.add_if(&ours, &[&set])?;
        graph.add(Operation::empty(), &[&body])?;
        let (mut exec, stray) = (graph.instantiate()?, t.kernels.set_condition(&theirs, &word));
        let outcomes = [
            graph.add_while(&theirs, &[]).map(drop),
            graph.add(&stray, &[]).map(drop),
            graph.update_node(&set, &stray),
            exec.update_node(&set, &stray),
            t.stream.submit(&stray),
            Graph::capture(&t.context, |capture| Ok(capture.stream().submit(&stray)?)).map(drop),
        ];
        for outcome in outcomes {
            refused(outcome, ErrorKind::WrongGraph, &["condition `theirs`"]);
        }

        let late = t.kernels.set_condition(&graph.condition("late", 0)?, &word);
        refused(exec.update_node(&set, &late), ErrorKind::WrongGraph, &["`late` was made after"]);
        graph.update_node(&set, &late)?;
        refused(
            exec.update(&graph),
            ErrorKind::InvalidArgument,
            &["`late` has no conditional node"],
        );
        let foreign = Kernels::load(&Rig::foreign()?.context)?.set_condition(&ours, &word);
        refused(graph.add(foreign, &[]), ErrorKind::WrongContext, &[]);
        Ok(())
    });
}

#[test]
fn bodies_nest_128_deep_and_a_switch_has_4096_cases() {
    cuda_suite::run_from(sys::Version::new(12, 8), |t| {
        let (mut graph, state) = (Graph::new(&t.context)?, t.word(0)?);
        let (last, mut body) = (graph.condition("last", 4095)?, Vec::new());
        for _ in 0..128 {
            let yes = graph.condition("yes", 1)?;
            body = vec![graph.add_if(&yes, &Vec::from_iter(&body))?.1];
        }
        graph.add(t.kernels.fold(&state, 1), &[&body[0]])?;
        refused(graph.add_if(&last, &[&body[0]]), ErrorKind::InvalidArgument, &["128 deep"]);
        for cases in [0, 4097, usize::MAX] {
            refused(
                graph.add_switch(&last, cases, &[]),
                ErrorKind::InvalidArgument,
                &["1 to 4096"],
            );
        }
        let outermost = graph.nodes().remove(0);
        let (_, cases) = graph.add_switch(&last, 4096, &[&outermost])?;
        graph.add(t.kernels.fold(&state, 2), &[&cases[4095]])?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [5]);
        Ok(())
    });
}

#[test]
fn what_an_older_driver_lacks_is_refused_with_the_version_that_has_it() {
    run_as_12_4(|t| {
        let (mut graph, state) = (Graph::new(&t.context)?, t.word(0)?);
        let yes = graph.condition("yes", 1)?;
        refused(graph.add_if_else(&yes, &[]), ErrorKind::Unsupported, &["13.0", "12.4"]);
        refused(graph.add_switch(&yes, 2, &[]), ErrorKind::Unsupported, &["12.8", "12.4"]);
        let (_, body) = graph.add_if(&yes, &[])?;
        refused(graph.instantiate(), ErrorKind::Unsupported, &["`yes/then`", "empty", "12.8"]);
        graph.add(t.kernels.fold(&state, 1), &[&body])?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [1]);
        Ok(())
    });
}

#[test]
fn a_kernel_that_has_a_twins_condition_can_still_be_changed_in_part() {
    run(|t| {
        let (state, zero) = (t.word(0)?, t.word(0)?);
        let build = || -> Result<(Graph, Node)> {
            let mut graph = Graph::new(&t.context)?;
            let (condition, set) = reading(t, &mut graph, &zero)?;
            let (_, body) = graph.add_if(&condition, &[&set])?;
            graph.add(t.kernels.fold(&state, 5), &[&body]).map(|_| (graph, set))
        };
        let (graph, set) = build()?;
        let mut exec = graph.instantiate()?;
        exec.update(&build()?.0)?;
        // SAFETY: the kernel reads one word.
        exec.change_node(&set, unsafe { Change::new().arg::<ConstPtr<u32>>(1, &t.word(1)?) })?;
        assert_eq!(t.after(&exec, &state)?, [5]);
        Ok(())
    });
}
