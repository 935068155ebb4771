//! Copies that the device does in one step.

use cuda_handles::{AccessMode, Error, ErrorKind, PinnedMemory, Result, Span};

use super::{
    action::Action,
    copy::{CopyAction, Operand, Pitched, Steps},
    function::RawFunction,
    kernel_action::KernelAction,
    operation::{Operation, operation_type},
    uses::Field,
};
use crate::{
    base::{error::invalid, grid::Grid},
    device::context::Context,
    memory::{
        buffer::{AnyMemory, Memory, MemoryKind, Storage},
        view::{IntoView, Pair, Source, trace},
    },
    strided::element::{ElementType, Item},
    strided::plan::{DESTINATION, KernelPlan, SOURCE, Side, Walk, has_long_rows, stays_linear},
};

/// A copy between views of buffers, in any direction and layout, as an operation for a stream, a
/// graph or a [`Replay`](crate::Replay). To copy ordinary host memory, see
/// [`copy`](crate::transfer::copy).
///
/// One run of bytes is a copy node. A pitched, strided or converting copy is a kernel node, which
/// an executable can update to any other. So is a copy between pinned buffers, because the driver's
/// own would block the submitting thread.
///
/// ```
/// # use cuda_graph::{*, transfer::*};
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let matrix = view(&DeviceBuffer::from_slice(&context, &[1u8, 2, 3, 4])?)?.reshape(&[2, 2])?;
/// let column = DeviceBuffer::<f32>::zeroed(&context, 2)?;
/// let take = |index| Transfer::new(convert(matrix.clone().index(1, index)?), &column);
///
/// let mut graph = Graph::new(&context)?;
/// let node = graph.add(take(0)?, &[])?;
/// let mut exec = graph.instantiate()?;
/// exec.update_node(&node, take(1)?)?;
/// exec.launch(&stream)?;
/// assert_eq!(column.to_vec()?, [2.0, 4.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "an operation does nothing until it is submitted or put in a graph"]
pub struct Transfer {
    operation: Operation,
}
operation_type!(Transfer);

/// Where an operation goes, which decides whether it can be one of the driver's copies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CopyUse {
    /// It may become a node, and no executable can update a pitched copy.
    Any,
    /// As `Any`, and it is a kernel even if it is one run of bytes.
    KernelNode,
    Stream,
}

/// Each side of a copy, with the field that holds it and the way in which it is used.
pub(super) const SIDES: [(Side, Field, AccessMode); 2] = [
    (SOURCE, Field::Source, AccessMode::Read),
    (DESTINATION, Field::Destination, AccessMode::Write),
];

fn copy_action(context: &Context, walk: &Walk, memory: [&AnyMemory; 2]) -> Result<Operation> {
    let (bytes, rows) = walk.runs();
    let pitched = rows.first().map(|rows| {
        let steps = |pitch| Steps { origin: [0; 3], pitch: pitch as usize, layer_rows: rows.len };
        Box::new(Pitched { rows: rows.len, layers: 1, steps: rows.strides.map(steps) })
    });
    let is_on_host = memory.iter().all(|memory| memory.kind().is_on_host());
    let kernel = is_on_host.then(|| context.kernels()).transpose()?.map(|all| &all.copy);
    let operands =
        [SOURCE, DESTINATION].map(|side| Operand::new(memory[side].kind(), walk.starts[side], 0));
    let mut copy = CopyAction { operands, bytes, pitched, kernel: kernel.map(RawFunction::of) };
    [copy.operands[SOURCE].room, copy.operands[DESTINATION].room] = copy.extents();
    let mut operation = Operation::new(|| Action::Copy(copy));
    kernel.inspect(|kernel| operation.0.uses.keep(Field::Function, kernel.module().owner()));
    Ok(operation)
}

fn kernel_action(context: &Context, walk: &Walk, crosses_link: bool) -> Result<Operation> {
    let KernelPlan { program, blocks, argument } = KernelPlan::new(walk, crosses_link);
    let function = context.builtins().program(context.handle(), program)?;
    let grid = Grid::new(blocks, KernelPlan::THREADS);
    let Span { start, end, .. } = walk.span(DESTINATION, AccessMode::Write);
    let kernel = KernelAction {
        leaves_gaps: (walk.bytes(DESTINATION) as u64) < end - start,
        ..KernelAction::builtin(RawFunction::of(function), grid, &argument)
    };
    let mut operation = Operation::new(|| Action::Kernel(kernel));
    operation.0.uses.keep(Field::Function, function.module().owner());
    Ok(operation)
}

