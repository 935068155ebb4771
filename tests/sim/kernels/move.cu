// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// `move_units`, for a layout with few axes.

#include "move.cuh"

KERNEL(cuda_graph_move, 64) { move_units(walk); }
