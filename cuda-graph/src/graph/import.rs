//! Enters the nodes that another library has captured, with the owners that it named for them.
#![allow(unsafe_code)]

use cuda_handles::{Error, ErrorKind, GraphEditor, GridWait, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    calls,
    child::{MAX_DEPTH, too_deep},
    definition::{Content, Definition, NodePosition},
    foreign_uses::ForeignUses,
    insertion::Insertion,
    read::Reader,
    topology::{EdgeKind, Link, RawNode, Topology},
    transaction::attach,
};
use crate::{base::id::Slot, op::Action};

/// About how many nodes the driver lists in the time that it takes to ask for one's dependencies.
const LISTED_PER_VISIT: usize = 64;

/// Keeps a definition in step with a graph that others add to.
#[derive(Default)]
pub(crate) struct Importer {
    known: FxHashMap<usize, Slot>,
    /// How many of them are outermost nodes, which lead the driver's list.
    outermost: usize,
    imported: FxHashSet<Slot>,
}

/// Nothing says what such work uses, and it would upset the order of the nodes.
fn stray() -> Error {
    Error::new(ErrorKind::CaptureFailed, "work was put on a raw stream outside `Capture::foreign`")
}

impl Importer {
    pub(crate) fn note(&mut self, graph: &Definition, slot: Slot) {
        self.known.insert(graph.topology[slot].raw.0.addr(), slot);
        self.outermost += usize::from(graph.topology[slot].parent.is_none());
    }

    /// For a capture into a graph that has nodes already, of which `graph` comes to know just the
    /// one that it follows.
    pub(crate) fn start_at(&mut self, graph: &mut Definition, insertion: &Insertion) {
        let slot = graph.adopt_empty(insertion.after);
        self.note(graph, slot);
        self.imported.insert(slot);
        self.outermost = insertion.nodes;
    }

    pub(crate) fn has_imported(&self, slot: Slot) -> bool {
        self.imported.contains(&slot)
    }

    pub(crate) fn slot_of(&self, raw: RawNode) -> Result<Slot> {
        self.known.get(&raw.0.addr()).copied().ok_or_else(stray)
    }

    pub(crate) fn expect_complete(&self, root: &GraphEditor<'_>) -> Result<()> {
        if calls::node_count(root)? == self.outermost { Ok(()) } else { Err(stray()) }
    }

    /// Enters the nodes that `graph` lacks, and returns the outermost of them. `end` is where they
    /// may end. After an error the graph must not run.
    ///
    /// # Safety
    /// `root` is the editor of `graph`, and `end` one of its nodes. What the new nodes use is
    /// alive, and stays so for as long as the declared owners.
    pub(crate) unsafe fn import(
        &mut self,
        graph: &mut Definition,
        root: &GraphEditor<'_>,
        declared: &mut ForeignUses,
        end: Option<RawNode>,
    ) -> Result<Vec<Slot>> {
        declared.seal(graph, root.context())?;
        // SAFETY: the caller's promise.
        let new = unsafe {
            let new = match self.short_chain(root, end)? {
                Some(chain) => chain,
                None => calls::nodes(root)?.into_iter().skip(self.outermost).collect(),
            };
            self.import_within(graph, root, (None, new), declared, &mut Reader::new(root))
        }?;
        if let Some(catalogued) = declared.catalogued() {
            graph.catalogued.extend(new.iter().map(|&slot| (slot, catalogued.clone())));
        }
        Ok(new)
    }

    /// The new outermost nodes, if they are few and form a chain up to `end`. To list all nodes
    /// after each small piece of a large capture would be quadratic.
    ///
    /// # Safety
    /// `end` is a node of the graph that `root` edits.
    unsafe fn short_chain(
        &self,
        root: &GraphEditor<'_>,
        mut end: Option<RawNode>,
    ) -> Result<Option<Vec<RawNode>>> {
        let count = calls::node_count(root)?.saturating_sub(self.outermost);
        if count * LISTED_PER_VISIT > self.outermost {
            return Ok(None);
        }
        let (mut chain, is_new) =
            (Vec::new(), |raw: &RawNode| !self.known.contains_key(&raw.0.addr()));
        while let Some(raw) = end.filter(|raw| is_new(raw) && chain.len() < count) {
            chain.push(raw);
            // SAFETY: the caller vouches that the first is of that graph, and so are its
            // dependencies.
            end = unsafe { calls::dependencies(root, raw) }?
                .into_iter()
                .map(|(raw, _)| raw)
                .find(is_new);
        }
        chain.reverse();
        Ok((chain.len() == count).then_some(chain))
    }

    /// # Safety
    /// As for [`import`](Self::import), and `nodes` are of the graph within `parent`.
    unsafe fn import_within(
        &mut self,
        graph: &mut Definition,
        root: &GraphEditor<'_>,
        (parent, nodes): (Option<Slot>, Vec<RawNode>),
        declared: &ForeignUses,
        reader: &mut Reader<'_>,
    ) -> Result<Vec<Slot>> {
        if graph.topology.depth_of(parent) > MAX_DEPTH {
            return Err(too_deep());
        }
        let (editor, mut new, mut edges) = (&graph.editor(root, parent), Vec::new(), Vec::new());
        for raw in nodes {
            // SAFETY: the node is of that graph, and the caller vouches for what it uses.
            let (mut action, after) = unsafe {
                (reader.action(raw, &graph.allocations)?, calls::dependencies(editor, raw)?)
            };
            // The library that has made such an edge knows its kernel.
            if let Action::Kernel(kernel) = &mut action
                && after.iter().any(|&(_, data)| EdgeKind::of(data) != EdgeKind::Completion)
            {
                kernel.function.1 = GridWait::Inherited;
            }
            let version = declared.parts(action, graph.topology.next_serial())?.into_version();
            let content =
                Content { attachment: attach(editor, &version)?, version: version.clone() };
            let slot =
                graph.commit(raw, NodePosition { parent, ..NodePosition::default() }, content);
            graph.allocations.note(slot, &version.action);
            self.note(graph, slot);
            self.imported.insert(slot);
            new.push(slot);
            edges.push(after);
            if version.action == Action::Child {
                // SAFETY: `raw` is a child node of that graph, the members are of its inner graph,
                // and the caller vouches for what they use.
                unsafe {
                    Topology::edit(&mut graph.topology)
                        .set_interior(slot, calls::child_graph(editor, raw)?);
                    let members = calls::nodes(&graph.editor(root, Some(slot)))?;
                    self.import_within(graph, root, (Some(slot), members), declared, reader)?;
                }
            }
        }
        for (&slot, after) in new.iter().zip(edges) {
            for (raw, data) in after {
                let from = self.slot_of(raw)?;
                Topology::edit(&mut graph.topology).link(Link::from_raw(from, data), slot);
            }
        }
        Ok(new)
    }
}
