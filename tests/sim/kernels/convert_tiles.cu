// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// Converts aligned elements of any types while it transposes them.

#include "convert.cuh"

KERNEL(cuda_graph_convert_tiles, 64) {
    transpose<u64, 8, 4>(walk, [&](u64(&words)[4]) { convert(walk, words); });
}
