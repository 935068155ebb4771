//! Clusters, cooperative launches, priorities, large shared memory and programmatic edges.

use cuda_graph::*;
use cuda_suite::{Hopper, Probe, folded, refused, run};

const CLUSTERED: fn(u32) -> Grid = |size| Grid::new(8, 1).with_cluster(size);

#[test]
fn clusters_work_on_a_stream_and_change_in_a_graph() {
    run(|t| {
        let (hopper, out) = (Hopper::load(&t.context)?, t.word(0)?);
        t.stream.submit(hopper.report("cluster_size", CLUSTERED(4), &out)?)?;
        assert_eq!(out.to_vec()?, [4]);
        let (mut graph, node) = t.graph_of(hopper.report("cluster_size", CLUSTERED(2), &out)?)?;
        assert_eq!(t.after(&graph.instantiate()?, &out)?, [2]);
        // Each step is one that the driver would refuse with the attribute of the step before.
        let steps = [
            ("cluster_size", Grid::new(3, 1).with_cluster(3), 3),
            ("in_fours", Grid::new(4, 1), 4),
            ("in_pairs", Grid::new(2, 1), 2),
            ("cluster_size", Grid::new(1, 1), 1),
        ];
        for (name, grid, size) in steps {
            graph.update_node(&node, hopper.report(name, grid, &out)?)?;
            assert_eq!(t.after(&graph.instantiate()?, &out)?, [size]);
        }
        Ok(())
    });
}

/// Each part has a module of its own, since a kernel keeps the permission for large clusters.
#[test]
fn a_cluster_of_sixteen_blocks_runs_on_a_stream_and_in_graphs() {
    run(|t| {
        let (large, small) = (Grid::new(32, 1).with_cluster(16), Grid::new(32, 1));
        for (name, grid) in [("cluster_size", large), ("in_sixteens", small)] {
            let report = |grid, out| Hopper::load(&t.context)?.report(name, grid, out);
            let [eager, added, updated, changed] = [(); 4].map(|()| t.word(0).unwrap());
            t.stream.submit(report(grid, &eager)?)?;
            assert_eq!(eager.to_vec()?, [16]);

            let (mut exec, node) = t.exec_of(report(grid, &added)?)?;
            assert_eq!(t.after(&exec, &added)?, [16]);
            exec.update_node(&node, report(grid, &updated)?)?;
            assert_eq!(t.after(&exec, &updated)?, [16]);

            let hopper = Hopper::load(&t.context)?;
            let (mut graph, node) =
                t.graph_of(hopper.report("cluster_size", small, &changed)?)?;
            // SAFETY: every thread writes the same value to the first element.
            let change = unsafe { Change::new().kernel(&hopper.kernel(name)?).grid(grid) };
            graph.change_node(&node, change)?;
            assert_eq!(t.after(&graph.instantiate()?, &changed)?, [16]);
        }
        Ok(())
    });
}

#[test]
fn a_block_outside_a_kernels_launch_bounds_is_refused_with_them() {
    run(|t| {
        let (words, out) = (DeviceBuffer::<u32>::zeroed(&t.context, 4)?, t.word(0)?);
        let args = ((&Hopper::map_of(&words)?, &words), 0, &out);
        for hopper in [Hopper::load(&t.context)?, Hopper::load_cubin(&t.context)?] {
            // SAFETY: it never runs.
            let too_many = unsafe { hopper.sum_tile()?.launch(Grid::new(1, 256), args) };
            refused(t.stream.submit(too_many), ErrorKind::InvalidArgument, &["more than the 128"]);
            let misshapen = hopper.report("in_warps", Grid::new(1, 64), &out)?;
            let phrases = ["compiled for blocks of (32, 2, 1) threads, not (64, 1, 1)"];
            refused(t.graph_of(misshapen), ErrorKind::InvalidArgument, &phrases);
            t.stream.submit(hopper.report("in_warps", Grid::new(1, (32, 2)), &out)?)?;
            assert_eq!(out.to_vec()?, [1]);
        }
        Ok(())
    });
}

