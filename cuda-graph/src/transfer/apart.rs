//! Checks that no destination of a batch overlaps another operand.

use cuda_handles::{FootprintSet, Result, Span};

use super::blocks::Blocks;
use crate::{
    base::error::invalid,
    memory::view::Pair,
    strided::plan::{DESTINATION, MODES, SOURCE, Side},
};

/// An operand in a buffer.
struct Operand {
    start: u64,
    end: u64,
    /// That of its copy.
    number: usize,
    side: Side,
}

/// `pairs` are in the order of their numbers.
pub(super) fn expect_apart(pairs: &[(usize, Pair)], blocks: &Blocks) -> Result<()> {
    let operands = |side: Side| {
        let in_buffers = pairs.iter().filter(move |(_, it)| it.ends[side].store.mapped().is_some());
        let spans = in_buffers.map(move |(number, it)| (*number, it.walk.span(side, MODES[side])));
        let operand = move |(number, Span { start, end, .. })| Operand { start, end, number, side };
        spans.chain(blocks.spans(side)).map(operand)
    };
    let mut all = Vec::from_iter(operands(DESTINATION));
    let (low, high) = all.iter().fold((u64::MAX, 0), |(a, b), it| (it.start.min(a), it.end.max(b)));
    all.extend(operands(SOURCE).filter(|source| source.start < high && low < source.end));

    // Only operands whose spans form a chain need a closer look, and most have none but their own.
    all.sort_unstable_by_key(|operand| operand.start);
    let mut end = 0;
    let is_chained = |before: &Operand, next: &Operand| {
        end = end.max(before.end);
        next.start < end
    };
    for chain in all.chunk_by_mut(is_chained).filter(|chain| chain.len() > 1) {
        // Sources may overlap each other, so they come last and are only looked up.
        chain.sort_unstable_by_key(|operand| (operand.side == SOURCE, operand.number));
        let mut destinations = FootprintSet::<usize>::default();
        for &Operand { start, end, number, side } in &*chain {
            let bytes = match pairs.binary_search_by_key(&number, |(number, _)| *number) {
                Ok(index) => pairs[index].1.ends[side].addresses()?,
                Err(_) => (start as usize..end as usize).into(),
            };
            if let Some((_, other)) = destinations.overlapping(&bytes).next() {
                let name = if side == SOURCE { "source" } else { "destination" };
                return Err(invalid(format!(
                    "the destination of copy {other} overlaps the {name} of copy {number}"
                )));
            }
            if side == DESTINATION {
                destinations.insert(&bytes, number);
            }
        }
    }
    Ok(())
}
