// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// `convert_elements`, for a layout with few axes.

#include "convert_elements.cuh"

KERNEL(cuda_graph_convert_elements, 64) { convert_elements(walk); }