#[test]
fn bad_clusters_are_refused_with_their_numbers() {
    run(|t| {
        let (hopper, out) = (Hopper::load(&t.context)?, t.word(0)?);
        let cases = [
            ("cluster_size", CLUSTERED(3), "clusters of (3, 1, 1) do not divide (8, 1, 1) blocks"),
            ("cluster_size", Grid::new(32, 1).with_cluster(32), "1 to 16 blocks"),
            ("cluster_size", CLUSTERED(0), "1 to 16 blocks"),
            ("in_pairs", CLUSTERED(4), "compiled for clusters of (2, 1, 1)"),
            ("in_pairs", Grid::new(3, 1), "do not divide"),
        ];
        for (name, grid, phrase) in cases {
            refused(
                t.stream.submit(hopper.report(name, grid, &out)?),
                ErrorKind::InvalidArgument,
                &[phrase],
            );
        }
        Ok(())
    });
}

/// The driver reports success for each of these whole updates, and keeps the old size.
#[test]
fn a_change_of_cluster_size_is_refused_or_takes_effect_and_never_falsely_succeeds() {
    run(|t| {
        let (hopper, out, plain) = (Hopper::load(&t.context)?, t.word(0)?, Grid::new(8, 1));
        let launches = [
            (hopper.report("cluster_size", CLUSTERED(2), &out)?, 2),
            (hopper.report("cluster_size", CLUSTERED(4), &out)?, 4),
            (hopper.report("cluster_size", plain, &out)?, 1),
            (hopper.report("in_pairs", plain, &out)?, 2),
            (hopper.report("in_fours", plain, &out)?, 4),
        ];
        for ((old, old_size), (new, new_size)) in
            launches.iter().flat_map(|a| launches.iter().map(move |b| (a, b)))
        {
            let (other, _) = t.graph_of(new.clone().label("new"))?;
            let (mut parent, mut twin) = (Graph::new(&t.context)?, Graph::new(&t.context)?);
            let child = parent.embed(&t.graph_of(old)?.0, &[])?;
            twin.embed(&other, &[])?;
            let ((mut whole, _), (mut single, node)) = (t.exec_of(old)?, t.exec_of(old)?);
            let (mut nested, mut by_child) = (parent.instantiate()?, parent.instantiate()?);
            let outcomes = [
                (whole.update(&other), &whole),
                (single.update_node(&node, new), &single),
                (nested.update(&twin), &nested),
                (by_child.update_child(&child, &other), &by_child),
            ];
            for (outcome, exec) in outcomes {
                if old_size == new_size {
                    outcome?;
                } else {
                    refused(
                        outcome,
                        ErrorKind::UpdateRefused,
                        &["clusters", "instantiate the graph again"],
                    );
                }
                assert_eq!(t.after(exec, &out)?, [*old_size]);
            }
            whole.update_or_rebuild(&other)?;
            assert_eq!(t.after(&whole, &out)?, [*new_size]);
        }
        Ok(())
    });
}

#[test]
fn shared_memory_goes_up_to_what_the_device_has() {
    run(|t| {
        let (hopper, out) = (Hopper::load(&t.context)?, t.word(0)?);
        let grid = |bytes| Grid::new(1, 1).with_shared_bytes(bytes);
        let (mut exec, node) = t.exec_of(hopper.report("shared_size", grid(4), &out)?)?;
        // SAFETY: the kernel uses the shared memory that it has.
        exec.change_node(&node, unsafe { Change::new().grid(grid(100 << 10)) })?;
        assert_eq!(t.after(&exec, &out)?, [100 << 10]);
        t.stream.submit(Hopper::load(&t.context)?.report(
            "shared_size",
            grid(200 << 10),
            &out,
        )?)?;
        assert_eq!(out.to_vec()?, [200 << 10]);
        let too_much = hopper.report("shared_size", grid(1 << 20), &out)?;
        refused(
            t.stream.submit(too_much),
            ErrorKind::InvalidArgument,
            &["1048576 bytes", "the limit, 232448"],
        );
        Ok(())
    });
}

