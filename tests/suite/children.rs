//! Clones and child nodes.

use cuda_graph::*;
use cuda_suite::{Probe, Rig, folded, refused, run};

#[test]
fn a_clone_keeps_its_owners_and_changes_by_itself() {
    run(|t| {
        let (state, (probe, owner)) = (t.word(0)?, Probe::new());
        let (mut graph, first) =
            t.graph_of(t.kernels.fold(&state, 1).label("first").keep(owner))?;
        let second = graph.add(t.kernels.fold(&state, 2), &[&first])?;
        let mut clone = graph.try_clone()?;
        let late = graph.add(t.kernels.fold(&state, 3), &[&second])?;
        refused(
            clone.find(&late),
            ErrorKind::WrongGraph,
            &["node 2", "not in the graph that was copied"],
        );
        refused(clone.remove(&second), ErrorKind::WrongGraph, &[]);
        let twins = [clone.find(&first)?, clone.find(&second)?];
        assert_eq!((twins[0].label(), &clone.nodes()[..]), (Some("first"), &twins[..]));

        clone.update_node(&twins[1], t.kernels.fold(&state, 4))?;
        graph.instantiate()?.launch(&t.stream)?;
        t.stream.synchronize()?;
        drop((graph, second, late));
        assert_eq!(t.after(&clone.instantiate()?, &state)?, [folded(0, [1, 2, 3, 1, 4])]);
        clone.remove(&twins[0])?;
        refused(clone.find(&first), ErrorKind::Removed, &["node `first`"]);
        probe.assert_held();
        drop(first);
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn each_embedding_keeps_the_childs_owners_until_it_is_removed() {
    run(|t| {
        let (state, (probe, owner)) = (t.word(0)?, Probe::new());
        let child = t.graph_of(t.kernels.fold(&state, 2).keep(owner))?.0.label("block");
        let (mut graph, first) = t.graph_of(t.kernels.fold(&state, 1))?;
        let once = graph.embed(&child, &[&first])?;
        let twice = graph.embed(&child, &[&once])?;
        drop(child);
        assert_eq!((once.label(), graph.params(&once)?), (Some("block"), NodeParams::Child));
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, [1, 2, 2])]);
        graph.remove(&twice)?;
        probe.assert_held();
        graph.remove(&once)?;
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn nodes_within_children_can_be_changed_in_the_graph_and_in_executables() {
    run(|t| {
        let (state, (probe, owner)) = (t.word(0)?, Probe::new());
        let (leaf, original) = t.graph_of(t.kernels.fold(&state, 1).keep(owner))?;
        let (mut middle, mut graph) = (Graph::new(&t.context)?, Graph::new(&t.context)?);
        let in_middle = middle.embed(&leaf, &[])?;
        let outer = graph.embed(&middle, &[])?;
        let node = graph.find_in(&outer, &middle.find_in(&in_middle, &original)?)?;
        assert_eq!(graph.children(&graph.children(&outer)?[0])?, std::slice::from_ref(&node));
        drop((leaf, original, middle, in_middle));

        graph.update_node(&node, t.kernels.fold(&state, 2))?;
        probe.assert_cleaned_up();
        let added = graph.add(t.kernels.fold(&state, 3), &[&node])?;
        refused(
            graph.add(Operation::empty(), &[&node, &outer]),
            ErrorKind::WrongGraph,
            &["same child graph"],
        );
        refused(
            graph.add_edge(&outer, &added, EdgeKind::Completion),
            ErrorKind::WrongGraph,
            &["same child graph"],
        );
        let mut exec = graph.instantiate()?;
        exec.launch(&t.stream)?;
        exec.update_node(&node, t.kernels.fold(&state, 4))?;
        exec.set_enabled(&added, false)?;
        exec.launch(&t.stream)?;
        graph.remove(&node)?;
        assert_eq!(t.after(&graph.try_clone()?.instantiate()?, &state)?, [folded(0, [2, 3, 4, 3])]);
        Ok(())
    });
}

#[test]
fn updating_a_child_swaps_its_owners_and_its_guarded_memory() {
    run(|t| {
        let cells = [(); 2].map(|()| PinnedBuffer::zeroed(&t.context, 1).unwrap());
        let [(old, a), (new, b), (parents, c)] = [(); 3].map(|()| Probe::new());
        let (mut graph, first) = t.graph_of(t.kernels.fold(&t.word(0)?, 1).keep(c))?;
        let node = graph.embed(&t.graph_of(t.kernels.fold(&cells[0], 1).keep(a))?.0, &[&first])?;
        let (mut exec, inner) = (graph.instantiate()?, graph.children(&node)?.remove(0));

        let (mut larger, only) = t.graph_of(t.kernels.fold(&cells[1], 2).keep(b))?;
        exec.update_child(&node, &larger)?;
        larger.add(t.kernels.fold(&cells[1], 3), &[&only])?;
        refused(
            exec.update_child(&node, &larger),
            ErrorKind::UpdateRefused,
            &["has 1 nodes and the graph 2"],
        );
        refused(exec.update_child(&node, &graph), ErrorKind::InvalidArgument, &["its own child"]);
        refused(
            exec.update_child(&first, &larger),
            ErrorKind::InvalidArgument,
            &["a kernel, not a child graph"],
        );
        let (fill, _) = t.graph_of(Fill::new(&cells[0], 0)?)?;
        refused(
            exec.update_child(&node, &fill),
            ErrorKind::UpdateRefused,
            &["was a kernel and is now a fill"],
        );
        graph.update_child(&node, &larger)?;
        refused(graph.params(&inner), ErrorKind::Removed, &[]);
        old.assert_cleaned_up();

        let (guard, mut again) = (cells[0].write()?, graph.instantiate()?);
        again.update_child(&node, &larger)?;
        drop((graph, first, node, inner, larger, only));
        new.assert_held();
        parents.assert_held();
        exec.launch(&t.stream)?;
        again.launch(&t.stream)?;
        assert_eq!((guard[0], cells[1].read()?[0]), (0, folded(0, [2, 2, 3])));
        Ok(())
    });
}

#[test]
fn a_callback_that_is_embedded_twice_fails_twice() {
    run(|t| {
        let (child, _) = t.graph_of(HostCall::new(|_| Err("no".into())).label("check"))?;
        let mut graph = Graph::new(&t.context)?;
        let once = graph.embed(&child, &[])?;
        graph.embed(&child, &[&once])?;
        let exec = graph.instantiate()?;
        for _ in 0..2 {
            exec.launch(&t.stream)?;
            refused(t.stream.synchronize(), ErrorKind::CallbackFailed, &["`check` failed: no"]);
            t.stream.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn children_nest_to_the_limit_and_belong_to_one_context() {
    run(|t| {
        let state = t.word(0)?;
        let mut graph = t.graph_of(t.kernels.fold(&state, 7))?.0;
        for _ in 0..128 {
            let child = std::mem::replace(&mut graph, Graph::new(&t.context)?);
            graph.embed(&child, &[])?;
        }
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [7]);
        refused(
            Graph::new(&t.context)?.embed(&graph, &[]),
            ErrorKind::InvalidArgument,
            &["at most 128 deep"],
        );
        let foreign = Graph::new(&Rig::foreign()?.context)?.label("far");
        refused(graph.embed(&foreign, &[]), ErrorKind::WrongContext, &["embed graph `far`"]);
        Ok(())
    });
}

/// Without a lock around such calls, the driver corrupts the heap.
#[test]
fn copies_of_one_graph_are_made_while_the_cleanup_thread_destroys_others() {
    run(|t| {
        let state = t.word(0)?;
        let (graph, _) = t.graph_of(t.kernels.fold(&state, 1))?;
        let churn = || -> Result<()> {
            for _ in 0..1000 {
                let (clone, mut parent) = (graph.try_clone()?, Graph::new(&t.context)?);
                parent.embed(&clone, &[])?;
                drop((graph.instantiate()?, parent.instantiate()?, clone.try_clone()?, clone));
            }
            Ok(())
        };
        std::thread::scope(|scope| [(); 2].map(|()| scope.spawn(churn)).map(|t| t.join().unwrap()))
            .into_iter()
            .collect::<Result<()>>()?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [1]);
        Ok(())
    });
}

#[test]
fn a_disabled_node_stays_so_when_its_child_is_updated() {
    run(|t| {
        let pinned = PinnedBuffer::<u32>::zeroed(&t.context, 1)?;
        let (child, fold) = t.graph_of(t.kernels.fold(&pinned, 1))?;
        let mut graph = Graph::new(&t.context)?;
        let node = graph.embed(&child, &[])?;
        let (mut exec, fold) = (graph.instantiate()?, graph.find_in(&node, &fold)?);
        exec.set_enabled(&fold, false)?;
        exec.update_child(&node, &t.graph_of(t.kernels.fold(&pinned, 2))?.0)?;
        for (is_enabled, expected) in [(false, 0), (true, 2)] {
            assert_eq!(exec.is_enabled(&fold)?, is_enabled);
            exec.launch(&t.stream)?;
            t.stream.synchronize()?;
            assert_eq!(*pinned.read()?, [expected]);
            exec.set_enabled(&fold, true)?;
        }
        Ok(())
    });
}

#[test]
fn an_embedded_node_is_found_in_every_copy_of_its_child_node_at_any_depth() {
    run(|t| {
        let state = t.word(0)?;
        let (mut leaf, kept) = t.graph_of(t.kernels.fold(&state, 1))?;
        let doomed = leaf.add(t.kernels.fold(&state, 9), &[&kept])?;
        let mut middle = Graph::new(&t.context)?;
        let inner = middle.embed(&leaf, &[])?;
        middle.remove(&middle.find_in(&inner, &doomed)?)?;
        middle.add(t.kernels.fold(&state, 2), &[&inner])?;
        let (mut top, first) = t.graph_of(t.kernels.fold(&state, 3))?;
        let outer = top.embed(&middle, &[&first])?;

        let clone = top.try_clone()?;
        let mut last = clone.try_clone()?;
        let child = last.find_in(&last.find(&clone.find(&outer)?)?, &inner)?;
        refused(last.find_in(&child, &doomed), ErrorKind::Removed, &["its copy"]);
        refused(last.find_in(&child, &first), ErrorKind::WrongGraph, &[]);
        last.update_node(&last.find_in(&child, &kept)?, t.kernels.fold(&state, 4))?;
        clone.instantiate()?.launch(&t.stream)?;
        assert_eq!(t.after(&last.instantiate()?, &state)?, [folded(0, [3, 1, 2, 3, 4, 2])]);
        Ok(())
    });
}
