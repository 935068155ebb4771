//! Copies and fills on streams.

use std::{
    ffi::{c_uchar, c_uint, c_ushort, c_void},
    slice,
};

use cuda_sys::*;

use super::{record, registration::expect_one_kind};
use crate::{
    call::Call,
    graph::Op,
    objects::{Failure, INVALID_VALUE, Item, Outcome},
    races::Actor,
    work::{Rows, Work},
};

fn submit(call: &mut Call<'_>, stream: CUstream, op: Op) -> Outcome {
    let is_captured = call.state().capture_of(stream).is_some();
    if is_captured {
        record::expect_not_freed(&op)?;
    } else if matches!(&op, Op::Copy(work, _) if work.blocks_its_caller()) {
        return Err(Failure::Misuse("a copy to host memory that blocks is not simulated".into()));
    }
    call.submit(stream, op, Default::default())
}

fn one_row(kind: CUmemorytype, to: CUdeviceptr, from: CUdeviceptr, len: usize) -> CUDA_MEMCPY3D {
    let mut copy = CUDA_MEMCPY3D { WidthInBytes: len, Height: 1, Depth: 1, ..Default::default() };
    (copy.srcMemoryType, copy.srcDevice, copy.dstMemoryType, copy.dstDevice) =
        (kind, from, kind, to);
    copy
}

pub(crate) fn cuMemcpy3DAsync(
    call: &mut Call<'_>,
    copy: Option<&CUDA_MEMCPY3D>,
    stream: CUstream,
) -> Outcome {
    let op = record::copy(call, copy.ok_or(INVALID_VALUE)?)?;
    submit(call, stream, op)
}

pub(crate) fn cuMemcpyAsync(
    call: &mut Call<'_>,
    to: CUdeviceptr,
    from: CUdeviceptr,
    len: usize,
    stream: CUstream,
) -> Outcome {
    cuMemcpy3DAsync(
        call,
        Some(&one_row(CUmemorytype::CU_MEMORYTYPE_UNIFIED, to, from, len)),
        stream,
    )
}

pub(crate) fn cuMemcpyDtoDAsync(
    call: &mut Call<'_>,
    to: CUdeviceptr,
    from: CUdeviceptr,
    len: usize,
    stream: CUstream,
) -> Outcome {
    cuMemcpy3DAsync(call, Some(&one_row(CUmemorytype::CU_MEMORYTYPE_DEVICE, to, from, len)), stream)
}

/// Outside a capture the source counts as pageable, so it is read before the call returns.
pub(crate) unsafe fn cuMemcpyHtoDAsync(
    call: &mut Call<'_>,
    to: CUdeviceptr,
    from: *const c_void,
    len: usize,
    stream: CUstream,
) -> Outcome {
    if call.state().capture_of(stream).is_some() {
        let mut copy = one_row(CUmemorytype::CU_MEMORYTYPE_DEVICE, to, 0, len);
        (copy.srcMemoryType, copy.srcHost) = (CUmemorytype::CU_MEMORYTYPE_HOST, from);
        return cuMemcpy3DAsync(call, Some(&copy), stream);
    }
    expect_one_kind(call, from, len)?;
    let (to, rows) = (record::span(call, to, len)?, Rows::one(len));
    // SAFETY: the source has `len` bytes.
    let pattern = unsafe { slice::from_raw_parts(from.cast(), len) }.into();
    call.enqueue(stream, Work::Store { to, rows, pattern, actor: Actor::Copy }).map(drop)
}

pub(crate) unsafe fn cuMemcpyDtoH(
    call: &mut Call<'_>,
    to: *mut c_void,
    from: CUdeviceptr,
    len: usize,
) -> Outcome {
    let stream = call.resolve(std::ptr::null_mut());
    // SAFETY: these are the same arguments.
    unsafe { cuMemcpyDtoHAsync(call, to, from, len, stream) }
}

/// Outside a capture the destination counts as pageable, so it is written before the call returns.
pub(crate) unsafe fn cuMemcpyDtoHAsync(
    call: &mut Call<'_>,
    to: *mut c_void,
    from: CUdeviceptr,
    len: usize,
    stream: CUstream,
) -> Outcome {
    expect_one_kind(call, to, len)?;
    let download = call.state().heap.find(from, len).ok().map(Work::Download);
    let mark = call.enqueue(stream, download.map(Item::from).unwrap_or_default())?;
    call.wait(&[mark])?;
    let from = record::span(call, from, len)?;
    // SAFETY: both sides have `len` bytes.
    unsafe { from.start().copy_to(to.cast(), len) };
    Ok(())
}

macro_rules! memsets {
    ($($flat:ident $pitched:ident: $element:ty),*) => {$(
        pub(crate) fn $flat(call: &mut Call<'_>, to: CUdeviceptr, value: $element, count: usize, stream: CUstream) -> Outcome {
            $pitched(call, to, 0, value, count, 1, stream)
        }

        pub(crate) fn $pitched(
            call: &mut Call<'_>,
            dst: CUdeviceptr,
            pitch: usize,
            value: $element,
            width: usize,
            height: usize,
            stream: CUstream,
        ) -> Outcome {
            let (value, elementSize) = (value.into(), size_of::<$element>() as u32);
            let fill = CUDA_MEMSET_NODE_PARAMS { dst, pitch, value, elementSize, width, height };
            let op = record::fill(call, fill)?;
            submit(call, stream, op)
        }
    )*};
}

memsets! {
    cuMemsetD8Async cuMemsetD2D8Async: c_uchar,
    cuMemsetD16Async cuMemsetD2D16Async: c_ushort,
    cuMemsetD32Async cuMemsetD2D32Async: c_uint
}
