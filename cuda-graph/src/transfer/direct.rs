//! The copies of a batch that the device does alone.

use std::mem;

use cuda_handles::{AccessMode, Completion, Footprint, PinnedMemory, Result};

use crate::{
    device::context::Context,
    memory::view::Pair,
    op::{self, Block, CopyUse, MOST_BLOCKS, Operation, Transfer},
    stream::Stream,
    strided::plan::{DESTINATION, SLOT_BYTES, SOURCE},
};

/// Fewer blocks than this are left to the copy engines, which need no processor of the device.
const LEAST_BLOCKS: usize = 8;

/// Operations, each with the bytes that it writes.
pub(super) struct DirectCopies(Vec<(Operation, usize)>);

fn block(pair: &Pair) -> Option<Block<'_>> {
    let [from, to] = pair.ends.each_ref().map(|end| end.store.mapped());
    let (memory, starts) = ([&from?.memory, &to?.memory], pair.walk.starts);
    pair.walk.is_block().then(|| Block { memory, starts, bytes: pair.walk.bytes(SOURCE) as u32 })
}

impl DirectCopies {
    /// Describes the copies, which are between buffers of `context`, and refuses a guard that conflicts with any.
    /// Unless they have a stream to order them, it waits for the queued work on their pinned operands.
    pub(super) fn new(context: &Context, pairs: &[&Pair], has_stream: bool) -> Result<Self> {
        let admit = |memory: &PinnedMemory, bytes: Footprint, mode| match has_stream {
            true => memory.strided_access(bytes, mode)?.expect_unguarded(),
            false => memory.reserve(bytes, mode).map(drop),
        };
        let mut blocks = Vec::from_iter(pairs.iter().filter_map(|pair| block(pair)));
        if blocks.len() < LEAST_BLOCKS {
            blocks.clear();
        }
        let others = || pairs.iter().filter(|pair| blocks.is_empty() || !pair.walk.is_block());
        for (side, mode) in [(SOURCE, AccessMode::Read), (DESTINATION, AccessMode::Write)] {
            for end in others().map(|pair| &pair.ends[side]) {
                if let Some(memory) = end.store.pinned() {
                    admit(memory, end.layout.footprint()?, mode)?;
                }
            }
            let pinned = blocks.iter().filter(|block| block.memory[side].pinned().is_some());
            for (memory, bytes) in op::footprints(pinned, side) {
                memory.pinned().map_or(Ok(()), |memory| admit(memory, bytes, mode))?;
            }
        }
        let singly = others().map(|pair| {
            Ok((Transfer::of(pair, CopyUse::Stream)?.into(), pair.walk.bytes(DESTINATION)))
        });
        let together = blocks.chunks(MOST_BLOCKS).map(|blocks| {
            let bytes = blocks.iter().map(|block| block.bytes as usize).sum();
            Ok((op::lower_blocks(context, blocks)?, bytes))
        });
        singly.chain(together).collect::<Result<_>>().map(Self)
    }

    /// Returns points to report, each with the bytes since the one before.
    pub(super) fn submit(self, stream: &Stream) -> Result<Vec<(Completion, usize)>> {
        let (mut marks, mut unmarked, mut copies) = (Vec::new(), 0, self.0.into_iter());
        while let Some((operation, bytes)) = copies.next() {
            stream.submit_now(operation)?;
            unmarked += bytes;
            if unmarked >= SLOT_BYTES || copies.len() == 0 {
                marks.push((stream.completion()?, mem::take(&mut unmarked)));
            }
        }
        Ok(marks)
    }
}
