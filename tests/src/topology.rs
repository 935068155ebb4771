//! Graphs with branches and loops, and a model of what they compute.

use cuda_graph::{DeviceBuffer, Executable, Fill, Graph, Node, Result, transfer};
use fastrand::Rng;

use crate::{Rig, folded};

/// The most kernels that a layer can have.
pub(crate) const WIDEST: usize = 16;

/// Layers of kernels, in which each kernel follows all those of the layer before.
#[derive(Clone, Copy)]
pub struct Topology<'a> {
    /// How many kernels each layer has.
    pub widths: &'a [usize],
    /// With more than one, the layers are the body of a WHILE node.
    pub passes: u32,
}

/// Four with diamonds, two fans of 16 and two loops.
pub const TOPOLOGIES: [Topology<'static>; 8] = [
    Topology { widths: &[1, 2, 1], passes: 1 },
    Topology { widths: &[1, 2, 1, 2, 1], passes: 1 },
    Topology { widths: &[1, 2, 2, 1], passes: 1 },
    Topology { widths: &[1, 4, 1], passes: 1 },
    Topology { widths: &[1, WIDEST, 1], passes: 1 },
    Topology { widths: &[1, WIDEST], passes: 1 },
    Topology { widths: &[1], passes: 3 },
    Topology { widths: &[1, 2, 1], passes: 3 },
];

/// A word for each kernel of a layer to fold a random value into.
pub struct Lanes {
    words: DeviceBuffer<u32>,
    /// What they will hold once the work that is queued has run.
    expected: [u32; WIDEST],
    /// A loop's passes that are left.
    count: DeviceBuffer<u32>,
    rng: Rng,
}

impl Lanes {
    /// The seed decides every value.
    pub fn new(t: &Rig, seed: u64) -> Result<Self> {
        let mut rng = Rng::with_seed(seed);
        let expected = [(); WIDEST].map(|()| rng.u32(..));
        let words = DeviceBuffer::from_slice(&t.context, &expected)?;
        Ok(Self { words, expected, count: t.word(0)?, rng })
    }

    /// Builds and instantiates a graph, and launches it once on the rig's stream.
    pub fn launch(&mut self, t: &Rig, Topology { widths, passes }: Topology) -> Result<Executable> {
        let (mut graph, mut last, mut again) = (Graph::new(&t.context)?, Vec::<Node>::new(), None);
        if passes > 1 {
            let start = graph.add(Fill::new(&self.count, passes)?, &[])?;
            let condition = again.insert(graph.condition("again", 1)?);
            last.push(graph.add_while(condition, &[&start])?.1);
        }
        let mut folds = Vec::new();
        for &width in widths {
            let after = Vec::from_iter(&last);
            let layer = (0..width).map(|lane| {
                let value = self.rng.u32(..);
                folds.push((lane, value));
                graph.add(t.kernels.fold(&self.words.slice(lane..=lane)?, value), &after)
            });
            last = layer.collect::<Result<_>>()?;
        }
        if let Some(again) = &again {
            let down = graph.add(t.kernels.count_down(&self.count), &Vec::from_iter(&last))?;
            graph.add(t.kernels.set_condition(again, &self.count), &[&down])?;
        }
        let exec = graph.instantiate()?;
        exec.launch(&t.stream)?;
        for &(lane, value) in (0..passes).flat_map(|_| &folds) {
            self.expected[lane] = folded(self.expected[lane], [value]);
        }
        Ok(exec)
    }

    /// Waits for the rig's stream, and panics if a word is wrong.
    pub fn check(&self, t: &Rig) -> Result<()> {
        let mut found = [0; WIDEST];
        transfer::copy(&self.words, &mut found, Some(&t.stream))?;
        assert_eq!(found, self.expected, "a graph with branches or a loop computed a wrong result");
        Ok(())
    }
}
