// Transposes aligned elements of up to four bytes.

#include "walk.cuh"

KERNEL(cuda_graph_transpose, 4) {
    for_tiles<u32, 16>(walk, [](u32(&)[16]) {});
}
