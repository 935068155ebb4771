//! What a graph knows of its nodes.

use cuda_handles::{Attachment, HostEffects};
use smallvec::SmallVec;

use super::node::{NodeIndex, NodeName, RawNode};
use crate::op::Shape;

/// The nodes that one depends on, in the order given.
pub(crate) type Edges = SmallVec<[NodeIndex; 2]>;

#[derive(Debug)]
pub(crate) struct Record {
    pub(crate) name: NodeName,
    pub(crate) raw: RawNode,
    pub(crate) after: Edges,
    pub(crate) shape: Shape,
    pub(crate) effects: Option<HostEffects>,
    /// The graph's reference to the owners of the node's current parameters.
    pub(super) owners: Attachment,
}

/// Lists the nodes so that those at the same position, in two graphs, are the ones that a whole
/// update pairs.
///
/// The driver pairs the nodes that nothing depends on in the order of their adding, and from there
/// each pair's dependencies in the order of their edges.
pub(crate) fn pairing_order(records: &[Record]) -> Vec<NodeIndex> {
    let mut unlisted = vec![false; records.len()];
    for dependency in records.iter().flat_map(|record| &record.after) {
        unlisted[dependency.0] = true;
    }
    let mut order = Vec::with_capacity(records.len());
    order.extend((0..records.len()).filter(|&index| !unlisted[index]).map(NodeIndex));
    let mut next = 0;
    while let Some(&NodeIndex(index)) = order.get(next) {
        let dependencies = records[index].after.iter();
        order.extend(dependencies.filter(|dependency| std::mem::take(&mut unlisted[dependency.0])));
        next += 1;
    }
    order
}
