//! Copies a walk on the calling thread, one line of elements at a time.
#![allow(unsafe_code)]

use std::{array, ptr, slice};

use smallvec::SmallVec;

use super::stores::Stores;
use crate::strided::{
    element::Conversion,
    plan::{Axis, DESTINATION, SOURCE, Walk},
    prefetch::{CACHE_LINE, DISTANCE, prefetch},
};

/// The elements that are converted at a time where they must pass through a buffer.
const BATCH: usize = 512;

/// A line of fewer elements costs more to start than to copy.
const SHORT: usize = 16;

/// The side of a tile, which stays in the cache.
const TILE: usize = 64;

/// A stride from which on few rows fit the cache, if it is a power of two.
const FAR: usize = 512;

#[inline]
pub(crate) fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Visits each pair of addresses that `dims` reach from `starts`.
fn for_each(dims: &[Axis], starts: [u64; 2], visit: &mut impl FnMut([u64; 2])) {
    match dims {
        [] => visit(starts),
        [last] => (0..last.len).for_each(|index| visit(last.advance(starts, index))),
        [first, rest @ ..] => {
            (0..first.len).for_each(|i| for_each(rest, first.advance(starts, i), visit))
        }
    }
}

// Each `unsafe` function here has the contract of `copy`, for its own elements.

/// Cuts `dims`, whose source has `size` bytes at each step, into lines. Where the sides run different
/// ways or lines would be short, it takes the lines of a tile together.
unsafe fn for_each_line(
    dims: &[Axis],
    starts: [u64; 2],
    size: usize,
    mut visit: impl FnMut([u64; 2], Axis),
) {
    let mut outer = SmallVec::<[Axis; 8]>::from_slice(dims);
    let mut line = outer.pop().unwrap_or(Axis::ONE);
    let before = outer.len().checked_sub(1).filter(|_| line.len < SHORT);
    let Some(axis) = Walk::crossing(dims).or(before).filter(|_| size <= CACHE_LINE) else {
        return for_each(&outer, starts, &mut |starts| visit(starts, line));
    };
    let mut across = outer.remove(axis);
    if line.len < SHORT && line.len < across.len {
        (line, across) = (across, line);
    }
    // Rows that are far apart tend to compete for one set of the cache, so they are gathered first.
    let gathers = line.strides[SOURCE].unsigned_abs() >= FAR && across.len >= SHORT;
    let mut gathered = vec![0u8; if gathers { TILE * TILE * size } else { 0 }];
    let spare = gathered.as_mut_ptr().expose_provenance() as u64;

    let mut tile = |mut starts: [u64; 2], mut line: Axis, mut across: Axis| {
        if gathers {
            // Each row is on another page, and a core would wait for them one by one.
            for (side, rows, row) in [(SOURCE, line, across), (DESTINATION, across, line)] {
                let spacing = CACHE_LINE.div_ceil(row.strides[side].unsigned_abs().max(1));
                for_each(&[rows], starts, &mut |at| {
                    (0..row.len)
                        .step_by(spacing)
                        .for_each(|n| prefetch(pointer(row.advance(at, n)[side])));
                });
            }
            let row = Axis { strides: [across.strides[SOURCE], size as isize], ..across };
            let rows = Axis { strides: [line.strides[SOURCE], (TILE * size) as isize], ..line };
            // SAFETY: the caller's promise, and the buffer has room for a tile.
            for_each(&[rows], [starts[SOURCE], spare], &mut |at| unsafe {
                move_line(at, row, size, Stores::Cached);
            });
            starts[SOURCE] = spare;
            line.strides[SOURCE] = rows.strides[DESTINATION];
            across.strides[SOURCE] = row.strides[DESTINATION];
        }
        for_each(&[across], starts, &mut |starts| visit(starts, line));
    };
    let length = if across.len < SHORT { BATCH } else { TILE };
    for_each(&outer, starts, &mut |starts| {
        for band in (0..across.len).step_by(TILE) {
            for first in (0..line.len).step_by(length) {
                tile(
                    across.advance(line.advance(starts, first), band),
                    Axis { len: length.min(line.len - first), ..line },
                    Axis { len: TILE.min(across.len - band), ..across },
                );
            }
        }
    });
}

