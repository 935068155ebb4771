//! The bytes of a block's shared memory, a thread's local memory or a launch's arguments.

use std::ops::Range;

use crate::{memory::JUNK, ptx::code::SEGMENT_STRIDE};

/// The widest access is to one of these, and so must be aligned for it.
type Word = u64;

#[derive(Default)]
pub(super) struct Segments {
    words: Vec<Word>,
    /// The bytes of each.
    ranges: Vec<Range<usize>>,
}

impl Segments {
    /// Adds one that is full of junk.
    pub(super) fn push(&mut self, len: usize) -> &mut [u8] {
        let (start, junk) = (self.bytes(), Word::from_ne_bytes([JUNK; 8]));
        self.words.resize((start + len).div_ceil(size_of::<Word>()), junk);
        self.ranges.push(start..start + len);
        self.get(self.ranges.len() - 1)
    }

    pub(super) fn truncate(&mut self, count: usize) {
        self.ranges.truncate(count);
        let end = self.ranges.last().map_or(0, |last| last.end);
        self.words.truncate(end.div_ceil(size_of::<Word>()));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.words)
    }

    pub(super) fn get(&mut self, index: usize) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[self.ranges[index].clone()]
    }

    /// Copies bytes of one segment into another, as far as both ranges go.
    pub(super) fn copy(&mut self, from: (usize, &Range<usize>), to: (usize, &Range<usize>)) {
        let len = from.1.len().min(to.1.len());
        let [from, to] = [from, to].map(|(index, range)| self.ranges[index].start + range.start);
        bytemuck::cast_slice_mut::<_, u8>(&mut self.words).copy_within(from..from + len, to);
    }

    /// The index and the bytes of the one that is nearest to an address. The pointer lasts until a method that
    /// gives or changes bytes is called.
    pub(super) fn nearest(&mut self, address: u32) -> Option<(usize, *mut u8, usize)> {
        let index = (u64::from(address) / SEGMENT_STRIDE) as usize;
        let range = self.ranges.get(index)?;
        Some((index, self.words.as_mut_ptr().cast::<u8>().wrapping_add(range.start), range.len()))
    }
}
