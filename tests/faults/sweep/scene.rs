//! A graph, an executable and a replay, and all that can be seen of them.

use cuda_graph::{flow::Label, *};
use cuda_suite::Rig;

use super::{Subject, Words};

pub const LABEL: Label = Label(0);

/// The nodes of [`Scene::graph`], which form a chain.
pub struct Nodes {
    pub fill: Node,
    pub kernel: Node,
    pub child: Node,
    pub copy: Node,
}

/// Those of [`Scene::replay`].
#[derive(Clone, Copy)]
pub struct Keys {
    pub source: Parameter<AnyBuffer<u32>>,
    pub value: Parameter<u32>,
    pub in_block: Parameter<u32>,
    pub input: Input<u32>,
    pub output: Output<u32>,
}

pub struct Scene {
    pub graph: Graph,
    pub nodes: Nodes,
    /// Of the shape of the graph's child, with other work.
    pub child: Graph,
    pub exec: Executable,
    /// A program, with a captured block and a checkpoint.
    pub replay: Replay,
    pub keys: Keys,
    pub event: Event,
}

fn replay(t: &Rig, state: &DeviceBuffer<u32>) -> Result<(Replay, Keys)> {
    let (mut plan, zero) = (Replay::builder(&t.context), t.word(0)?);
    let keys = Keys {
        source: plan.parameter("source", t.word(5)?.into()),
        value: plan.parameter("value", 6),
        in_block: plan.parameter("in block", 7),
        input: plan.input("input", 1),
        output: plan.output("output", 1),
    };
    plan = plan.slots(2);
    let ([a, b, c, d, e], [first, second]) =
        ([(); 5].map(|()| state.clone()), [(); 2].map(|()| t.kernels.clone()));
    let replay = plan.program(|p| {
        p.add(move |v| Transfer::new(v.get(keys.source)?, &a))?;
        p.capture("block", move |capture, v| {
            Ok(capture.stream().submit(first.fold(&b, *v.get(keys.in_block)?))?)
        })?;
        p.checkpoint(LABEL, &zero, |p| p.add(move |v| Ok(second.fold(&c, *v.get(keys.value)?))))?;
        p.add(move |v| Transfer::new(&d, v.output(keys.output)?))?;
        p.add(move |v| Transfer::new(v.input(keys.input)?, &e))
    })?;
    Ok((replay, keys))
}

impl Subject for Scene {
    fn new(t: &Rig, Words { state, pinned, .. }: &Words) -> Result<Self> {
        let (mut graph, fill) = t.graph_of(Fill::new(state, 1)?)?;
        let kernel = graph.add(t.kernels.fold(state, 2), &[&fill])?;
        let child = graph.embed(&t.graph_of(t.kernels.fold(state, 3))?.0, &[&kernel])?;
        let copy = graph.add(Transfer::new(state, pinned)?, &[&child])?;
        let (nodes, exec) = (Nodes { fill, kernel, child, copy }, graph.instantiate()?);
        let (child, (replay, keys)) = (t.graph_of(t.kernels.fold(state, 4))?.0, replay(t, state)?);
        Ok(Self { graph, nodes, child, exec, replay, keys, event: Event::new(&t.context)? })
    }

    /// What the graph, the executable and the replay each compute.
    fn observe(&mut self, t: &Rig, w: &Words) -> Result<String> {
        let shape = (self.graph.nodes().len(), self.graph.edges().len());
        self.graph.instantiate()?.launch(&t.stream)?;
        let graph = w.take(t)?;
        self.exec.launch(&t.stream)?;
        let exec = w.take(t)?;
        let outputs = self.replay.launch_with_outputs(&t.stream)?.wait()?;
        let replay = (outputs.read(self.keys.output)?[0], w.take(t)?);
        Ok(format!("graph {shape:?} {graph:?}, exec {exec:?}, replay {replay:?}"))
    }
}
