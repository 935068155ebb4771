//! Makes a small program of a block's recording, whose nodes then join those of the replay.
//!
//! ```text
//! recording ─► nodes ─► (a second recording) ─► temporaries ─► accesses ─► order ─► place
//! ```
//!
//! The work of one stream gets the edges that its accesses need, and work with forks keeps those
//! that it has. All the block's allocations lie in one scratch buffer of the replay. An [`Import`]
//! does not depend on where that is.
#![allow(unsafe_code)]

mod accesses;
mod layout;
mod nodes;
mod pointees;
mod temporaries;
mod warming;

use std::{fmt, sync::Arc};

use cuda_handles::{
    AccessMode, Context, GridWait, Owner, Result, Span, recoverably, sys::CUresult,
};

use self::{
    layout::Layout,
    nodes::Captured,
    temporaries::{ALIGNMENT, Temporary},
};
pub(crate) use self::{nodes::name_node, pointees::Pointees};
use super::{Named, Task, Work};
use crate::{
    base::id::Slot,
    graph::{Graph, RareAttributes},
    memory::buffer::{DeviceBuffer, MemoryKind},
    op::{Action, Field, OperandKind, Operation, OperationData, RawFunction, Writes},
    program::{Access, Accesses, Program, Resource, StepId},
};

/// Why a [block](crate::blocks#blocks-that-are-not-imported) runs as the graph that was captured,
/// and not as nodes of its replay. Each variant has a text for people to read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NotImported {
    /// It has a node that cannot be made again from what the driver tells. Those are a child graph,
    /// a conditional node, a copy with an array or another device's memory, a kernel that can be
    /// updated from the device, and a node of a kind that this library does not read.
    Unreadable(String),
    /// It allocates, and two recordings with the same parameters differ by more than their
    /// addresses. Each launch then repeats the first recording, with any position or scalar that
    /// the closure would have changed.
    Unsteady(String),
    /// It allocates, and has an unknown kernel or a host callback that could find a temporary's
    /// address in memory, where nothing would move it.
    ///
    /// That is one which runs while a temporary exists, and which has no argument for that, follows
    /// an upload, or is given memory of the host. A [`KernelCatalog`](crate::blocks::KernelCatalog)
    /// that knows the kernel rules this out.
    HiddenPointers(String),
}

impl fmt::Display for NotImported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreadable(why) => f.write_str(why),
            Self::Unsteady(why) => write!(f, "two recordings with the same values differ: {why}"),
            Self::HiddenPointers(why) => write!(
                f,
                "it may hide a pointer to a temporary: {why}, and no `KernelCatalog` knows that node"
            ),
        }
    }
}

/// One node of an imported block.
struct Part {
    operation: Operation,
    /// The fields that point into the temporaries, each with its offset in their scratch buffer.
    pointers: Vec<(Field, u64)>,
    accesses: Accesses,
    /// Its node in the recording, if it is another library's kernel that has a catalog.
    catalogued: Option<Slot>,
}

/// All of a block that no patch can change.
#[derive(PartialEq)]
pub(crate) struct Wiring {
    /// It has a node for each part, and then one for the block, whose body they are.
    pub(crate) program: Program,
    /// By part.
    pub(crate) attributes: Vec<RareAttributes>,
    /// By part, whether it is a kernel that only [computes
    /// results](crate::blocks::KernelKind::Results). Such a one waits for no other, and never lets
    /// the next start early.
    pub(crate) computes_results: Vec<bool>,
}

pub(crate) struct Import {
    parts: Vec<Part>,
    pub(crate) wiring: Arc<Wiring>,
    pub(crate) allocations: usize,
    /// The size of the scratch buffer for those.
    pub(crate) scratch_bytes: usize,
    /// What its parts were read from. It comes after them, as in a placed block.
    pub(crate) recording: Arc<Graph>,
    pub(crate) pointees: Arc<Pointees>,
}

