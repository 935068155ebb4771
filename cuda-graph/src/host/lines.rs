//! Copies a walk on the calling thread, one line of elements at a time.
#![allow(unsafe_code)]

use std::{ptr, slice};

use smallvec::SmallVec;

use super::stores::Stores;
use crate::{
    element::Conversion,
    plan::{DESTINATION, Dim, SOURCE, Walk},
};

/// The elements that are converted at a time where they must pass through a buffer.
const BATCH: usize = 512;

/// A line of fewer elements costs more to start than to copy.
const SHORT: usize = 16;

/// The length of a line in a tile, and the most lines in one. What a tile touches stays in the cache.
const TILE: [usize; 2] = [128, 32];

/// Runs of more bytes are whole cache lines, and need no tiles.
const LONG_RUN: usize = 64;

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Visits each pair of addresses that `dims` reach from `starts`.
fn for_each(dims: &[Dim], starts: [u64; 2], visit: &mut impl FnMut([u64; 2])) {
    match dims {
        [] => visit(starts),
        [last] => (0..last.len).for_each(|index| visit(last.advance(starts, index))),
        [first, rest @ ..] => {
            (0..first.len).for_each(|i| for_each(rest, first.advance(starts, i), visit))
        }
    }
}

/// Cuts `dims` into lines. Where the sides run different ways or lines would be short, it takes the
/// lines of a tile together.
fn for_each_line(
    dims: &[Dim],
    starts: [u64; 2],
    may_tile: bool,
    mut visit: impl FnMut([u64; 2], Dim),
) {
    let mut outer = SmallVec::<[Dim; 8]>::from_slice(dims);
    let mut line = outer.pop().unwrap_or(Dim::ONE);
    let before = outer.len().checked_sub(1).filter(|_| line.len < SHORT);
    let Some(axis) = Walk::crossing(dims).or(before).filter(|_| may_tile) else {
        return for_each(&outer, starts, &mut |starts| visit(starts, line));
    };
    let mut across = outer.remove(axis);
    if line.len < SHORT && line.len < across.len {
        (line, across) = (across, line);
    }
    for_each(&outer, starts, &mut |starts| {
        for band in (0..across.len).step_by(TILE[1]) {
            for first in (0..line.len).step_by(TILE[0]) {
                let part = Dim { len: TILE[0].min(line.len - first), ..line };
                for index in band..across.len.min(band + TILE[1]) {
                    visit(across.advance(line.advance(starts, first), index), part);
                }
            }
        }
    });
}

// Each function from here on has the contract of `copy`, for its own elements.

/// Copies `size` bytes at each step, as two parts of `PART` that may overlap.
#[inline(always)]
unsafe fn move_as<const PART: usize>(starts: [u64; 2], line: Dim, size: usize) {
    let [mut from, mut to] = starts.map(pointer);
    for _ in 0..line.len {
        // SAFETY: the caller's promise, and `size` is between one and two parts.
        unsafe {
            from.copy_to_nonoverlapping(to, PART);
            if size != PART {
                from.add(size - PART).copy_to_nonoverlapping(to.add(size - PART), PART);
            }
        }
        from = from.wrapping_offset(line.strides[SOURCE]);
        to = to.wrapping_offset(line.strides[DESTINATION]);
    }
}

unsafe fn move_line(starts: [u64; 2], line: Dim, size: usize, stores: Stores) {
    // SAFETY: the caller's promise.
    unsafe {
        match size {
            1 => move_as::<1>(starts, line, 1),
            2 => move_as::<2>(starts, line, 2),
            4 => move_as::<4>(starts, line, 4),
            8 => move_as::<8>(starts, line, 8),
            16 => move_as::<16>(starts, line, 16),
            3 => move_as::<2>(starts, line, 3),
            5..8 => move_as::<4>(starts, line, size),
            9..16 => move_as::<8>(starts, line, size),
            17..=32 => move_as::<16>(starts, line, size),
            33..=64 => move_as::<32>(starts, line, size),
            _ => (0..line.len).for_each(|index| {
                let [from, to] = line.advance(starts, index).map(pointer);
                stores.copy(from, to, size);
            }),
        }
    }
}

/// Room for a batch of the widest elements, on each side.
#[repr(align(64))]
struct Buffers([[u8; 8 * BATCH]; 2]);

unsafe fn convert_line(
    starts: [u64; 2],
    line: Dim,
    conversion: Conversion,
    stores: Stores,
    buffers: &mut Buffers,
) {
    let sizes = [conversion.from.size(), conversion.to.size()];
    let is_packed = [SOURCE, DESTINATION].map(|side| line.strides[side] == sizes[side] as isize);
    let is_direct = [is_packed[0], is_packed[1] && !stores.streams(line.len * sizes[1])];
    let spare = buffers.0.each_mut().map(|buffer| buffer.as_mut_ptr().expose_provenance() as u64);
    let batch = if is_direct == [true; 2] { line.len } else { BATCH };
    for first in (0..line.len).step_by(batch) {
        let (ends, len) = (line.advance(starts, first), batch.min(line.len - first));
        let [from, to] =
            [SOURCE, DESTINATION].map(|s| if is_direct[s] { ends[s] } else { spare[s] });
        // SAFETY: the caller's promise. A side is a slice only if it has no gaps, and each buffer has
        // the room for a batch.
        unsafe {
            if !is_direct[SOURCE] {
                let strides = [line.strides[SOURCE], sizes[SOURCE] as isize];
                move_line([ends[SOURCE], from], Dim { len, strides }, sizes[SOURCE], stores);
            }
            conversion.apply(
                slice::from_raw_parts(pointer(from), len * sizes[SOURCE]),
                slice::from_raw_parts_mut(pointer(to), len * sizes[DESTINATION]),
            );
            if !is_packed[DESTINATION] {
                let strides = [sizes[DESTINATION] as isize, line.strides[DESTINATION]];
                move_line(
                    [to, ends[DESTINATION]],
                    Dim { len, strides },
                    sizes[DESTINATION],
                    stores,
                );
            } else if !is_direct[DESTINATION] {
                stores.copy(pointer(to), pointer(ends[DESTINATION]), len * sizes[DESTINATION]);
            }
        }
    }
}

/// The walk is in the destination's order, and not empty.
///
/// # Safety
/// Both sides' elements are initialized host memory whose provenance has been exposed. Nothing else
/// writes the source or uses the destination meanwhile, and the two do not overlap.
pub(crate) unsafe fn copy(walk: &Walk, stores: Stores) {
    if let Some(conversion) = walk.conversion {
        let mut buffers = Buffers([[0; 8 * BATCH]; 2]);
        // SAFETY: the caller's promise, and these are the walk's elements.
        for_each_line(&walk.dims, walk.starts, true, |starts, line| unsafe {
            convert_line(starts, line, conversion, stores, &mut buffers);
        });
    } else {
        let (run, dims) = walk.runs();
        // SAFETY: as above.
        for_each_line(dims, walk.starts, run <= LONG_RUN, |starts, line| unsafe {
            move_line(starts, line, run, stores);
        });
    }
    stores.finish();
}
