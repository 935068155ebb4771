//! Tensor maps. A simulated one holds only its tensor's address, in its first word.

use std::{ffi::c_void, slice};

use cuda_sys::*;

use super::{Out, record};
use crate::{
    call::Call,
    objects::{INVALID_VALUE, Outcome},
};

pub(crate) unsafe fn cuTensorMapEncodeTiled(
    call: &mut Call<'_>,
    out: Out<CUtensorMap>,
    _element: CUtensorMapDataType,
    rank: u32,
    address: *mut c_void,
    lengths: *const u64,
    strides: *const u64,
    tile: *const u32,
    steps: *const u32,
    _interleave: CUtensorMapInterleave,
    _swizzle: CUtensorMapSwizzle,
    _promotion: CUtensorMapL2promotion,
    _fill: CUtensorMapFloatOOBfill,
) -> Outcome {
    let (rank, address) = (rank as usize, address.addr() as u64);
    let lists = [lengths.addr(), strides.addr(), tile.addr(), steps.addr()];
    if !(1..=5).contains(&rank) || !address.is_multiple_of(16) || lists.contains(&0) {
        return Err(INVALID_VALUE);
    }
    // SAFETY: each list has an entry for each axis, but that the first axis has no stride.
    let is_valid = unsafe {
        slice::from_raw_parts(lengths, rank).iter().all(|len| (1..=1 << 32).contains(len))
            && slice::from_raw_parts(strides, rank - 1).iter().all(|&s| s % 16 == 0 && s < 1 << 40)
            && slice::from_raw_parts(tile, rank).iter().all(|len| (1..=256).contains(len))
            && slice::from_raw_parts(steps, rank).iter().all(|step| (1..=8).contains(step))
    };
    if !is_valid {
        return Err(INVALID_VALUE);
    }
    record::span(call, address, 1)?;
    let mut map = CUtensorMap::default();
    map.opaque[0] = address;
    out.set(map)
}
