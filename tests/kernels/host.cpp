// The suite's kernels, for the simulator.

#include <chrono>
#include <thread>

#include "cuda_sim.h"

static unsigned long long pause_and_tell_nanoseconds() {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

#include "sample.cu"
#include "suite.cu"

CUDA_SIM_KERNEL(sample)
CUDA_SIM_KERNEL(fold)
CUDA_SIM_KERNEL(append)
CUDA_SIM_KERNEL(scale)
CUDA_SIM_KERNEL(dimensions)
CUDA_SIM_KERNEL(structs)
CUDA_SIM_KERNEL(aligned)
CUDA_SIM_KERNEL(follow)
CUDA_SIM_KERNEL(set_condition)
CUDA_SIM_KERNEL(count_down)
CUDA_SIM_KERNEL(count_down_slowly)
CUDA_SIM_KERNEL(mark)
CUDA_SIM_KERNEL(affine)
CUDA_SIM_KERNEL(nothing)
CUDA_SIM_KERNEL(fault)
CUDA_SIM_KERNEL(hold)
