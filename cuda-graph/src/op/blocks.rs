//! Many short copies as one kernel.

use std::ops::Range;

use cuda_handles::{Footprint, Result, Span};

use super::{
    action::Action, function::RawFunction, kernel_action::KernelAction, operation::Operation,
    transfer::SIDES, uses::Field,
};
use crate::{
    base::grid::Grid,
    device::context::Context,
    memory::buffer::{AnyMemory, Storage},
    strided::plan::{DESTINATION, SOURCE, Side},
};

/// As many as fit a kernel's arguments. `builtin.cu` has the same number.
pub(crate) const MOST_BLOCKS: usize = 170;

const THREADS: u32 = 256;

/// This many blocks of threads fill the link, and leave most of the device to other work.
const ACROSS_LINK: usize = 32;

/// A run of bytes to copy. It is not empty, and lies within each side's memory.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    pub(crate) memory: [&'a AnyMemory; 2],
    pub(crate) starts: [u64; 2],
    pub(crate) bytes: u32,
}

impl Block<'_> {
    fn range(&self, side: Side) -> Range<usize> {
        let start = (self.starts[side] - self.memory[side].address()) as usize;
        start..start + self.bytes as usize
    }
}

/// Each allocation on one side of some blocks, with the bytes that they have of it.
pub(crate) fn footprints<'a>(
    blocks: impl IntoIterator<Item = Block<'a>>,
    side: Side,
) -> Vec<(&'a AnyMemory, Footprint)> {
    let mut parts = Vec::from_iter(blocks.into_iter().map(|it| (it.memory[side], it.range(side))));
    parts.sort_by_key(|(memory, _)| memory.id());
    let allocations = parts.chunk_by(|(a, _), (b, _)| a.id() == b.id());
    let bytes = |parts: &[(_, Range<usize>)]| {
        Footprint::of_blocks(parts.iter().map(|(_, range)| range.clone()))
    };
    allocations.map(|parts| (parts[0].0, bytes(parts))).collect()
}

/// There are between one and [`MOST_BLOCKS`], all of `context`. No destination overlaps another
/// operand.
pub(crate) fn lower_blocks(context: &Context, blocks: &[Block<'_>]) -> Result<Operation> {
    let mut argument = [0; 1 + 3 * MOST_BLOCKS];
    argument[0] = blocks.len() as u64;
    for (words, Block { starts, bytes, .. }) in argument[1..].chunks_mut(3).zip(blocks) {
        words.copy_from_slice(&[starts[SOURCE], starts[DESTINATION], u64::from(*bytes)]);
    }
    let crosses_link = |block: &Block<'_>| block.memory.iter().any(|it| it.kind().is_on_host());
    let most = if blocks.iter().all(crosses_link) { ACROSS_LINK } else { MOST_BLOCKS };
    let grid = Grid::new(blocks.len().min(most) as u32, THREADS);
    let function = &context.kernels()?.copy_blocks;
    let kernel = KernelAction::builtin(RawFunction::of(function), grid, &argument);
    let mut operation = Operation::new(|| Action::Kernel(kernel));
    let uses = &mut operation.0.uses;
    uses.keep(Field::Function, function.module().owner());
    for (side, field, mode) in SIDES {
        for (memory, bytes) in footprints(blocks.iter().copied(), side) {
            let all = bytes.span();
            let span = Span::new(memory.address() + all.start as u64, all.len(), mode);
            uses.strided(field, context, memory, || Ok(bytes), (span, None));
        }
    }
    Ok(operation)
}
