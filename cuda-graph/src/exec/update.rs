//! Changes to an executable: of one node, or of all from a graph.
#![allow(unsafe_code)]

use std::mem;

use cuda_handles::{Error, ErrorKind, Refusal, Result};

use super::{Executable, accumulator::Accumulator, effects::NodeEffects, refusal};
use crate::{
    graph::{Graph, Node, NodeIndex, check_same_type, pairing_order},
    op::{Operation, Parts, Shape},
};

impl Executable {
    /// Replaces what `node` does in later launches. Launches that are queued keep what they had,
    /// and the graph is not affected.
    ///
    /// `node` is of the graph that was instantiated, also after an [`update`](Self::update) from
    /// another. The operation must be of the node's type, and a copy must keep its direction.
    ///
    /// The executable holds what every node update used, once each, until it is dropped or updated
    /// as a whole: see [`accumulated_bytes`](Self::accumulated_bytes).
    #[inline]
    pub fn update_node(&mut self, node: &Node, operation: impl Into<Operation>) -> Result<()> {
        let updated = self.try_update_node(node, &operation.into().0);
        updated.map_err(|error| node.name.blame_update(error, "an executable"))
    }

    fn try_update_node(&mut self, node: &Node, operation: &Parts) -> Result<()> {
        let (old, new) = (self.shape_of(node)?, operation.action.shape());
        operation.check(self.handle.context())?;
        check_same_type(old, new)?;
        let effects = operation.effects(&node.name.label);

        self.handle.edit(&node.graph, |exec| {
            let graph = exec.graph();
            self.accumulator.holding(&operation.uses.owners, || {
                // SAFETY: the node is one that was instantiated, both objects are locked, the
                // accumulator holds the operation's owners, and its effects are stored below.
                let updated = operation.action.with_node_params(graph.context(), |params| unsafe {
                    graph.driver().cuGraphExecNodeSetParams(exec.as_raw(), node.raw.0, params)
                });
                updated.map_err(|error| refusal::of_node_update(error.into(), old, new))
            })
        })?;

        self.shapes[node.name.index.0] = new;
        self.effects.set(node.name.index, effects);
        Ok(())
    }

    #[inline]
    fn shape_of(&self, node: &Node) -> Result<Shape> {
        let cause = match self.shapes.get(node.name.index.0) {
            _ if node.graph_id != self.source => {
                "it is not of the graph that the executable was instantiated from"
            }
            None => "it was added after the executable was instantiated",
            Some(&shape) => return Ok(shape),
        };
        Err(Error::new(ErrorKind::WrongGraph, cause))
    }

    /// Makes later launches do what `graph` describes now, which overrides all node updates. What
    /// the executable held before is released once the launches that are queued have ended.
    ///
    /// `graph` is the one that was instantiated, or one with the same nodes and edges, added in the
    /// same order. The executable does not keep it alive.
    ///
    /// # Errors
    /// [`UpdateRefused`](ErrorKind::UpdateRefused) if the graphs differ in more than an update can
    /// change. The executable is then as it was.
    pub fn update(&mut self, graph: &Graph) -> Result<()> {
        let mut effects = Vec::new();
        if graph.records.iter().any(|record| record.effects.is_some()) {
            effects.extend(self.pairs(graph).filter_map(|(ours, theirs)| {
                Some((ours, graph.records[theirs.0].effects.clone()?))
            }));
        }
        let mut refusal = None;
        let updated = self.handle.edit(&graph.handle, |exec| {
            Accumulator::lend(exec.graph(), || {
                exec.update().map_err(|refused| refusal.insert(refused).error.clone())
            })
        });
        let ((), accumulator) = updated.map_err(|error| {
            let error = refusal.map_or(error, |refusal| self.explain(refusal, graph));
            error.attempting("update an executable from a graph")
        })?;
        self.accumulator = accumulator;
        let old = mem::replace(&mut self.effects, NodeEffects::new(effects));
        if !old.all().is_empty() {
            // The driver has let go already, so this may be a callback's last reference.
            self.handle.context().drop_later(old);
        }
        Ok(())
    }

    /// Each of our nodes with the node of `graph` that a whole update would give it.
    fn pairs(&self, graph: &Graph) -> impl Iterator<Item = (NodeIndex, NodeIndex)> {
        self.pairing_order.iter().copied().zip(pairing_order(&graph.records))
    }

    #[cold]
    fn explain(&self, refusal: Refusal, graph: &Graph) -> Error {
        let (error, record) = refusal::at_node(refusal, &graph.records);
        let (ours, theirs) = (self.shapes.len(), graph.records.len());
        if ours != theirs {
            let counts = format!("the executable has {ours} nodes and the graph {theirs}");
            return refusal::of_update(error.explained(counts), None);
        }
        let change = record.and_then(|record| {
            let (ours, _) = self.pairs(graph).find(|(_, theirs)| *theirs == record.name.index)?;
            Some((self.shapes[ours.0], record.shape))
        });
        refusal::of_update(error, change)
    }
}