#[test]
fn a_cooperative_kernel_must_fit_and_a_refused_one_leaves_the_graph_as_it_was() {
    run(|t| {
        let (hopper, out) = (Hopper::load(&t.context)?, t.word(0)?);
        let launch = |blocks| hopper.report("cluster_size", Grid::new(blocks, 1), &out);
        t.stream.submit(launch(4)?.cooperative())?;
        for allocates in [false, true] {
            let (mut graph, node) = t.graph_of(t.kernels.fold(&out, 1))?;
            if allocates {
                graph.allocate::<u8>(1, &[])?;
            }
            let ((probe, owner), count) = (Probe::new(), graph.nodes().len());
            let huge = launch(1 << 20)?.cooperative().keep(owner);
            refused(graph.add(&huge, &[]), ErrorKind::InvalidArgument, &["must all fit"]);
            refused(graph.update_node(&node, huge), ErrorKind::InvalidArgument, &["must all fit"]);
            probe.await_release();
            let (before, mut exec) = (out.to_vec()?[0], graph.instantiate()?);
            assert_eq!(
                (t.after(&exec, &out)?[0], graph.nodes().len()),
                (folded(before, [1]), count)
            );

            graph.update_node(&node, launch(4)?.cooperative())?;
            refused(exec.update(&graph), ErrorKind::UpdateRefused, &["is now cooperative"]);
            drop(exec);
            let mut exec = graph.instantiate()?;
            assert_eq!(t.after(&exec, &out)?, [1]);
            exec.update_node(&node, t.kernels.fold(&out, 2).cooperative())?;
            assert_eq!(t.after(&exec, &out)?, [5]);
        }
        Ok(())
    });
}

#[test]
fn a_priority_changes_in_an_executable_only_if_that_ignores_it() {
    run(|t| {
        let state = t.word(0)?;
        t.stream.submit(t.kernels.fold(&state, 1).priority(Priority(200)))?;
        let (mut graph, node) = t.graph_of(t.kernels.fold(&state, 2).priority(Priority(1)))?;
        let mut exec = graph.instantiate()?;
        let mut lax = graph.instantiate_with(InstantiateOptions::new().ignore_priorities())?;
        graph.change_node(&node, Change::new().priority(Priority(2)))?;
        assert!(
            matches!(graph.params(&node)?, NodeParams::Kernel(kernel) if kernel.priority == Priority(2))
        );
        refused(exec.update(&graph), ErrorKind::UpdateRefused, &["priority was 1 and is now 2"]);
        lax.update(&graph)?;
        exec.launch(&t.stream)?;
        assert_eq!(t.after(&lax, &state)?, [folded(0, [1, 2, 2])]);
        Ok(())
    });
}

#[test]
fn kernels_that_are_captured_keep_their_streams_priority() {
    run(|t| {
        let (state, urgent) = (t.word(0)?, Stream::with_priority(&t.context, Priority(2))?);
        assert_eq!((t.stream.priority(), urgent.priority()), (Priority(0), Priority(2)));
        assert!(Stream::with_priority(&t.context, Priority(200))?.priority() < Priority(200));
        let (raw, theirs) = (urgent.handle().as_raw(), Custody::Borrowed(urgent.clone()));
        // SAFETY: the stream is held.
        let borrowed = unsafe { Stream::from_raw(&t.context, raw, theirs) }?;
        let options = CaptureOptions::new().on(&borrowed);
        let (mut graph, nodes) = Graph::capture_with(&t.context, options, |capture| {
            Ok([
                capture.submit(t.kernels.fold(&state, 1))?,
                t.kernels.foreign_fold(capture, &state, 2)?,
                capture.submit(t.kernels.fold(&state, 3).priority(Priority(1)))?,
            ])
        })?;
        let mut exec = graph.instantiate()?;
        exec.update_node(&nodes[0], t.kernels.fold(&state, 4))?;
        graph.update_node(&nodes[0], t.kernels.fold(&state, 4))?;
        for (node, expected) in nodes.iter().zip([2, 2, 1].map(Priority)) {
            for params in [graph.params(node)?, exec.params(node)?] {
                assert!(matches!(params, NodeParams::Kernel(it) if it.priority == expected));
            }
        }
        assert_eq!(t.after(&exec, &state)?, [folded(0, [4, 2, 3])]);
        graph.change_node(&nodes[0], Change::new().priority(Priority(0)))?;
        assert!(matches!(graph.params(&nodes[0])?, NodeParams::Kernel(it) if it.priority.0 == 0));
        Ok(())
    });
}

