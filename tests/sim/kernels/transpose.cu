// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// Transposes aligned elements of up to four bytes.

#include "walk.cuh"

KERNEL(cuda_graph_transpose, 64) {
    transpose<u32, 16, 16>(walk, [](u32(&)[16]) {});
}
