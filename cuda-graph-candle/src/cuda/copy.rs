//! A copy in place for the types that candle's `slice_set` has no CUDA kernel for.

use std::ops::Range;

use candle_core::{
    CpuStorage, CudaStorage, InplaceOp2, Layout, Result, bail,
    cuda::CudaStorageSlice::{I16, I32},
};

/// Overwrites a contiguous tensor of `i16` or `i32` with another of that type and length.
pub(crate) struct CopyIntegers;

fn elements(layout: &Layout) -> Range<usize> {
    layout.start_offset()..layout.start_offset() + layout.shape().elem_count()
}

impl InplaceOp2 for CopyIntegers {
    fn name(&self) -> &'static str {
        "copy-integers"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<()> {
        bail!("copy-integers is for CUDA tensors")
    }

    fn cuda_fwd(
        &self,
        target: &mut CudaStorage,
        target_layout: &Layout,
        source: &CudaStorage,
        source_layout: &Layout,
    ) -> Result<()> {
        let (device, to, from) = (&source.device, elements(target_layout), elements(source_layout));
        match (&source.slice, &mut target.slice) {
            (I16(a), I16(b)) => device.memcpy_dtod(&a.slice(from), &mut b.slice_mut(to)),
            (I32(a), I32(b)) => device.memcpy_dtod(&a.slice(from), &mut b.slice_mut(to)),
            _ => bail!("copy-integers is for two tensors of i16 or of i32"),
        }
    }
}
