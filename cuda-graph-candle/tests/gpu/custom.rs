//! A step with a kernel of the program's own, of which the optimizer knows nothing.
#![allow(unsafe_code)]

use candle_core::{
    CpuStorage, CudaStorage, InplaceOp1, Layout, Result, Tensor, bail,
    cuda::{
        WrapErr,
        cudarc::driver::{LaunchConfig, PushKernelArg},
    },
};
use cuda_graph_candle::Graphed;

use crate::{floats, gpu};

/// It has the name of one of candle's kernels, which writes another parameter.
const PTX: &str = ".version 8.0 .target sm_75 .address_size 64
.visible .entry affine_f32(.param .u64 x) {
    .reg .b64 %at; .reg .f32 %x;
    ld.param.u64 %at, [x]; ld.f32 %x, [%at]; add.f32 %x, %x, %x; st.f32 [%at], %x;
    ret;
}";

/// Doubles the first element in place.
struct DoubleFirst;

impl InplaceOp1 for DoubleFirst {
    fn name(&self) -> &'static str {
        "double-first"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        bail!("double-first is for CUDA tensors")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        let kernel = storage.device.get_or_load_custom_func("affine_f32", "double-first", PTX)?;
        let one = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: one thread touches the first element, which each tensor of the test has.
        unsafe { kernel.builder().arg(storage.as_cuda_slice::<f32>()?).launch(one) }.w().map(drop)
    }
}

#[test]
fn a_step_with_an_unknown_kernel_runs_whether_or_not_it_is_imported() -> Result<()> {
    let device = gpu();
    for has_other_temporary in [false, true] {
        let mut step = Graphed::builder(&device).build(move |x: &Tensor| {
            let other = if has_other_temporary { (x + 1.)? } else { x.clone() };
            let doubled = (x * 3.)?;
            doubled.inplace_op1(&DoubleFirst)?;
            doubled + other
        })?;
        for value in (0..6u8).map(f32::from) {
            let added = value + f32::from(has_other_temporary);
            let output = step.run(&Tensor::new(&[value; 2], &device)?)?;
            assert_eq!(floats(&output)?, [6. * value + added, 3. * value + added]);
        }
        let explained = step.explain()?;
        assert_eq!(step.stats().imported, u64::from(!has_other_temporary), "{explained}");
        assert!(explained.contains("barrier"), "{explained}");
    }
    Ok(())
}