/// What an import is for.
pub(crate) struct Request<'a> {
    pub(crate) step: StepId,
    pub(crate) optimizes: bool,
    /// That of the block's last recording. Its edges stay if they can, so that the change is a
    /// patch.
    pub(crate) earlier: Option<&'a Wiring>,
    /// The scratch buffers that it has asked for.
    pub(crate) scratch: Named,
}

impl Captured<'_> {
    /// The same work as a node of any graph. `owner` holds the recording, if another library has a
    /// part in that.
    fn operation(&self, context: &Context, owner: Option<&Owner>) -> Result<Operation> {
        let mut data = if self.allocates_or_frees() {
            OperationData::of(Action::Empty)
        } else {
            self.data.clone()
        };
        owner.into_iter().for_each(|it| data.uses.keep(Field::Whole, it.clone()));
        for field in [Field::Source, Field::Destination] {
            // An executable takes fewer changes of a unified operand.
            if let Some(it) = temporaries::operand(&mut data.action, field)
                && matches!(it.memory, MemoryKind::Pool | MemoryKind::Device | MemoryKind::Graph)
            {
                it.kind = OperandKind::Device;
            }
        }
        if let Action::Kernel(kernel) = &mut data.action {
            if let Some(copy) = self.copy() {
                kernel.function = RawFunction::of(copy);
                data.uses.keep(Field::Function, copy.module().owner());
                // SAFETY: the operation holds the copy's module. The catalog keeps its copies by
                // context, and gave this one for `context`.
                unsafe { kernel.function.admit(context, &kernel.grid) }?;
            } else if kernel.function.wait() == GridWait::Inherited {
                // It keeps the library's own programmatic edge, and gets no other.
                kernel.function.1 = GridWait::Own;
            }
        }
        Ok(Operation(data.into()))
    }
}

fn is_of_capture(code: CUresult) -> bool {
    let first = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    (first.0..=CUresult::CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD.0).contains(&code.0)
}

