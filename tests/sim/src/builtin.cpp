// The library's kernels. Of each block they let one thread do all the work, so they can be given
// shared memory and barriers, which other kernels cannot.

#include <cmath>

#include "cuda_sim.h"

#define __forceinline__ inline
#define __grid_constant__
#define __maxnreg__(count)
#define __shared__
#define __syncthreads()

using std::fabs;

static unsigned __float_as_uint(float value) { return cuda_sim::load<unsigned>(&value); }
static float __uint_as_float(unsigned bits) { return cuda_sim::load<float>(&bits); }
static long long __double_as_longlong(double value) { return cuda_sim::load<long long>(&value); }
static double __longlong_as_double(long long bits) { return cuda_sim::load<double>(&bits); }
static int __clz(unsigned word) { return __builtin_clz(word); }
static int __clzll(unsigned long long word) { return __builtin_clzll(word); }
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

#include "builtin.cu"
#include "convert_elements.cu"
#include "convert_groups.cu"
#include "convert_tiles.cu"
#include "deep.cu"
#include "flow.cu"
#include "move.cu"
#include "transpose.cu"
#include "transpose_wide.cu"

CUDA_SIM_KERNEL(cuda_graph_fill)
CUDA_SIM_KERNEL(cuda_graph_copy)
CUDA_SIM_KERNEL(cuda_graph_copy_blocks)
CUDA_SIM_KERNEL(cuda_graph_move)
CUDA_SIM_KERNEL(cuda_graph_transpose)
CUDA_SIM_KERNEL(cuda_graph_transpose_wide)
CUDA_SIM_KERNEL(cuda_graph_convert_elements)
CUDA_SIM_KERNEL(cuda_graph_convert_groups)
CUDA_SIM_KERNEL(cuda_graph_convert_tiles)
CUDA_SIM_KERNEL(cuda_graph_deep)
CUDA_SIM_KERNEL(cuda_graph_set)
CUDA_SIM_KERNEL(cuda_graph_steer_one)
CUDA_SIM_KERNEL(cuda_graph_steer_many)
CUDA_SIM_KERNEL(cuda_graph_decide)
CUDA_SIM_KERNEL(cuda_graph_steer_all)
