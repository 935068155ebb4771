// Transposes aligned elements of eight bytes.

#include "walk.cuh"

KERNEL(cuda_graph_transpose_wide, 4) {
    for_tiles<u64, 8>(walk, [](u64(&)[8]) {});
}