#[test]
fn programmatic_edges_join_kernels_and_survive_copies() {
    run(|t| {
        let (hopper, state) = (Hopper::load(&t.context)?, t.word(0)?);
        let (mut graph, a) = t.graph_of(hopper.fold_early(&state, 1)?)?;
        let [b, c] =
            [2, 3].map(|value| graph.add(hopper.fold_early(&state, value).unwrap(), &[]).unwrap());
        graph.add_edge(&a, &b, EdgeKind::Programmatic)?;
        graph.add_edge(&b, &c, EdgeKind::Started)?;
        let fill = graph.add(Fill::new(&t.word(0)?, 0)?.label("fill"), &[&c])?;
        let phrase = "joins two kernels, and node `fill` is a fill";
        refused(
            graph.add_edge(&a, &fill, EdgeKind::Programmatic),
            ErrorKind::InvalidArgument,
            &[phrase],
        );

        let clone = graph.try_clone()?;
        let kinds: Vec<_> = clone.edges().iter().map(|edge| edge.kind).collect();
        assert_eq!(kinds, [EdgeKind::Programmatic, EdgeKind::Started, EdgeKind::Completion]);
        let mut exec = clone.instantiate()?;
        exec.update(&graph)?;
        assert_eq!(t.after(&exec, &state)?, [folded(0, [1, 2, 3])]);
        graph.remove_edge(&a, &b)?;
        graph.add_edge(&a, &b, EdgeKind::Completion)?;
        refused(exec.update(&graph), ErrorKind::UpdateRefused, &["edges differ"]);
        Ok(())
    });
}

#[test]
fn a_fill_that_runs_as_a_kernel_can_replace_the_one_before_a_programmatic_edge() {
    run(|t| {
        let (word, wide) = (t.word(0)?, DeviceBuffer::<u64>::zeroed(&t.context, 1)?);
        let (mut graph, first) = t.graph_of(t.kernels.fold(&t.word(0)?, 1))?;
        let second = graph.add(t.kernels.fold(&word, 2), &[])?;
        graph.add_edge(&first, &second, EdgeKind::Started)?;
        graph.update_node(&first, Fill::new(&wide, 7)?)?;
        assert_eq!((t.after(&graph.instantiate()?, &wide)?, word.to_vec()?), (vec![7], vec![2]));
        Ok(())
    });
}

#[test]
fn copies_and_fills_that_run_as_kernels_wait_behind_a_programmatic_edge() {
    run(|t| {
        let (state, wide) = (t.word(0)?, DeviceBuffer::<f64>::zeroed(&t.context, 2)?);
        // It sleeps before it writes.
        let (mut graph, first) = t.graph_of(t.kernels.mix(&state, &state, 0, 3))?;
        let fill = graph.add(Fill::new(&wide, 0.5)?, &[])?;
        let copy = graph.add(Transfer::new(transfer::convert(&state), &wide.slice(..1)?)?, &[])?;
        graph.add_edge(&first, &fill, EdgeKind::Programmatic)?;
        graph.add_edge(&fill, &copy, EdgeKind::Started)?;
        let change = Change::new().priority(Priority(1));
        refused(
            graph.change_node(&copy, change),
            ErrorKind::InvalidArgument,
            &["another transfer"],
        );
        assert_eq!(t.after(&graph.instantiate()?, &wide)?, [93.0, 0.5]);
        Ok(())
    });
}
