//! Enters the nodes that another library has captured, with the owners that it named for them.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::Pod;
use cuda_handles::{AccessMode, Error, ErrorKind, GraphEditor, Owner, Result, sys::CUdeviceptr};
use rustc_hash::FxHashMap;

use super::{
    calls,
    child::{MAX_DEPTH, too_deep},
    definition::{Content, Definition, Place},
    read::Reader,
    topology::{Link, RawNode, Topology},
    transaction::attach,
};
use crate::{
    buffer::{Buffer, Memory},
    id::Slot,
    op::{Action, Field, Label, Operand, Parts, Uses},
};

/// What some foreign nodes use. Nothing tells which uses which, so each holds all of it. Only a
/// copy or a fill shows its operands, and holds just those if they were declared.
#[derive(Debug, Default)]
pub(crate) struct Provider {
    all: Uses,
    declared: Vec<(Range<CUdeviceptr>, AccessMode, Uses)>,
    pub(crate) label: Label,
}

impl Provider {
    pub(crate) fn keep(&mut self, owner: Owner) {
        self.all.keep(Field::Whole, owner);
    }

    pub(crate) fn declare<T: Pod>(&mut self, buffer: &Buffer<T, impl Memory>, mode: AccessMode) {
        let mut uses = Uses::default();
        uses.buffer(Field::Whole, buffer, mode);
        self.all.merge(&uses, |field| field);
        self.declared.push((
            buffer.address()..buffer.address() + buffer.bytes().len() as u64,
            mode,
            uses,
        ));
    }

    fn provide(&self, uses: &mut Uses, field: Field, operand: &mut Operand) {
        let (start, end) = (operand.address, operand.address.saturating_add(operand.room as u64));
        let needed = if field == Field::Source { AccessMode::Read } else { AccessMode::Write };
        let covering = self
            .declared
            .iter()
            .filter(|(bytes, mode, _)| bytes.start <= start && end <= bytes.end && *mode >= needed);
        match covering.max_by_key(|(bytes, ..)| bytes.end) {
            Some((bytes, _, declared)) => {
                operand.room = (bytes.end - start) as usize;
                uses.merge(declared, |_| field);
            }
            None => uses.merge(&self.all, |_| field),
        }
    }

    fn parts(&self, mut action: Action) -> Parts {
        let mut uses = Uses::default();
        match &mut action {
            Action::Copy(copy) => {
                self.provide(&mut uses, Field::Source, &mut copy.operands[0]);
                self.provide(&mut uses, Field::Destination, &mut copy.operands[1]);
            }
            Action::Fill(fill) => self.provide(&mut uses, Field::Destination, &mut fill.to),
            Action::Empty | Action::Child => {}
            _ => uses.merge(&self.all, |field| field),
        }
        Parts { action, uses, label: self.label.clone() }
    }
}

/// Keeps a definition in step with a graph that others add to.
#[derive(Default)]
pub(crate) struct Importer {
    known: FxHashMap<usize, Slot>,
    /// How many of them are outermost nodes, which lead the driver's list.
    outermost: usize,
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

    pub(crate) fn slot_of(&self, raw: RawNode) -> Result<Slot> {
        self.known.get(&raw.0.addr()).copied().ok_or_else(stray)
    }

    pub(crate) fn expect_complete(&self, root: &GraphEditor<'_>) -> Result<()> {
        if calls::node_count(root)? == self.outermost { Ok(()) } else { Err(stray()) }
    }

    /// Enters the nodes that `graph` lacks, and returns the outermost of them. After an error the
    /// graph must not run.
    ///
    /// # Safety
    /// `root` is the editor of `graph`, and what the new nodes use is alive, and stays so for as
    /// long as the provider's owners.
    pub(crate) unsafe fn import(
        &mut self,
        graph: &mut Definition,
        root: &GraphEditor<'_>,
        provider: &mut Provider,
    ) -> Result<Vec<Slot>> {
        provider.all.check(root.context())?;
        graph.check_allocations(&provider.all, None, &[], None)?;
        provider.all.bundle();
        // SAFETY: the caller's promise.
        unsafe { self.import_within(graph, root, None, provider, &mut Reader::new(root)) }
    }

    unsafe fn import_within(
        &mut self,
        graph: &mut Definition,
        root: &GraphEditor<'_>,
        parent: Option<Slot>,
        provider: &Provider,
        reader: &mut Reader<'_>,
    ) -> Result<Vec<Slot>> {
        if graph.topology.depth_of(parent) > MAX_DEPTH {
            return Err(too_deep());
        }
        let (editor, mut new) = (&graph.editor(root, parent), Vec::new());
        for raw in calls::nodes(editor)?.into_iter().skip(if parent.is_none() {
            self.outermost
        } else {
            0
        }) {
            // SAFETY: the node is of that graph, and the caller vouches for what it uses.
            let version =
                provider.parts(unsafe { reader.action(raw, &graph.allocations) }?).into_version();
            let content =
                Content { attachment: attach(editor, &version)?, version: version.clone() };
            let slot = graph.commit(raw, Place { parent, ..Place::default() }, content);
            graph.allocations.note(slot, &version.action);
            self.note(graph, slot);
            new.push(slot);
            if version.action == Action::Child {
                // SAFETY: as above.
                unsafe {
                    Topology::edit(&mut graph.topology)
                        .set_interior(slot, calls::child_graph(editor, raw)?);
                    self.import_within(graph, root, Some(slot), provider, reader)?;
                }
            }
        }
        for &slot in &new {
            // SAFETY: the node is of that graph.
            for (raw, data) in unsafe { calls::dependencies(editor, graph.topology[slot].raw) }? {
                let from = self.slot_of(raw)?;
                Topology::edit(&mut graph.topology).link(Link::from_raw(from, data), slot);
            }
        }
        Ok(new)
    }
}
