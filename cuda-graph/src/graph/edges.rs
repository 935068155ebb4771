//! Listing, adding and removing edges.
#![allow(unsafe_code)]

use cuda_handles::{Error, ErrorKind, GraphEditor, Result};

use super::{
    Graph, calls,
    definition::Definition,
    node::Node,
    topology::{EdgeKind, Link, Topology},
};
use crate::base::{error::invalid, id::Slot, sync::lock};

/// `to` runs after `from`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edge {
    /// The dependency.
    pub from: Node,
    /// The dependent.
    pub to: Node,
    /// What `to` waits for.
    pub kind: EdgeKind,
}

impl Definition {
    fn ends(&self, from: &Node, to: &Node) -> Result<[Slot; 2]> {
        let find = |node: &Node| self.find(node, || node.name.to_string());
        Ok([find(from)?, find(to)?])
    }

    pub(crate) fn add_edge(
        &mut self,
        root: &GraphEditor<'_>,
        ends: [Slot; 2],
        kind: EdgeKind,
    ) -> Result<()> {
        let ([from, to], topology) = (ends, &self.topology);
        if topology[from].is_body() || topology[to].is_body() {
            return Err(invalid("a body has no edges; its conditional node has"));
        }
        if topology[from].parent != topology[to].parent {
            let cause = "they are not in the same child graph or body";
            return Err(Error::new(ErrorKind::WrongGraph, cause));
        }
        if topology.link_between(from, to).is_some() {
            return Err(invalid("there is one already"));
        }
        if topology.would_close_cycle(from, to) {
            return Err(invalid("it would close a cycle"));
        }
        let is_no_kernel = |&slot: &Slot| self.version(slot).action.launch().is_none();
        if let Some(slot) =
            ends.into_iter().find(is_no_kernel).filter(|_| kind != EdgeKind::Completion)
        {
            let (name, action) = (self.name(slot), &self.version(slot).action);
            return Err(invalid(format!(
                "a programmatic edge joins two kernels, and {name} is {action}"
            )));
        }
        if kind != EdgeKind::Completion {
            self.version(to).action.expect_able_to_wait()?;
        }
        let (link, graph) = (Link::new(from, kind), &self.editor(root, topology[to].parent));
        // SAFETY: both nodes are of that graph.
        unsafe { calls::add_edge(graph, ends.map(|slot| topology[slot].raw), link) }?;
        Topology::edit(&mut self.topology).link(link, to);
        lock(&self.allocations.ancestry).note_edge(&self.topology, from, to);
        Ok(())
    }

    fn remove_edge(&mut self, root: &GraphEditor<'_>, ends: [Slot; 2]) -> Result<()> {
        let ([from, to], topology) = (ends, &self.topology);
        let link = topology.link_between(from, to).ok_or_else(|| invalid("there is none"))?;
        self.allocations.expect_none("nothing can be removed from it")?;
        let graph = &self.editor(root, topology[to].parent);
        // SAFETY: both nodes are of that graph.
        unsafe { calls::remove_edge(graph, ends.map(|slot| topology[slot].raw), link) }?;
        Topology::edit(&mut self.topology).unlink(from, to);
        self.reread_order(graph, to);
        Ok(())
    }
}

impl Graph {
    /// Makes `to` run after `from`. With a `kind` other than [`Completion`](EdgeKind::Completion),
    /// two kernels can overlap.
    ///
    /// # Errors
    /// - [`InvalidArgument`](ErrorKind::InvalidArgument) if the edge exists or would close a cycle,
    ///   or if the nodes do not meet the demands of its [kind](EdgeKind).
    /// - [`WrongGraph`](ErrorKind::WrongGraph) if they are not in the same graph, child graph or
    ///   body.
    pub fn add_edge(&mut self, from: &Node, to: &Node, kind: EdgeKind) -> Result<()> {
        self.edit(|graph, root| graph.add_edge(root, graph.ends(from, to)?, kind))
            .map_err(|error| error.reporting(format_args!("add an edge from {from:?} to {to:?}")))
    }

    /// Removes the edge between two nodes, of whichever kind.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if the graph has allocations.
    pub fn remove_edge(&mut self, from: &Node, to: &Node) -> Result<()> {
        self.edit(|graph, root| graph.remove_edge(root, graph.ends(from, to)?)).map_err(|error| {
            error.reporting(format_args!("remove the edge from {from:?} to {to:?}"))
        })
    }

    /// Every edge, those within child nodes and bodies last.
    pub fn edges(&self) -> Vec<Edge> {
        let (graph, mut edges) = (&self.definition, Vec::new());
        for to in graph.topology.descendants(None) {
            edges.extend(graph.topology[to].after.iter().map(|link| Edge {
                from: graph.node(link.from),
                to: graph.node(to),
                kind: link.kind(),
            }));
        }
        edges
    }

    /// The nodes that `node` directly follows.
    pub fn dependencies(&self, node: &Node) -> Result<Vec<Node>> {
        let entry = &self.definition.topology[self.slot_to_read(node)?];
        Ok(self.handles(entry.after.iter().map(|link| link.from)))
    }

    /// The nodes that directly follow `node`.
    pub fn dependents(&self, node: &Node) -> Result<Vec<Node>> {
        let entry = &self.definition.topology[self.slot_to_read(node)?];
        Ok(self.handles(entry.before.iter().map(|dependent| dependent.to)))
    }
}
