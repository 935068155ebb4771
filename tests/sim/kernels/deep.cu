// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// Copies or converts a layout that has more axes than the other kernels take.

#include "convert_elements.cuh"
#include "move.cuh"

KERNEL_OF(DeepWalk, cuda_graph_deep, 64) {
    walk.types[SOURCE] == walk.types[DESTINATION] ? move_units(walk) : convert_elements(walk);
}
