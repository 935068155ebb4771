//! Tells the optimizer what is known of the kernels that candle launches.

use candle_core::{CudaDevice, cuda::kernels};
use cuda_graph::{
    blocks::{KernelCatalog, KernelKind},
    sys::CUfunction,
};

static MODULES: [kernels::Module; kernels::ALL_IDS.len()] = [
    kernels::AFFINE,
    kernels::BINARY,
    kernels::CAST,
    kernels::CONV,
    kernels::FILL,
    kernels::INDEXING,
    kernels::REDUCE,
    kernels::SORT,
    kernels::TERNARY,
    kernels::UNARY,
    kernels::QUANTIZED,
];

pub(super) fn of(device: &CudaDevice) -> KernelCatalog {
    let device = device.clone();
    KernelCatalog::new(move |function, name| {
        if is_cublas_product(name) {
            KernelKind::Results
        } else {
            candle_ptx(&device, function, name)
                .map_or(KernelKind::Unknown, |ptx| KernelKind::Ptx(ptx.into()))
        }
    })
}

/// The text of the module that `function` is from, if that is one of candle's. A custom operation
/// can have a kernel of the same name, and only then does this load a module that candle had not.
fn candle_ptx(device: &CudaDevice, function: CUfunction, name: &str) -> Option<&'static str> {
    let entry = format!(".entry {name}(");
    let mut modules = MODULES.iter().filter(|module| module.ptx().contains(&entry));
    let module = modules.find(|module| {
        let loaded = device.get_or_load_func(name, module);
        loaded.is_ok_and(|loaded| loaded.cu_function().cast() == function)
    });
    module.map(kernels::Module::ptx)
}

/// Whether this is a kernel of cuBLAS's matrix products, to which candle always gives a new tensor
/// for the result. A mere "gemm" in the name is not enough: a custom kernel with it could write in
/// place.
fn is_cublas_product(name: &str) -> bool {
    const FAMILIES: [&str; 7] = [
        "nvjet_",
        "sgemm_largek_",
        "dgemm_largek_",
        "_ZN7cutlass6KernelI",
        "_ZN7cutlass7Kernel2I",
        "cutlass3x_sm",
        "_ZN8epilogue4impl12globalKernelI",
    ];
    const ARCHITECTURES: [&str; 8] =
        ["maxwell_", "volta_", "turing_", "ampere_", "sm7", "sm8", "sm9", "sm1"];
    const ROUTINES: [&str; 7] = [
        "gemv",
        "gemm",
        "splitKreduce",
        "dot_kernel",
        "reduce_1Block_kernel",
        "scal_kernel",
        "scal_64addr_kernel",
    ];
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    // cuBLAS's instances of CUTLASS are named after their configurations, such as
    // `cutlass_80_tensorop_s1688gemm`.
    let is_foreign_cutlass = name.starts_with("_ZN7cutlass") && !name.contains("cutlass_");
    // These take arrays of pointers.
    let is_indirect = name.contains("cublasGemvTensorBatched");
    let is_known = starts(&FAMILIES)
        || starts(&ARCHITECTURES) && name.contains("gemm")
        || name.contains("cublas") && ROUTINES.iter().any(|routine| name.contains(routine));
    is_known && !is_foreign_cutlass && !is_indirect
}
