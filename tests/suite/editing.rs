//! Listing and removing nodes, and adding and removing edges.

use cuda_graph::*;
use cuda_suite::{Probe, folded, refused, run};

#[test]
fn edges_can_be_listed_added_and_removed() {
    run(|t| {
        let state = t.word(0)?;
        let (mut graph, a) = t.graph_of(t.kernels.fold(&state, 1).label("a"))?;
        let b = graph.add(t.kernels.fold(&state, 2).label("b"), &[&a])?;
        let earlier = graph.instantiate()?;
        refused(
            graph.add_edge(&b, &a, EdgeKind::Completion),
            ErrorKind::InvalidArgument,
            &["from node `b` to node `a`", "cycle"],
        );
        refused(
            graph.add_edge(&b, &b, EdgeKind::Completion),
            ErrorKind::InvalidArgument,
            &["cycle"],
        );
        refused(
            graph.add_edge(&a, &b, EdgeKind::Programmatic),
            ErrorKind::InvalidArgument,
            &["already"],
        );
        refused(graph.remove_edge(&b, &a), ErrorKind::InvalidArgument, &["there is none"]);

        graph.remove_edge(&a, &b)?;
        graph.add_edge(&b, &a, EdgeKind::Completion)?;
        let [Edge { from, to, kind: EdgeKind::Completion, .. }] = &graph.edges()[..] else {
            panic!()
        };
        assert_eq!((from, to), (&b, &a));
        assert_eq!((graph.dependencies(&a)?, graph.dependents(&a)?), (vec![b.clone()], vec![]));
        assert_eq!(graph.nodes(), [a, b]);
        earlier.launch(&t.stream)?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, [1, 2, 2, 1])]);
        Ok(())
    });
}

#[test]
fn removing_a_node_releases_its_owners_only_once_no_executable_has_them() {
    run(|t| {
        let state = t.word(0)?;
        let [(gone, a), (kept, b), (shared, both)] = [(); 3].map(|()| Probe::new());
        let (mut graph, first) =
            t.graph_of(t.kernels.fold(&state, 1).keep(a).keep(both.clone()))?;
        let second = graph.add(t.kernels.fold(&state, 2).keep(b).keep(both), &[&first])?;
        let mut earlier = graph.instantiate()?;
        graph.remove(&first)?;
        assert_eq!((graph.nodes(), graph.edges()), (vec![second.clone()], vec![]));
        gone.assert_held();
        earlier.update_node(&second, t.kernels.fold(&state, 3))?;
        earlier.launch(&t.stream)?;
        drop(earlier);
        gone.assert_cleaned_up();
        kept.assert_held();
        shared.assert_held();
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, [1, 3, 2])]);
        Ok(())
    });
}

#[test]
fn a_removed_node_and_one_of_another_graph_are_refused_by_name_everywhere() {
    run(|t| {
        let step = || t.kernels.fold(&t.word(0).unwrap(), 1);
        let (mut graph, ours) = t.graph_of(step())?;
        let (other, theirs) = t.graph_of(step().label("theirs"))?;
        let gone = graph.add(step().label("gone"), &[&ours])?;
        let child = graph.embed(&t.graph_of(step().label("inner"))?.0, &[])?;
        let inner = graph.children(&child)?.remove(0);
        let mut exec = graph.instantiate()?;
        graph.remove(&gone)?;
        graph.remove(&child)?;
        // These take the places of the removed ones, in the library and perhaps in the driver.
        for _ in 0..3 {
            graph.add(step(), &[])?;
        }
        let mut later = graph.instantiate()?;

        for (node, kind) in [
            (&gone, ErrorKind::Removed),
            (&inner, ErrorKind::Removed),
            (&theirs, ErrorKind::WrongGraph),
        ] {
            let outcomes = [
                graph.add(step(), &[node]).map(drop),
                graph.embed(&other, &[node]).map(drop),
                graph.allocate::<u8>(1, &[node]).map(drop),
                graph.update_node(node, step()),
                graph.change_node(node, Change::new()),
                graph.update_child(node, &other),
                graph.remove(node),
                graph.add_edge(node, &ours, EdgeKind::Completion),
                graph.remove_edge(&ours, node),
                graph.params(node).map(drop),
                graph.children(node).map(drop),
                graph.dependencies(node).map(drop),
                graph.dependents(node).map(drop),
                exec.update_node(node, step()),
                exec.change_node(node, Change::new()),
                exec.update_child(node, &other),
                exec.set_enabled(node, false),
                exec.params(node).map(drop),
                later.update_node(node, step()),
            ];
            for outcome in outcomes {
                refused(outcome, kind, &[&format!("{node:?}")]);
            }
        }
        assert_eq!(graph.nodes().len(), 4);
        Ok(())
    });
}

#[test]
fn among_random_edits_just_the_edges_that_close_a_cycle_are_refused() {
    fn leads_to(graph: &Graph, start: &Node, goal: &Node) -> Result<bool> {
        let (mut pending, mut seen) = (vec![start.clone()], Vec::new());
        while let Some(node) = pending.pop() {
            if !seen.contains(&node) {
                pending.extend(graph.dependents(&node)?);
                seen.push(node);
            }
        }
        Ok(seen.contains(goal))
    }

    run(|t| {
        let (mut rng, mut cycles) = (fastrand::Rng::with_seed(1), 0);
        let mut graph = Graph::new(&t.context)?;
        (0..40).try_for_each(|_| graph.add(Operation::empty(), &[]).map(drop))?;
        for _ in 0..3000 {
            let nodes = graph.nodes();
            let [from, to] = [(); 2].map(|()| &nodes[rng.usize(..nodes.len())]);
            match rng.u8(..100) {
                0 => graph = graph.try_clone()?,
                1..15 => {
                    graph.add(Operation::empty(), &[from])?;
                    graph.remove(to)?;
                }
                _ if graph.dependents(from)?.contains(to) => graph.remove_edge(from, to)?,
                _ if leads_to(&graph, to, from)? => {
                    let added = graph.add_edge(from, to, EdgeKind::Completion);
                    refused(added, ErrorKind::InvalidArgument, &["cycle"]);
                    cycles += 1;
                }
                _ => graph.add_edge(from, to, EdgeKind::Completion)?,
            }
        }
        assert!(cycles > 200, "{cycles}");
        Ok(())
    });
}
