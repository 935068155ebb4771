//! Allocation and free nodes.

use cuda_graph::*;
use cuda_suite::{Probe, folded, refused, run};

#[test]
fn an_allocation_is_zero_at_each_launch_and_never_leaks() {
    run(|t| {
        for is_freed_by_hand in [false, true] {
            let (log, mut graph) = (t.log()?, Graph::new(&t.context)?);
            let (scratch, ready) = graph.allocate::<u32>(1 << 20, &[])?;
            let last = scratch.slice((1 << 20) - 1..)?;
            let step = graph.add(t.kernels.fold(&last, 5), &[&ready])?;
            let report = graph.add(t.kernels.append(&log, &last), &[&step])?;
            let side = graph.add(Fill::new(&scratch.slice(..1)?, 1)?, &[&ready])?;
            if is_freed_by_hand {
                let free = graph.free(&last, &[])?;
                assert_eq!(graph.dependencies(&free)?, [report.clone(), side]);
                assert_eq!(graph.params(&free)?, NodeParams::Free(scratch.address()));
            }
            let mut exec = graph.instantiate()?;
            exec.launch(&t.stream)?;
            exec.update_node(&step, t.kernels.fold(&last, 6))?;
            exec.launch(&t.stream)?;
            graph.update_node(&step, t.kernels.fold(&last, 7))?;
            exec.update(&graph)?;
            exec.launch(&t.stream)?;
            drop((graph, exec));
            assert_eq!((t.entries(&log)?, t.graph_memory()?), (vec![5, 6, 7], 0));
        }
        Ok(())
    });
}

#[test]
fn only_nodes_between_an_allocation_and_its_free_can_use_it() {
    run(|t| {
        let (mut graph, early) = t.graph_of(t.kernels.fold(&t.word(0)?, 1))?;
        let (scratch, ready) = graph.allocate::<u32>(1, &[&early])?;
        let uses = || t.kernels.fold(&scratch, 1);
        refused(
            graph.add(uses(), &[&early]),
            ErrorKind::InvalidArgument,
            &["does not follow node 2"],
        );
        refused(
            graph.update_node(&early, uses()),
            ErrorKind::InvalidArgument,
            &["does not follow"],
        );
        refused(t.stream.submit(uses()), ErrorKind::WrongGraph, &["graph allocation"]);
        refused(t.graph_of(uses()), ErrorKind::WrongGraph, &["another graph"]);
        refused(
            Graph::capture(&t.context, |c| Ok(c.submit(uses())?)),
            ErrorKind::WrongGraph,
            &["another graph"],
        );
        refused(
            Graph::new(&t.context)?.free(&scratch, &[]),
            ErrorKind::WrongGraph,
            &["another graph"],
        );
        let child = graph.embed(&t.graph_of(Operation::empty())?.0, &[&ready])?;
        let inner = graph.children(&child)?.remove(0);
        refused(graph.add(uses(), &[&inner]), ErrorKind::WrongGraph, &["within a child node"]);
        refused(graph.allocate::<u8>(1, &[&inner]), ErrorKind::Unsupported, &["child graph"]);

        let user = graph.add(uses(), &[&child])?;
        let mut exec = graph.instantiate()?;
        refused(graph.add(uses(), &[&user]), ErrorKind::Removed, &["has been freed"]);
        refused(graph.free(&scratch, &[]), ErrorKind::Removed, &["has been freed"]);
        refused(exec.update_node(&early, uses()), ErrorKind::UpdateRefused, &["graph allocation"]);
        let (mut other, node) = t.exec_of(t.kernels.fold(&t.word(0)?, 1))?;
        refused(other.update_node(&node, uses()), ErrorKind::UpdateRefused, &["graph allocation"]);
        exec.launch(&t.stream)?;
        Ok(())
    });
}

#[test]
fn a_graph_with_allocations_says_what_it_cannot_do() {
    run(|t| {
        let build = || -> Result<_> {
            let mut graph = Graph::new(&t.context)?;
            let (scratch, ready) = graph.allocate::<u32>(1, &[])?;
            let user = graph.add(t.kernels.fold(&scratch, 1), &[&ready])?;
            Ok((graph, ready, user))
        };
        let (mut graph, ready, user) = build()?;
        let outcomes = [
            graph.remove(&user),
            graph.remove_edge(&ready, &user),
            graph.try_clone().map(drop),
            Graph::new(&t.context)?.embed(&graph, &[]).map(drop),
        ];
        outcomes.into_iter().for_each(|outcome| {
            drop(refused(outcome, ErrorKind::Unsupported, &["has allocations"]))
        });
        refused(
            graph.allocate::<u8>(1 << 50, &[]),
            ErrorKind::OutOfMemory,
            &["1125899906842624 bytes"],
        );
        refused(graph.allocate::<u64>(usize::MAX, &[]), ErrorKind::InvalidArgument, &["overflows"]);

        let mut exec = graph.instantiate()?;
        refused(graph.instantiate(), ErrorKind::Unsupported, &["one executable at a time"]);
        let twin = build()?.0;
        refused(exec.update(&twin), ErrorKind::UpdateRefused, &["with allocations"]);
        assert!(matches!(exec.update_or_rebuild(&twin)?, Applied::Rebuilt(Reason::Refused(_))));
        exec.launch(&t.stream)?;
        graph.instantiate()?.launch(&t.stream)?;
        assert_eq!(t.graph_memory()?, 0);
        Ok(())
    });
}

