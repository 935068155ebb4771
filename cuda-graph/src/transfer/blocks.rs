//! The short runs of a batch that the device copies alone. There can be very many, so each is kept small.

use cuda_handles::{Footprint, HostAccess, PinnedMemory, Result, Span};
use rustc_hash::FxHashMap;

use crate::{
    device::context::Context,
    memory::{
        buffer::{AnyMemory, Storage},
        view::{End, Mapped},
    },
    op::{self, Block, CopyUse, MOST_BLOCKS, Operation},
    strided::plan::{BLOCK_BYTES, DESTINATION, MODES, Side, Walk},
};

/// Fewer than this are left to the copy engines, which need no processor of the device.
const LEAST_BLOCKS: usize = 8;

struct Entry {
    /// Among the batch's copies.
    number: usize,
    /// Among the operands.
    operands: [usize; 2],
    starts: [u64; 2],
    bytes: u32,
}

#[derive(Default)]
pub(super) struct Blocks {
    entries: Vec<Entry>,
    /// Each allocation that they use.
    pub(super) operands: Vec<Mapped>,
    /// The index of each, by its id.
    indices: FxHashMap<usize, usize>,
}

impl Blocks {
    fn index_of(&mut self, operand: &Mapped) -> usize {
        *self.indices.entry(operand.memory.id()).or_insert_with(|| {
            self.operands.push(operand.clone());
            self.operands.len() - 1
        })
    }

    /// Takes the copy if it is such a run, and returns whether it did. A [`Pair`](crate::memory::view::Pair) of it would
    /// take as long again to make.
    #[inline]
    pub(super) fn add(&mut self, number: usize, [from, to]: &[End; 2]) -> bool {
        let (Some(source), Some(destination)) = (from.store.mapped(), to.store.mapped()) else {
            return false;
        };
        let bytes = from.layout.len() * from.layout.size;
        let is_block = (1..=BLOCK_BYTES).contains(&bytes)
            && (from.item, &from.layout.shape) == (to.item, &to.layout.shape)
            && from.layout.is_contiguous()
            && to.layout.is_contiguous()
            && source.context.handle() == destination.context.handle()
            && source.memory.pinned().and(destination.memory.pinned()).is_none();
        if is_block {
            let starts = [from, to].map(|end| end.store.base() + end.layout.offset as u64);
            let operands = [self.index_of(source), self.index_of(destination)];
            self.entries.push(Entry { number, operands, starts, bytes: bytes as u32 });
        }
        is_block
    }

    /// Puts them in the order of their destinations, which the checks that follow are quickest at.
    pub(super) fn sort(&mut self) {
        self.entries.sort_unstable_by_key(|entry| entry.starts[DESTINATION]);
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.entries.iter().map(|entry| entry.bytes as usize).sum()
    }

    fn block(&self, &Entry { operands, starts, bytes, .. }: &Entry) -> Block<'_> {
        Block { memory: operands.map(|index| &self.operands[index].memory), starts, bytes }
    }

    /// One side of each, with the number of its copy.
    pub(super) fn spans(&self, side: Side) -> impl Iterator<Item = (usize, Span)> {
        let span = move |it: &Entry| Span::new(it.starts[side], it.bytes as usize, MODES[side]);
        self.entries.iter().map(move |entry| (entry.number, span(entry)))
    }

    /// As [`Pair::declare`](crate::memory::view::Pair::declare).
    pub(super) fn declare(&self, access: &mut HostAccess, has_stream: bool) {
        for Block { memory, starts, bytes } in self.entries.iter().map(|entry| self.block(entry)) {
            let on_device = memory.map(AnyMemory::device);
            if has_stream && !matches!(on_device, [Some(_), None]) {
                continue;
            }
            for (side, memory) in on_device.into_iter().enumerate() {
                let span = Span::new(starts[side], bytes as usize, MODES[side]);
                memory.inspect(|memory| memory.declare(access, span));
            }
        }
    }

    /// Each pinned allocation on one side, with the bytes that they have of it.
    pub(super) fn pinned(&self, side: Side) -> impl Iterator<Item = (&PinnedMemory, Footprint)> {
        let blocks = self.entries.iter().map(|entry| self.block(entry));
        let all =
            op::footprints(blocks.filter(|block| block.memory[side].pinned().is_some()), side);
        all.into_iter().filter_map(|(memory, bytes)| Some((memory.pinned()?, bytes)))
    }

    /// Each with the bytes that it writes. It is described only when it is asked for, so the device can begin sooner.
    pub(super) fn operations(
        &self,
        context: &Context,
    ) -> impl Iterator<Item = Result<(Operation, usize)>> {
        let together = if self.len() < LEAST_BLOCKS { 1 } else { MOST_BLOCKS };
        self.entries.chunks(together).map(move |entries| {
            let blocks = Vec::from_iter(entries.iter().map(|entry| self.block(entry)));
            let bytes = blocks.iter().map(|block| block.bytes as usize).sum();
            let operation = match blocks[..] {
                [Block { memory, starts, .. }] => {
                    op::lower(context, &Walk::linear(starts, bytes), memory, CopyUse::Stream)
                }
                _ => op::lower_blocks(context, &blocks),
            };
            Ok((operation?, bytes))
        })
    }
}
