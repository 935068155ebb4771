//! Work that is captured straight into a graph, between two of its outermost empty nodes.
//!
//! That is the only way to give a graph another library's conditional nodes, which the driver can
//! neither read nor copy. The graph knows nothing of the new nodes. The second empty node stands
//! for them, and has all that they use.
#![allow(unsafe_code)]

use cuda_handles::{self as handles, Error, ErrorKind, Result};

use super::{
    Graph, calls,
    definition::Content,
    topology::{EdgeKind, Link, RawNode},
};
use crate::{
    base::id::Slot,
    op::{Action, NodeType, OperationData, Uses},
};

/// Where a capture is to put its nodes. Nothing else uses that graph meanwhile.
pub(crate) struct Insertion {
    pub(crate) graph: handles::Graph,
    pub(crate) after: RawNode,
    /// How many nodes the graph has before.
    pub(crate) nodes: usize,
}

impl Graph {
    /// `record` gives a graph that knows `start` and the new nodes, and has no handle of its own.
    /// After an error this one must not run.
    pub(crate) fn insert(
        &mut self,
        [start, end]: [Slot; 2],
        record: impl FnOnce(Insertion) -> Result<Graph>,
    ) -> Result<()> {
        let (after, nodes) =
            (self.definition.topology[start].raw, self.handle.edit(calls::node_count)?);
        let insertion = Insertion { graph: self.handle.clone(), after, nodes };
        self.definition.has_foreign_objects = true;
        let recorded = record(insertion)?;
        let (theirs, mut uses) = (&recorded.definition, Uses::default());
        for version in theirs.versions().flatten() {
            if let Action::Host(_) = version.action {
                let cause = "a block with conditional nodes cannot have a `HostCall`";
                return Err(Error::new(ErrorKind::Unsupported, cause)
                    .advising("give that a step of its own"));
            }
            uses.merge_memory(&version.uses);
        }
        uses.bundle();
        self.edit(|graph, editor| {
            let link = Link::new(start, EdgeKind::Completion);
            let [first, last] = [start, end].map(|slot| graph.topology[slot].raw);
            let new = theirs.topology.members(None).into_iter().map(|slot| &theirs.topology[slot]);
            for entry in new.filter(|entry| entry.raw != first) {
                let before = entry.after.is_empty().then_some([first, entry.raw]);
                let behind = entry.before.is_empty().then_some([entry.raw, last]);
                for ends in before.into_iter().chain(behind) {
                    // SAFETY: `first` and `last` are outermost nodes of this graph, which is
                    // locked, and the capture has put the new node beside them.
                    unsafe { calls::add_edge(editor, ends, link) }?;
                }
            }
            if !theirs.allocations.is_empty() {
                if let Some(free) = theirs.seal(editor)? {
                    // SAFETY: `seal` has just added the free to this graph, which `last` is of too.
                    unsafe { calls::add_edge(editor, [free, last], link) }?;
                }
                graph.allocations.note_child();
            }
            graph.foreign_sizes.insert(Some(end), theirs.sizes().collect());
            let action = Action::Other(NodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL);
            let version =
                OperationData { action, uses, label: recorded.label.clone() }.into_version();
            graph.contents[end.index()] = Some(Content { version, attachment: None });
            Ok(())
        })
    }
}