/// Gives `nodes` their pointers, and returns what those point into.
fn find_temporaries(
    (recording, pointees): (&Graph, &Pointees),
    nodes: &mut [Captured<'_>],
    again: impl FnOnce() -> Result<Graph>,
) -> Result<Result<Vec<Temporary>, NotImported>> {
    let (context, graph) = (recording.handle.context(), &recording.definition);
    if graph.allocations.is_empty() {
        return Ok(Ok(Vec::new()));
    }
    // A library that keeps pointers in memory could overwrite them in a second recording.
    if let Some(why) = temporaries::find_hidden(context, nodes, pointees) {
        return Ok(Err(why));
    }
    match recoverably(again) {
        Ok(other) => Ok(temporaries::find(context, [graph, &other.definition], nodes)),
        // A failure of the driver says nothing about the block, unlike a call that no capture allows.
        Err(error) if error.code().is_some_and(|code| !is_of_capture(code)) => Err(error),
        Err(error) => Ok(Err(NotImported::Unsteady(format!("the second has failed ({error})")))),
    }
}

impl Import {
    /// `again` records the block with the same values, which is needed only if it allocates.
    pub(crate) fn of(
        (recording, pointees): (&Arc<Graph>, &Arc<Pointees>),
        again: impl FnOnce() -> Result<Graph>,
        request: &Request<'_>,
    ) -> Result<Result<Self, NotImported>> {
        let (context, empty) = (recording.handle.context(), OperationData::of(Action::Empty));
        if let Some(why) = nodes::find_unreadable(context, &recording.definition, pointees) {
            return Ok(Err(why));
        }
        let mut nodes = nodes::read(recording)?;
        if let Some(node) = nodes.iter().find(|it| it.attributes.is_updatable()) {
            let why = node.name(context) + " can be updated from the device";
            return Ok(Err(NotImported::Unreadable(why)));
        }
        let temporaries = match find_temporaries((recording, pointees), &mut nodes, again)? {
            Ok(found) => found,
            Err(why) => return Ok(Err(why)),
        };

        // Where the edges stay, a node that allocated or freed stays as an empty one.
        let is_chain = nodes::is_chain(&nodes);
        nodes.retain(|it| !(is_chain && it.allocates_or_frees()));
        nodes.extend(nodes.is_empty().then(|| Captured::of(&empty)));
        let layout = Layout::of((&nodes, is_chain), &temporaries, pointees, request);

        let owner = recording.definition.has_foreign_objects.then(|| Owner::new(recording.clone()));
        let part = |(index, node): (usize, &Captured<'_>)| {
            let (mut operation, accesses) =
                (node.operation(context, owner.as_ref())?, layout.accesses(index));
            let mut pointers =
                Vec::from_iter(node.pointers.iter().map(|it| (it.field, layout.offset(it))));
            if let (Action::Kernel(launch), Some(copy)) = (&mut operation.0.action, node.copy()) {
                pointers.extend(warming::append(launch, copy, &accesses));
            }
            let catalogued = node.slot.filter(|_| node.known.is_some());
            Ok(Part { operation, pointers, accesses, catalogued })
        };
        let parts = nodes.iter().enumerate().map(part).collect::<Result<_>>()?;
        let wiring = Wiring {
            program: layout.program,
            attributes: nodes.iter().map(|it| it.attributes.clone()).collect(),
            computes_results: nodes
                .iter()
                .map(|it| matches!(it.writes(), Some(Writes::Results)))
                .collect(),
        };
        // The scratch buffer is less aligned than the temporaries are.
        let (bytes, slack) =
            (layout.placement.bytes as usize, ALIGNMENT as usize - cuda_handles::ALIGNMENT);
        Ok(Ok(Self {
            parts,
            wiring: Arc::new(wiring),
            allocations: temporaries.len(),
            scratch_bytes: if bytes > 0 { bytes + slack } else { 0 },
            recording: recording.clone(),
            pointees: pointees.clone(),
        }))
    }

    /// Those of all its parts, except of the temporaries.
    pub(crate) fn accesses(&self) -> Accesses {
        let all = Accesses::union(self.parts.iter().map(|part| &part.accesses));
        Accesses::new(
            all.iter().filter(|it| it.resource != Resource::Arena).collect(),
            all.is_barrier,
        )
    }

    /// The writes that another library's kernel makes to buffers which were declared for it.
    pub(crate) fn declared_writes(&self, part: usize) -> impl Iterator<Item = Span> {
        let Part { accesses, catalogued, .. } = &self.parts[part];
        let declared = catalogued.and_then(|slot| self.recording.definition.catalogued.get(&slot));
        accesses.iter().filter_map(move |Access { resource, start, end, mode, .. }| {
            let (_, most) = declared?.around(start)?;
            let is_write = resource == Resource::Memory && mode.min(most) == AccessMode::Write;
            is_write.then_some(Span { start, end, mode })
        })
    }

    /// The work of its parts, with the temporaries in `room`. It has one if it has any of those.
    pub(crate) fn placed(&self, room: Option<&DeviceBuffer<u8>>) -> Vec<Work> {
        let place = |part: &Part| {
            let mut operation = part.operation.clone();
            let OperationData { action, uses, .. } = &mut *operation.0;
            if let Some(room) = room.filter(|_| !part.pointers.is_empty()) {
                for &(field, offset) in &part.pointers {
                    let address = room.start().next_multiple_of(ALIGNMENT) + offset;
                    if let Some(it) = temporaries::operand(action, field) {
                        (it.address, it.memory) = (address, room.kind());
                        uses.forget(|it| it == field);
                    } else if let (Action::Kernel(kernel), Field::Arg(at)) = (&mut *action, field) {
                        kernel.args[at.into()..][..8].copy_from_slice(&address.to_ne_bytes());
                    }
                }
                uses.buffer(Field::Whole, room, AccessMode::Write);
            }
            Work::of(Task::Operation(operation), part.accesses.clone())
        };
        self.parts.iter().map(place).collect()
    }
}
