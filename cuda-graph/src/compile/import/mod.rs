//! Makes a small program of a block's recording, whose nodes then join those of the replay.
//!
//! ```text
//! recording ─► nodes ─► (a second recording) ─► temporaries ─► accesses ─► order ─► place
//! ```
//!
//! The work of one stream gets the edges that its accesses need, and work with forks keeps those that it has. All the
//! block's allocations lie in one scratch buffer of the replay. An [`Import`] does not depend on where that is.
#![allow(unsafe_code)]

mod accesses;
mod nodes;
mod pointees;
mod temporaries;
mod warming;

use std::{fmt, sync::Arc};

use cuda_handles::{AccessMode, Context, GridWait, Owner, Result, recoverably};

use self::{
    nodes::Captured,
    temporaries::{ALIGNMENT, Groups, Temporary},
};
pub(crate) use self::{nodes::name_node, pointees::Pointees};
use super::{Named, Task, Work, arrange};
use crate::{
    graph::{Graph, RareAttributes},
    memory::buffer::{DeviceBuffer, MemoryKind},
    op::{Action, Field, OperandKind, Operation, OperationData, RawFunction, Writes},
    passes::{Lifetime, Placement},
    program::{Accesses, Cause, Dependency, NodeId, Op, Program, Resource, StepId},
};

/// Temporaries that are placed one by one may take twice the memory that they did in the recording, and this much more.
const SPARE_BYTES: u64 = 64 << 20;

/// Why a block runs as the graph that was captured, and not as nodes of its replay. Each has words for people.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NotImported {
    /// It has a node that cannot be made again from what the driver tells, such as a child graph or a conditional node.
    Unreadable(String),
    /// It allocates, and two recordings with the same values differ. So a launch repeats a position or a scalar that its
    /// closure would have changed.
    Unsteady(String),
    /// It allocates, and may reach a temporary through a pointer that cannot be found, and so not moved.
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
}

/// All of a block that no patch can change.
#[derive(PartialEq)]
pub(crate) struct Wiring {
    /// It has a node for each part, and then one for the block, whose body they are.
    pub(crate) program: Program,
    /// By part.
    pub(crate) attributes: Vec<RareAttributes>,
    /// By part, whether it is a kernel that only [computes results](crate::KernelKind::Results). Such a one waits for no
    /// other, and never lets the next start early.
    pub(crate) computes_results: Vec<bool>,
}

pub(crate) struct Import {
    parts: Vec<Part>,
    pub(crate) wiring: Arc<Wiring>,
    /// How many allocations it has, and the size of their scratch buffer.
    pub(crate) temporaries: (usize, usize),
    /// What its parts were read from.
    pub(crate) recording: Arc<Graph>,
    pub(crate) pointees: Arc<Pointees>,
}

/// What an import is for.
pub(crate) struct Request<'a> {
    pub(crate) step: StepId,
    pub(crate) optimizes: bool,
    /// That of the block's last recording. Its edges stay if they can, so that the change is a patch.
    pub(crate) earlier: Option<&'a Wiring>,
    /// The scratch buffers that it has asked for.
    pub(crate) scratch: Named,
}