#[test]
fn a_chain_with_allocations_is_dropped_and_instantiated_again_in_flight() {
    run(|t| {
        let (state, (probe, owner), mut graph) =
            (t.word(0)?, Probe::new(), Graph::new(&t.context)?);
        let (first, ready) = graph.allocate::<u32>(1, &[])?;
        let user = graph.add(t.kernels.fold(&first, 1), &[&ready])?;
        let free = graph.free(&first, &[])?;
        let (_, second) = graph.allocate::<u32>(0, &[&free])?;
        graph.add(t.kernels.fold(&state, 2).keep(owner), &[&second])?;
        graph.instantiate()?.launch(&t.stream)?;
        t.stream.synchronize()?;

        let gate = t.gate()?;
        graph.instantiate()?.launch(&t.stream)?;
        graph.instantiate()?.launch(&t.stream)?;
        drop((graph, ready, second, user, free));
        probe.assert_held();
        gate.open();
        probe.assert_cleaned_up();
        assert_eq!(state.to_vec()?, [folded(0, [2; 3])]);
        Ok(())
    });
}

#[test]
fn what_another_library_allocates_in_a_capture_never_leaks() {
    run(|t| {
        let out = DeviceBuffer::<u32>::zeroed(&t.context, 2)?;
        // SAFETY: each call stays within what was allocated or declared.
        let (mut graph, nodes) = unsafe {
            t.foreign_graph(|driver, work| {
                let (stream, mut address) = (work.writes(&out).stream(), 0);
                for (index, value) in [(0, 3), (1, 4)] {
                    driver.cuMemAllocAsync(&mut address, 1 << 20, stream)?;
                    driver.cuMemsetD32Async(address, value, 1, stream)?;
                    driver.cuMemcpyAsync(out.address() + 4 * index, address, 4, stream)?;
                    if index == 0 {
                        driver.cuMemFreeAsync(address, stream)?;
                    }
                }
                work.returns(address, &out.slice(..0).unwrap());
                Ok(())
            })
        }?;
        assert!(matches!(
            graph.params(&nodes[0])?,
            NodeParams::Allocation { bytes: 0x10_0000, .. }
        ));
        assert!(
            matches!(graph.params(&nodes[2])?, NodeParams::Copy(copy) if copy.source.memory == MemoryKind::Graph)
        );
        graph.change_node(&nodes[5], Change::new().value(9u32))?;
        let exec = graph.instantiate()?;
        exec.launch(&t.stream)?;
        assert_eq!((t.after(&exec, &out)?, t.graph_memory()?), (vec![3, 9], 0));
        Ok(())
    });
}

#[test]
fn an_executable_follows_the_launches_of_the_one_before_on_another_stream() {
    run(|t| {
        let (mut graph, other) = (Graph::new(&t.context)?, Stream::new(&t.context)?);
        let (scratch, ready) = graph.allocate::<u32>(1, &[])?;
        let user = graph.add(t.kernels.fold(&scratch, 1), &[&ready])?;
        graph.instantiate()?.launch(&t.stream)?;
        let gate = t.gate()?;
        graph.instantiate()?.launch(&t.stream)?;
        let mut exec = graph.instantiate()?;
        exec.launch(&other)?;
        assert!(!other.completion()?.is_done()?);
        gate.open();

        exec.set_enabled(&user, false)?;
        refused(exec.update_or_rebuild(&graph), ErrorKind::Unsupported, &["drop that one"]);
        Ok(other.synchronize()?)
    });
}

#[test]
fn an_edge_that_is_added_later_counts_for_uses_and_for_the_free() {
    run(|t| {
        let (out, mut graph) = (t.word(0)?, Graph::new(&t.context)?);
        let early = graph.add(Operation::empty(), &[])?;
        let next = graph.add(Operation::empty(), &[&early])?;
        let (scratch, ready) = graph.allocate::<u32>(1, &[])?;
        let fold = |value| t.kernels.fold(&scratch, value);
        refused(graph.add(fold(2), &[&next]), ErrorKind::InvalidArgument, &["does not follow"]);
        graph.add_edge(&ready, &early, EdgeKind::Completion)?;
        let second = graph.add(fold(2), &[&next])?;
        let copy = graph.add(Transfer::new(&scratch, &out)?, &[&second])?;
        let first = graph.add(fold(1), &[&ready])?;
        graph.add_edge(&first, &early, EdgeKind::Completion)?;
        let free = graph.free(&scratch, &[])?;
        assert_eq!(graph.dependencies(&free)?, [copy]);
        assert_eq!(t.after(&graph.instantiate()?, &out)?, [folded(0, [1, 2])]);
        Ok(())
    });
}
