//! What the caller says that another library's nodes use.
//!
//! Nothing tells which node uses which buffer, so each holds them all. Only a copy or a fill shows
//! its operands, and holds just those if they were declared.
//!
//! The library's own objects are held by the graph, and not by nodes. The library can attach state
//! of its own to the graph, which outlasts any node, and wait for that state's end in an object's
//! drop. NCCL does so with a communicator. Dropped before the graph, that would stop the cleanup
//! thread for good.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

use bytemuck::Pod;
use cuda_handles::{
    AccessMode, Context, Error, ErrorKind, GraphEditor, Owner, Result, sys::CUdeviceptr,
};

use super::{definition::Definition, node::NodeName};
use crate::{
    base::{id::Serial, sync::lock},
    memory::buffer::{Buffer, Memory, MemoryKind},
    op::{Action, Field, KernelCatalog, NodeLabel, Operand, OperandKind, OperationData, Uses},
};

/// Addresses, each range with what holds and guards it.
type DeclaredRanges = Vec<(Range<CUdeviceptr>, Uses)>;

/// A catalog, and the buffers that were declared beside it.
pub(crate) struct Catalogued {
    pub(crate) catalog: KernelCatalog,
    /// Sorted and apart. Buffers that overlap are one, which is written if any of them is.
    buffers: Vec<(Range<CUdeviceptr>, AccessMode)>,
}

impl Catalogued {
    /// The declared memory that `address` points into.
    pub(crate) fn around(&self, address: CUdeviceptr) -> Option<(Range<CUdeviceptr>, AccessMode)> {
        let before = &self.buffers[..self.buffers.partition_point(|it| it.0.start <= address)];
        before.last().filter(|it| it.0.contains(&address)).cloned()
    }
}

#[derive(Debug, Default)]
pub(crate) struct ForeignUses {
    all: Uses,
    readable: DeclaredRanges,
    writable: DeclaredRanges,
    pub(crate) catalog: Option<KernelCatalog>,
    kept: Arc<Mutex<Vec<Owner>>>,
    /// The graph's share of `kept`. It is dropped after that and the catalog, and so has the last
    /// reference.
    holder: Option<Owner>,
    pub(crate) trusts_host_memory: bool,
    pub(crate) label: NodeLabel,
}

impl ForeignUses {
    /// Has the graph hold all that is ever [kept](Self::keep), even if the library's work then
    /// fails.
    pub(crate) fn attach_to(&mut self, root: &GraphEditor<'_>) -> Result<()> {
        root.attach(self.holder.insert(root.context().foreign_owner(self.kept.clone())).clone())
            .map(drop)
    }

    pub(crate) fn keep(&mut self, owner: Owner) {
        lock(&self.kept).push(owner);
    }

    pub(crate) fn declare<T: Pod>(&mut self, buffer: &Buffer<T, impl Memory>, mode: AccessMode) {
        let mut uses = Uses::default();
        uses.buffer(Field::Whole, buffer, mode);
        self.declare_range(buffer.start(), buffer.bytes().len(), mode, uses);
    }

    pub(crate) fn declare_pageable<T: Pod + Send + Sync>(&mut self, elements: Arc<[T]>) {
        let (uses, address, len) = Uses::of_pageable(elements);
        self.declare_range(address, len, AccessMode::Read, uses);
    }

    fn declare_range(&mut self, start: CUdeviceptr, len: usize, mode: AccessMode, uses: Uses) {
        self.all.merge(&uses, |field| field);
        let declared = (start..start + len as u64, uses);
        self.writable.extend((mode == AccessMode::Write).then(|| declared.clone()));
        self.readable.push(declared);
    }

    pub(super) fn catalogued(&self) -> Option<Arc<Catalogued>> {
        let catalog = self.catalog.clone()?;
        let with = |mode| move |(bytes, _): &(Range<u64>, Uses)| (bytes.clone(), mode);
        let (read, written) = (self.readable.iter(), self.writable.iter());
        let mut buffers = Vec::from_iter(
            read.map(with(AccessMode::Read)).chain(written.map(with(AccessMode::Write))),
        );
        buffers.sort_by_key(|(bytes, _)| bytes.start);
        buffers.dedup_by(|(next, its_mode), (kept, mode)| {
            let overlaps = next.start < kept.end;
            if overlaps {
                (kept.end, *mode) = (kept.end.max(next.end), (*mode).max(*its_mode));
            }
            overlaps
        });
        Some(Arc::new(Catalogued { catalog, buffers }))
    }

