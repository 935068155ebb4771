//! The library must know which node of another graph each node of an executable became, or a partial
//! update would start from the wrong fields and a launch would guard the wrong buffer.

use cuda_graph::*;
use cuda_suite::{Rig, run};
use fastrand::Rng;

#[derive(Clone, Copy)]
struct Shape {
    depth: usize,
    has_one_sink: bool,
    /// Without that, an executable with a child is made from a skeleton.
    loses_a_node: bool,
}

/// A random graph whose every kernel writes a cell of its own. The same seed gives the same nodes and
/// edges, and `order` decides in which order the nodes are added.
fn build(
    t: &Rig,
    seed: u64,
    order: &mut Option<Rng>,
    cells: &mut impl Iterator<Item = DeviceBuffer<u32>>,
    shape: Shape,
) -> Result<Graph> {
    let (mut rng, mut graph) = (Rng::with_seed(seed), Graph::new(&t.context)?);
    // Its removal changes the order of the edges that stay, and must not change that of the nodes.
    let doomed = graph.add(t.kernels.fold(&cells.next().unwrap(), 1), &[])?;
    let count = rng.usize(3..7);
    let children = Vec::from_iter(
        (0..count).map(|_| (shape.depth > 0 && rng.u8(..4) == 0).then(|| rng.u64(..))),
    );
    let (mut indices, mut nodes) = (Vec::from_iter(0..count), vec![None; count]);
    order.iter_mut().for_each(|order| order.shuffle(&mut indices));
    for index in indices {
        nodes[index] = Some(match children[index] {
            Some(seed) => graph.embed(
                &build(t, seed, order, cells, Shape { depth: shape.depth - 1, ..shape })?,
                &[],
            )?,
            None => graph.add(t.kernels.fold(&cells.next().unwrap(), 1), &[])?,
        });
    }
    let nodes = Vec::from_iter(nodes.into_iter().flatten());
    // With one sink, the order of adding does not decide whether the graphs match.
    let pairs = (0..count).flat_map(|to| (0..to).map(move |from| (from, to)));
    let mut edges = Vec::from_iter(
        pairs.filter(|&(_, to)| shape.has_one_sink && to == count - 1 || rng.bool()),
    );
    rng.shuffle(&mut edges);
    graph.add_edge(&doomed, &nodes[count - 1], EdgeKind::Completion)?;
    for &(from, to) in &edges {
        graph.add_edge(&nodes[from], &nodes[to], EdgeKind::Completion)?;
    }
    if shape.loses_a_node {
        graph.remove(&doomed)?;
    }
    for &(from, to) in edges.iter().filter(|_| rng.u8(..3) == 0) {
        graph.remove_edge(&nodes[from], &nodes[to])?;
        graph.add_edge(&nodes[from], &nodes[to], EdgeKind::Completion)?;
    }
    if rng.bool() { graph.try_clone() } else { Ok(graph) }
}

fn kernels(graph: &Graph, nodes: Vec<Node>) -> Vec<Node> {
    let within = |node: Node| match graph.children(&node).unwrap() {
        children if children.is_empty() => vec![node],
        children => kernels(graph, children),
    };
    nodes.into_iter().flat_map(within).collect()
}

#[test]
fn after_a_whole_or_a_child_update_each_node_writes_the_cell_that_its_params_name() {
    run(|t| {
        let memory = DeviceBuffer::<u32>::zeroed(&t.context, 1024)?;
        for seed in 0..80 {
            let (by_child, cells) =
                (seed % 2 == 1, &mut (0..1024).map(|cell| memory.slice(cell..=cell).unwrap()));
            let (mut graph, mut twin) = (Graph::new(&t.context)?, Graph::new(&t.context)?);
            // A child update pairs by the order of adding, so that must be the same.
            let is_shuffled = seed % 4 == 0;
            let shape = Shape { depth: 2, has_one_sink: is_shuffled, loses_a_node: seed < 40 };
            let node = graph.embed(&build(t, seed, &mut None, cells, shape)?, &[])?;
            let other =
                build(t, seed, &mut is_shuffled.then(|| Rng::with_seed(seed)), cells, shape)?;
            twin.embed(&other, &[])?;
            let mut exec = graph.instantiate()?;
            if by_child { exec.update_child(&node, &other) } else { exec.update(&twin) }?;

            let mut expected = vec![0; 1024];
            for (node, index) in kernels(&graph, vec![node]).into_iter().zip(seed..) {
                let NodeParams::Kernel(params) = exec.params(&node)? else { panic!() };
                let cell =
                    (bytemuck::pod_read_unaligned::<u64>(&params.args[0]) - memory.address()) / 4;
                expected[cell as usize] = u32::from(index % 3 != 0);
                exec.set_enabled(&node, index % 3 != 0)?;
            }
            t.stream.submit(Fill::new(&memory, 0)?)?;
            assert_eq!(t.after(&exec, &memory)?, expected, "seed {seed}");
        }
        Ok(())
    });
}

/// The library does not read so many edges back. Were it wrong about their order, the driver would pair
/// kernels with fills.
#[test]
fn the_order_of_many_edges_is_known_after_removals() {
    run(|t| {
        let (word, mut random) = (t.word(0)?, fastrand::Rng::with_seed(1));
        let either = [Operation::from(t.kernels.fold(&word, 0)), Fill::new(&word, 0)?.into()];
        let mut graph = Graph::new(&t.context)?;
        let all = (0..100).map(|_| graph.add(&either[random.usize(..2)], &[]));
        let mut all = all.collect::<Result<Vec<_>>>()?;
        let end = graph.add(Operation::empty(), &Vec::from_iter(&all))?;
        for round in 0..20 {
            let node = all.swap_remove(random.usize(..all.len()));
            if round % 2 == 0 {
                graph.remove_edge(&node, &end)?;
            }
            graph.remove(&node)?;
        }

        let (mut twin, mut twins) = (Graph::new(&t.context)?, Vec::new());
        for node in graph.dependencies(&end)? {
            let is_fill = matches!(graph.params(&node)?, NodeParams::Fill(_));
            twins.push(twin.add(&either[usize::from(is_fill)], &[])?);
        }
        twin.add(Operation::empty(), &Vec::from_iter(&twins))?;
        assert_eq!(twins.len(), 80);
        Ok(graph.instantiate()?.update(&twin)?)
    });
}
