#include "cuda_sim.h"

#include "builtin.cu"

CUDA_SIM_KERNEL(cuda_graph_fill64)
CUDA_SIM_KERNEL(cuda_graph_copy)
