// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// Transposes aligned elements of eight bytes.

#include "walk.cuh"

KERNEL(cuda_graph_transpose_wide, 64) {
    transpose<u64, 8, 4>(walk, [](u64(&)[4]) {});
}
