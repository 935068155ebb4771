//! The work of the graph benchmarks: tiny kernels, each with one buffer and one random scalar.

use std::cell::Cell;

use cuda_graph::{DeviceBuffer, Graph, Node};
use cuda_suite::{Rig, folded};

use crate::Result;

pub struct Chain {
    pub state: DeviceBuffer<u32>,
    pub values: Vec<u32>,
    /// What `state` holds after the runs that were counted.
    expected: Cell<u32>,
}

impl Chain {
    pub fn new(t: &Rig, len: usize) -> Result<Self> {
        let (start, values) = (fastrand::u32(..), (0..len).map(|_| fastrand::u32(..)).collect());
        Ok(Self { state: t.word(start)?, values, expected: Cell::new(start) })
    }

    /// Returns the last node too.
    pub fn build(&self, t: &Rig) -> cuda_graph::Result<(Graph, Node)> {
        let mut graph = Graph::new(&t.context)?;
        let mut last = graph.add(t.kernels.fold(&self.state, self.values[0]), &[])?;
        for &value in &self.values[1..] {
            last = graph.add(t.kernels.fold(&self.state, value), &[&last])?;
        }
        Ok((graph, last))
    }

    /// Checks that the whole chain has run this many times since the last check.
    pub fn check(&self, runs: usize) -> Result<()> {
        let values = std::iter::repeat_n(&self.values, runs).flatten().copied();
        self.expected.set(folded(self.expected.get(), values));
        if self.state.to_vec()? != [self.expected.get()] {
            return Err("the device computed a wrong result".into());
        }
        Ok(())
    }
}