/// A program with a node for each of `nodes`, and one around them.
fn unordered(nodes: &[&Captured<'_>], is_chain: bool, request: &Request<'_>) -> Program {
    let op = if is_chain { Op::Parallel } else { Op::Wired };
    let fits = |it: &&Program| it.nodes.len() == nodes.len() + 1 && it.nodes[nodes.len()].op == op;
    if let Some(earlier) = request.earlier.map(|it| &it.program).filter(fits).filter(|_| is_chain) {
        return earlier.clone();
    }
    let mut program = Program::default();
    let parts =
        Vec::from_iter(nodes.iter().map(|_| program.add(Op::Step(request.step), Vec::new())));
    for (node, captured) in program.nodes.iter_mut().zip(nodes).filter(|_| !is_chain) {
        let given = captured.after.iter().map(|it| NodeId(it.from.index()));
        node.after = given.map(|from| Dependency { from, cause: Cause::Given }).collect();
    }
    program.root = vec![program.add(op, vec![parts])];
    program
}

/// The edges and the places for one way to group the temporaries.
struct Layout {
    groups: Groups,
    accesses: Vec<Accesses>,
    program: Program,
    placement: Placement,
}

impl Layout {
    fn new(
        (nodes, program): (&[&Captured<'_>], Program),
        (temporaries, groups): (&[Temporary], Groups),
        pointees: &Pointees,
        request: &Request<'_>,
    ) -> Self {
        let mut accesses =
            accesses::find(nodes, (temporaries, &groups), (pointees, &request.scratch));
        accesses.push(Accesses::default());
        let needs = Vec::from_iter(groups.bytes.iter().map(|&it| (it, Lifetime::default())));
        let (ordered, placement) =
            arrange(program, |node| &accesses[node.0], &needs, request.optimizes);
        Self { groups, accesses, program: ordered.program, placement }
    }
}

impl Captured<'_> {
    /// The same work as a node of any graph. `owner` holds the recording, if another library has a part in that.
    fn operation(&self, context: &Context, owner: Option<&Owner>) -> Result<Operation> {
        let mut data = match self.data.action {
            Action::Allocation { .. } | Action::Free { .. } => OperationData::of(Action::Empty),
            _ => self.data.clone(),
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
                // SAFETY: the operation holds the copy, which is of this context.
                unsafe { kernel.function.admit(context, &kernel.grid) }?;
            } else if kernel.function.wait() == GridWait::Inherited {
                // It keeps the library's own programmatic edge, and gets no other.
                kernel.function.1 = GridWait::Own;
            }
        }
        Ok(Operation(data.into()))
    }
}

impl Import {
    /// `again` records the block with the same values, which is needed only if it allocates.
    pub(crate) fn of(
        (recording, pointees): (&Arc<Graph>, &Arc<Pointees>),
        again: impl FnOnce() -> Result<Graph>,
        request: &Request<'_>,
    ) -> Result<Result<Self, NotImported>> {
        let (context, graph) = (recording.handle.context(), &recording.definition);
        if let Some(why) = nodes::find_unreadable(context, graph, pointees) {
            return Ok(Err(why));
        }
        let mut all = nodes::read(recording)?;
        if let Some(number) = all.iter().position(|it| it.attributes.is_updatable()) {
            let name = name_node(context, number, all[number].data);
            return Ok(Err(NotImported::Unreadable(format!(
                "{name} can be updated from the device"
            ))));
        }
        // A library that keeps pointers in memory could overwrite them in a second recording.
        if let Some(why) = temporaries::find_hidden(context, &all, pointees) {
            return Ok(Err(why));
        }
        let found = (!graph.allocations.is_empty()).then(|| {
            let other = recoverably(again).map_err(|error| {
                NotImported::Unsteady(format!("the second has failed ({error})"))
            })?;
            temporaries::find(context, [graph, &other.definition], &mut all)
        });
        let temporaries = match found.transpose() {
            Ok(found) => found.unwrap_or_default(),
            Err(why) => return Ok(Err(why)),
        };

        // Where the edges stay, a node that allocated or freed stays as an empty one.
        let is_chain = nodes::is_chain(&all);
        let is_work = |&number: &usize| {
            !is_chain
                || !matches!(
                    all[number].data.action,
                    Action::Allocation { .. } | Action::Free { .. }
                )
        };
        let numbers = Vec::from_iter((0..all.len()).filter(is_work));
        let empty = OperationData::of(Action::Empty);
        let nothing = Captured::of(&empty);
        let mut nodes = Vec::from_iter(numbers.iter().map(|&it| &all[it]));
        nodes.extend(nodes.is_empty().then_some(&nothing));

        let program = unordered(&nodes, is_chain, request);
        let lay_out = |groups| {
            Layout::new((&nodes, program.clone()), (&temporaries, groups), pointees, request)
        };
        let as_recorded = Groups::as_recorded(&temporaries);
        let most = 2 * as_recorded.bytes.iter().sum::<u64>() + SPARE_BYTES;
        let can_part = is_chain && request.optimizes && !nodes.iter().any(|it| it.is_unknown());
        let apart = can_part.then(|| lay_out(Groups::apart(&temporaries)));
        let Layout { groups, accesses, mut program, placement } =
            apart.filter(|it| it.placement.bytes <= most).unwrap_or_else(|| lay_out(as_recorded));

        let owner = graph.has_foreign_objects.then(|| Owner::new(recording.clone()));
        let mut parts = Vec::with_capacity(nodes.len());
        for ((node, accesses), ordered) in nodes.iter().zip(&accesses).zip(&mut program.nodes) {
            let pointers = node.pointers.iter().map(|it| {
                let (group, offset) = groups.members[it.temporary];
                let place = placement.ranges[group].as_ref().expect("the node uses it");
                (it.field, place.start + offset + it.offset)
            });
            for Dependency { from, cause } in &mut ordered.after {
                match node.starts_beside() == Some(numbers[from.0]) {
                    true => *cause = Cause::Programmatic,
                    false if *cause == Cause::Programmatic => *cause = Cause::Accesses,
                    false => {}
                }
            }
            let (mut operation, accesses) =
                (node.operation(context, owner.as_ref())?, placement.locate(accesses));
            let mut pointers = Vec::from_iter(pointers);
            if let (Action::Kernel(launch), Some(copy)) = (&mut operation.0.action, node.copy()) {
                pointers.extend(warming::append(launch, copy, &accesses));
            }
            parts.push(Part { operation, pointers, accesses });
        }
        // The scratch buffer is less aligned than they are.
        let bytes = if placement.bytes > 0 {
            placement.bytes + ALIGNMENT - cuda_handles::ALIGNMENT as u64
        } else {
            0
        };
        let computes_results =
            nodes.iter().map(|it| matches!(it.writes(), Some(Writes::Results))).collect();
        let attributes = nodes.iter().map(|it| it.attributes.clone()).collect();
        Ok(Ok(Self {
            parts,
            wiring: Arc::new(Wiring { program, attributes, computes_results }),
            temporaries: (temporaries.len(), bytes as usize),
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
