// Converts aligned elements of any types while it transposes them.

#include "convert.cuh"

KERNEL(cuda_graph_convert_tiles, 3) {
    for_tiles<u64, 8>(walk, [&](u64(&words)[8]) { convert(walk, words); });
}