    /// Checks what was declared, before `graph` takes the nodes.
    pub(super) fn seal(&mut self, graph: &mut Definition, context: &Context) -> Result<()> {
        self.all.check(context)?;
        graph.check_allocations(&self.all, None, &[], None)?;
        let size = |owner: &Owner| (owner.id(), owner.bytes());
        graph
            .foreign_sizes
            .entry(None)
            .or_default()
            .extend(self.all.owners().chain(&*lock(&self.kept)).map(size));
        graph.has_foreign_objects = true;
        self.all.bundle();
        keep_furthest(&mut self.readable);
        keep_furthest(&mut self.writable);
        Ok(())
    }

    /// Returns false for an operand in host or managed memory that nobody has declared or vouched
    /// for.
    fn provide(&self, uses: &mut Uses, field: Field, operand: &mut Operand) -> bool {
        let (start, end) = (operand.address, operand.address.saturating_add(operand.room as u64));
        let declared = if field == Field::Source { &self.readable } else { &self.writable };
        let nearest =
            declared[..declared.partition_point(|(bytes, _)| bytes.start <= start)].last();
        if let Some((bytes, declared)) = nearest.filter(|(bytes, _)| end <= bytes.end) {
            operand.room = (bytes.end - start) as usize;
            uses.merge(declared, |_| field);
            return true;
        }
        uses.merge(&self.all, |_| field);
        let is_shared_with_host = match operand.memory {
            MemoryKind::Pinned | MemoryKind::Managed => true,
            // Another graph's allocation looks pageable too.
            MemoryKind::Pageable => operand.kind != OperandKind::Device,
            _ => false,
        };
        !is_shared_with_host || self.trusts_host_memory
    }

    /// For the node that gets this number.
    pub(super) fn parts(&self, mut action: Action, serial: Serial) -> Result<OperationData> {
        let (mut uses, name) = (Uses::default(), NodeName { serial, label: None });
        match &mut action {
            Action::Copy(copy) => {
                for (side, field) in [Field::Source, Field::Destination].into_iter().enumerate() {
                    if !self.provide(&mut uses, field, &mut copy.operands[side]) {
                        let node = format!("{name} is {copy}, of {} bytes", copy.extents()[0]);
                        return Err(unowned(node, field, copy.operands[side].memory));
                    }
                }
            }
            Action::Fill(fill) => {
                if !self.provide(&mut uses, Field::Destination, &mut fill.to) {
                    let node = format!("{name} is a fill of {} bytes", fill.extent());
                    return Err(unowned(node, Field::Destination, fill.to.memory));
                }
            }
            Action::Empty | Action::Child => {}
            _ => uses.merge(&self.all, |field| field),
        }
        Ok(OperationData { action, uses, label: self.label.clone() })
    }
}

/// Sorts by start, and keeps the ranges that end behind all earlier ones. The last one that starts
/// at or before an address then reaches furthest from there.
fn keep_furthest(declared: &mut DeclaredRanges) {
    declared.sort_by_key(|(bytes, _)| bytes.start);
    declared.dedup_by(|(later, _), (earlier, _)| later.end < earlier.end);
}

fn unowned(node: String, field: Field, memory: MemoryKind) -> Error {
    let verb = if field == Field::Source { "read" } else { "write" };
    let remedy = match (memory, field) {
        (MemoryKind::Pinned, _) => {
            "use a `PinnedBuffer` and declare it with `reads` or `writes`, or `keep` the memory's owner \
             and vouch with `trust_pageable`"
        }
        (MemoryKind::Managed, _) => "`keep` the memory's owner, and vouch with `trust_pageable`",
        (_, Field::Source) => {
            "upload it before the capture, name it with `reads_pageable`, or vouch with `trust_pageable`"
        }
        _ => "copy to a `PinnedBuffer`, or vouch with `trust_pageable`",
    };
    let cause =
        format!("{node}, and each launch would {verb} {memory} that nothing owns or guards");
    Error::new(ErrorKind::Unowned, cause).advising(remedy)
}