/// Copies `STEPS` steps, each of which is a `PART` and, unless `last` is 0, another that starts there.
/// All loads come before all stores, since a core may hold back a load until earlier stores are placed.
#[inline(always)]
unsafe fn move_steps<const PART: usize, const STEPS: usize>(
    starts: [u64; 2],
    line: Axis,
    last: usize,
) {
    let at = |side: usize, step, offset| {
        pointer(line.advance(starts, step)[side]).wrapping_add(offset).cast::<[u8; PART]>()
    };
    for offset in [0, last].into_iter().take(1 + usize::from(last > 0)) {
        // SAFETY: the caller's promise.
        unsafe {
            let parts: [_; STEPS] = array::from_fn(|step| at(SOURCE, step, offset).read());
            (0..STEPS).for_each(|step| at(DESTINATION, step, offset).write(parts[step]));
        }
    }
}

/// Copies `size` bytes at each step, which is between one and two `PART`s.
#[inline(always)]
unsafe fn move_as<const PART: usize>(mut starts: [u64; 2], line: Axis, size: usize) {
    const STEPS: usize = 8;
    let widest = line.strides[SOURCE].unsigned_abs().max(line.strides[DESTINATION].unsigned_abs());
    // A short line is part of a tile. In a long one, steps within a cache line share a request.
    let requests =
        if line.len > TILE { widest.min(CACHE_LINE).div_ceil(CACHE_LINE / STEPS) } else { 0 };
    let (ahead, spacing) = (DISTANCE.div_ceil(widest.max(1)).max(STEPS), STEPS / requests.max(1));
    for _ in 0..line.len / STEPS {
        for request in 0..requests {
            line.advance(starts, ahead + request * spacing)
                .into_iter()
                .for_each(|at| prefetch(pointer(at)));
        }
        // SAFETY: the caller's promise.
        unsafe { move_steps::<PART, STEPS>(starts, line, size - PART) };
        starts = line.advance(starts, STEPS);
    }
    for step in 0..line.len % STEPS {
        // SAFETY: the caller's promise.
        unsafe { move_steps::<PART, 1>(line.advance(starts, step), line, size - PART) };
    }
}

unsafe fn move_line(starts: [u64; 2], mut line: Axis, mut size: usize, stores: Stores) {
    if line.strides == [size as isize; 2] {
        (size, line) = (size * line.len, Axis::ONE);
    }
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
    line: Axis,
    conversion: Conversion,
    stores: Stores,
    buffers: &mut Buffers,
) {
    let sizes = [conversion.from.size(), conversion.to.size()];
    let is_packed = [SOURCE, DESTINATION].map(|side| line.strides[side] == sizes[side] as isize);
    let is_direct = [is_packed[0], is_packed[1] && !stores.streams(line.len * sizes[1])];
    let spare = buffers.0.each_mut().map(|buffer| buffer.as_mut_ptr().expose_provenance() as u64);
    let batch = if is_direct == [true; 2] { line.len } else { BATCH };
    // Batches that end on a cache line leave no part of one to be read before it is written.
    let lead = (starts[DESTINATION].wrapping_neg() as usize % CACHE_LINE) / sizes[DESTINATION];
    let lead =
        if is_packed[DESTINATION] && !is_direct[DESTINATION] { lead.min(line.len) } else { 0 };
    let batches = (lead..line.len).step_by(batch).map(|first| (first, batch.min(line.len - first)));
    for (first, len) in (lead > 0).then_some((0, lead)).into_iter().chain(batches) {
        let ends = line.advance(starts, first);
        let [from, to] =
            [SOURCE, DESTINATION].map(|s| if is_direct[s] { ends[s] } else { spare[s] });
        // SAFETY: the caller's promise. A side is a slice only if it has no gaps, and each buffer has
        // the room for a batch.
        unsafe {
            if !is_direct[SOURCE] {
                let strides = [line.strides[SOURCE], sizes[SOURCE] as isize];
                move_line([ends[SOURCE], from], Axis { len, strides }, sizes[SOURCE], stores);
            }
            conversion.apply(
                slice::from_raw_parts(pointer(from), len * sizes[SOURCE]),
                slice::from_raw_parts_mut(pointer(to), len * sizes[DESTINATION]),
            );
            if !is_packed[DESTINATION] {
                let strides = [sizes[DESTINATION] as isize, line.strides[DESTINATION]];
                move_line(
                    [to, ends[DESTINATION]],
                    Axis { len, strides },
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
        // SAFETY: the caller's promise, and these are the walk's elements or copies of them.
        unsafe {
            for_each_line(&walk.dims, walk.starts, conversion.from.size(), |starts, line| {
                convert_line(starts, line, conversion, stores, &mut buffers);
            })
        };
    } else {
        let (run, dims) = walk.runs();
        // SAFETY: as above.
        unsafe {
            for_each_line(dims, walk.starts, run, |starts, line| {
                move_line(starts, line, run, stores)
            })
        };
    }
    stores.finish();
}