/// The walk is in the destination's order, and within `memory`, which is of `context`. Its sides do
/// not overlap.
pub(crate) fn lower(
    context: &Context,
    walk: &Walk,
    memory: [&AnyMemory; 2],
    target: CopyUse,
) -> Result<Operation> {
    lower_typed(context, walk, memory, target, None)
}

/// As [`lower`]. `written` is the type of the destination's elements, if that is known.
fn lower_typed(
    context: &Context,
    walk: &Walk,
    memory: [&AnyMemory; 2],
    target: CopyUse,
    written: Option<ElementType>,
) -> Result<Operation> {
    let on_host = memory.map(|memory| memory.kind().is_on_host());
    let is_pitched = target == CopyUse::Stream && on_host[0] != on_host[1] && has_long_rows(walk);
    let mut operation = if walk.is_linear() && target != CopyUse::KernelNode || is_pitched {
        copy_action(context, walk, memory)
    } else {
        kernel_action(context, walk, on_host.contains(&true))
    }?;
    for (side, field, mode) in SIDES {
        let bytes = || walk.footprint(side, memory[side].address());
        operation.0.uses.strided(
            field,
            context,
            memory[side],
            bytes,
            (walk.span(side, mode), written.filter(|_| side == DESTINATION)),
        );
    }
    Ok(operation)
}

/// The driver has no copy of no bytes, so this copies one of scratch memory on the same sides.
pub(super) fn lower_empty(context: &Context, kinds: [MemoryKind; 2]) -> Result<Operation> {
    let [from, to] = kinds.map(|kind| AnyMemory::scratch(context, kind));
    let (from, to) = (from?, to?);
    let byte = Walk {
        starts: [from.address(), to.address() + 1],
        dims: Default::default(),
        conversion: None,
    };
    let mut operation = lower(context, &byte, [&from, &to], CopyUse::Any)?;
    if let Action::Copy(copy) = &mut operation.0.action {
        (copy.bytes, copy.operands[SOURCE].room, copy.operands[DESTINATION].room) = (0, 0, 0);
    }
    Ok(operation)
}

impl Transfer {
    /// Copies what `source` holds when the transfer runs. The two must have the same shape and
    /// context, and not overlap. They may be empty.
    pub fn new<S, D>(source: S, destination: D) -> Result<Self>
    where
        S: Source<Place: Memory>,
        D: IntoView<Element = S::Element, Place: Memory>,
    {
        let transfer = Pair::of(source, destination).and_then(|pair| Self::of(&pair, CopyUse::Any));
        transfer.map_err(|error| error.reporting("describe a transfer"))
    }

    pub(crate) fn of(pair: &Pair, target: CopyUse) -> Result<Self> {
        let [Some(from), Some(to)] = pair.ends.each_ref().map(|end| end.store.mapped()) else {
            return Err(invalid("an operand is not a buffer"));
        };
        let (context, memory) = (&to.context, [&from.memory, &to.memory]);
        pair.expect_one_context()?;
        let is_scoped = |memory: &&AnyMemory| memory.pinned().is_some_and(PinnedMemory::is_scoped);
        // Only a capture gets here with such a view.
        if target != CopyUse::Stream && memory.iter().any(is_scoped) {
            let cause = "the stream is being captured, and its graph would outlast the scope that pins an operand";
            return Err(Error::new(ErrorKind::Capturing, cause).advising("use a pinned buffer"));
        }
        pair.expect_apart()?;
        let layouts = pair.ends.each_ref().map(|end| &end.layout);
        let written = match pair.ends[DESTINATION].item {
            Item::Number(element) => Some(element),
            Item::Other { .. } => None,
        };
        let operation = match pair.walk.conversion {
            None if target == CopyUse::Any && !stays_linear(layouts) => {
                lower_typed(context, &pair.walk, memory, CopyUse::KernelNode, written)?
            }
            None if pair.is_empty() => {
                let mut empty = lower_empty(context, memory.map(AnyMemory::kind))?;
                for (side, field, mode) in SIDES {
                    empty.0.uses.note_empty(field, pair.walk.starts[side], mode);
                }
                empty
            }
            _ => lower_typed(context, &pair.walk, memory, target, written)?,
        };
        trace::lowered(pair, &operation.0.action);
        Ok(Self { operation })
    }
}
