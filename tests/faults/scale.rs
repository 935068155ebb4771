//! Very large graphs and very many owners, on a stack that a recursion over them would overflow.

use std::thread;

use cuda_graph::*;
use cuda_sim::Options;
use cuda_suite::{
    folded, on_sim, refused,
    scale::{self, Scenario},
};

const NODES: u32 = 100_000;

fn on_a_small_stack(scenario: Scenario, size: u32) {
    let run = move || on_sim(Options::default(), |t, _| scenario(t, size, &mut |_| ()));
    thread::Builder::new().stack_size(256 << 10).spawn(run).unwrap().join().unwrap();
}

#[test]
fn a_chain_of_100_000_is_built_cloned_updated_and_released() {
    on_a_small_stack(scale::chain, NODES);
}

#[test]
fn a_chain_of_100_000_is_captured_and_replayed() {
    on_a_small_stack(scale::other_chains, NODES);
}

#[test]
fn a_program_of_100_000_steps_is_compiled_and_rebound() {
    on_a_small_stack(scale::program, NODES);
}

#[test]
fn a_block_of_30_000_is_imported_and_patched() {
    on_a_small_stack(scale::block, 30_000);
}

#[test]
fn a_fan_of_100_000_runs_and_is_released() {
    on_a_small_stack(scale::fan, NODES);
}

#[test]
fn a_million_owners_are_released_even_if_each_holds_the_next() {
    on_a_small_stack(scale::owners, 1_000_000);
}

#[test]
fn a_fan_of_100_000_is_linked_edge_by_edge_and_taken_apart() {
    let scenario: Scenario = |t, nodes, _| {
        let state = t.word(0)?;
        let (mut graph, root) = t.graph_of(t.kernels.fold(&state, 1))?;
        let all = (0..nodes).map(|_| graph.add(Operation::empty(), &[&root]));
        let all = all.collect::<Result<Vec<_>>>()?;
        let end = graph.add(t.kernels.fold(&state, 2), &[])?;
        all.iter().try_for_each(|node| graph.add_edge(node, &end, EdgeKind::Completion))?;
        all[1..].iter().try_for_each(|node| graph.remove(node))?;
        assert_eq!((graph.dependents(&root)?, graph.edges().len()), (all[..1].to_vec(), 2));
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, [1, 2])]);
        Ok(())
    };
    on_a_small_stack(scenario, NODES);
}

#[test]
fn a_chain_of_100_000_is_linked_in_any_order_and_then_gets_more_edges() {
    let scenario: Scenario = |t, nodes, _| {
        let nodes = nodes as usize;
        // Backwards, and with each node in the middle of those that were added before it.
        let orders: [Vec<_>; 2] = [
            (0..nodes).rev().collect(),
            (1..nodes).step_by(2).chain((0..nodes).step_by(2).rev()).collect(),
        ];
        for order in orders {
            let mut graph = Graph::new(&t.context)?;
            let all = (0..nodes).map(|_| graph.add(Operation::empty(), &[]));
            let all = all.collect::<Result<Vec<_>>>()?;
            let mut link = |from, to| graph.add_edge(&all[from], &all[to], EdgeKind::Completion);
            let mut pairs = Vec::from_iter(order.windows(2));
            pairs.sort_by_key(|pair| pair[0].max(pair[1]));
            pairs.into_iter().try_for_each(|pair| link(pair[0], pair[1]))?;
            order.windows(3).try_for_each(|three| link(three[0], three[2]))?;
            refused(link(order[nodes - 1], order[0]), ErrorKind::InvalidArgument, &["cycle"]);
            assert_eq!(graph.edges().len(), 2 * nodes - 3);
        }
        Ok(())
    };
    on_a_small_stack(scenario, NODES);
}

#[test]
fn allocations_in_a_chain_or_a_fan_of_100_000_are_used_again_and_freed_in_reverse_order() {
    let scenario: Scenario = |t, nodes, _| {
        for is_chain in [true, false] {
            let (mut graph, root) = t.graph_of(Operation::empty())?;
            let (mut buffers, mut ends) = (Vec::new(), vec![root]);
            for _ in 0..nodes / 4 {
                let after = &ends[if is_chain { ends.len() - 1 } else { 0 }];
                let (buffer, ready) = graph.allocate::<u32>(1, &[after])?;
                buffers.push(buffer);
                ends.push(ready);
            }
            let mut last = graph.add(Operation::empty(), &Vec::from_iter(&ends))?;
            for buffer in &buffers {
                last = graph.add(t.kernels.fold(buffer, 1), &[&last])?;
            }
            for buffer in buffers.iter().rev() {
                let free = graph.free(buffer, &[&last])?;
                assert_eq!(graph.dependencies(&free)?, [last]);
                last = free;
            }
        }
        Ok(())
    };
    on_a_small_stack(scenario, NODES);
}

#[test]
fn the_outputs_of_50_000_launches_are_all_held() {
    let scenario: Scenario = |t, launches, _| {
        let (mut plan, state) = (Replay::builder(&t.context), t.word(0)?);
        let (out, step) = (plan.output::<u32>("out", 1), t.kernels.fold(&state, 1));
        let first = plan.add(move |_| Ok(step.clone()), &[]);
        plan.add(move |v| Transfer::new(&state, v.output(out)?), &[first]);
        let (mut replay, mut expected) = (plan.build()?, 0);
        let all = (0..launches).map(|_| replay.launch_with_outputs(&t.stream));
        for launch in all.collect::<Result<Vec<_>>>()? {
            expected = folded(expected, [1]);
            assert_eq!(*launch.wait()?.read(out)?, [expected]);
        }
        Ok(())
    };
    on_a_small_stack(scenario, NODES / 2);
}

#[test]
fn batches_of_50_000_copies_from_one_source_and_into_one_pinned_buffer_run() {
    let scenario: Scenario = |t, copies, _| {
        let (len, source) = (copies as usize, t.word(7)?);
        let device = DeviceBuffer::<u32>::zeroed(&t.context, len)?;
        let pinned = PinnedBuffer::<u32>::zeroed(&t.context, len)?;
        let [mut spread, mut down, mut on_host] = [(); 3].map(|()| transfer::Batch::new());
        for index in 0..len {
            let (middle, end) = (device.slice(index..=index)?, pinned.slice(index..=index)?);
            spread.add(&source, &middle)?;
            down.add(&middle, &end)?;
            on_host.add(&[8], &end)?;
        }
        spread.run(None)?;
        for (batch, value) in [(down, 7), (on_host, 8)] {
            batch.run(Some(&t.stream))?;
            assert!(*pinned.read()? == vec![value; len]);
        }
        Ok(())
    };
    on_a_small_stack(scenario, NODES / 2);
}
