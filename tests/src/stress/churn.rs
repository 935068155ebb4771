//! Work that uses memory once and drops it, which a context that is never idle must not let pile up.

use cuda_graph::{
    DeviceBuffer, Executable, Fill, Graph, Node, PinnedBuffer, Result, Transfer, transfer::copy,
};
use fastrand::Rng;

use crate::Rig;

/// Uploads the last word of `host`, which is `value`, and drops the buffer with that copy in flight.
fn upload_last(t: &Rig, host: PinnedBuffer<u32>, value: u32) -> Result<()> {
    let (word, mut found) = (t.word(!value)?, [0]);
    t.stream.submit(Transfer::new(&host.slice(host.len() - 1..)?, &word)?)?;
    drop(host);
    copy(&word, &mut found, Some(&t.stream))?;
    assert_eq!(found, [value], "an upload from dropped pinned memory is wrong");
    Ok(())
}

/// A pinned buffer of `len` words.
pub fn pinned_buffer(t: &Rig, len: usize, value: u32) -> Result<()> {
    let host = PinnedBuffer::zeroed(&t.context, len)?;
    let mut words = host.write()?;
    assert_eq!([words[0], words[len - 1]], [0; 2], "a new pinned buffer is not zero");
    (words[0], words[len - 1]) = (value, value);
    drop(words);
    upload_last(t, host, value)
}

/// A `Vec` of `len` words, pinned where it lies.
pub fn pinned_vec(t: &Rig, len: usize, value: u32) -> Result<()> {
    upload_last(t, PinnedBuffer::pin(&t.context, &mut vec![value; len])?, value)
}

const NODES: usize = 4;

/// An executable that lasts for the whole run, and gets ever new buffers by node updates alone. Each of its
/// nodes copies the last word of a buffer that nothing else holds.
pub struct Patched {
    exec: Executable,
    nodes: Vec<Node>,
    results: DeviceBuffer<u32>,
    expected: [u32; NODES],
}

impl Patched {
    pub fn new(t: &Rig) -> Result<Self> {
        let (mut graph, mut nodes) = (Graph::new(&t.context)?, Vec::new());
        let results = DeviceBuffer::zeroed(&t.context, NODES)?;
        for index in 0..NODES {
            let transfer = Transfer::new(&t.word(0)?, &results.slice(index..=index)?)?;
            nodes.push(graph.add(transfer, nodes.last().as_slice())?);
        }
        Ok(Self { exec: graph.instantiate()?, nodes, results, expected: [0; NODES] })
    }

    /// Gives one node a new buffer of `len` words, and launches. The others must keep their patches.
    pub fn patch(&mut self, t: &Rig, len: usize, rng: &mut Rng) -> Result<()> {
        let (index, value) = (rng.usize(..NODES), rng.u32(..));
        let last = DeviceBuffer::zeroed(&t.context, len)?.slice(len - 1..)?;
        t.stream.submit(Fill::new(&last, value)?)?;
        let transfer = Transfer::new(&last, &self.results.slice(index..=index)?)?;
        self.exec.update_node(&self.nodes[index], transfer)?;
        self.expected[index] = value;
        self.exec.launch(&t.stream)?;
        if rng.bool() { self.check(t) } else { Ok(()) }
    }

    pub fn check(&self, t: &Rig) -> Result<()> {
        let mut found = [0; NODES];
        copy(&self.results, &mut found, Some(&t.stream))?;
        assert_eq!(found, self.expected, "an executable has lost a patch, or its buffer");
        Ok(())
    }
}
