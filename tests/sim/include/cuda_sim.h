// Lets a C++ compiler build CUDA kernels for the simulator. Include this, then the `.cu` file, and
// name each kernel in a CUDA_SIM_KERNEL.
//
// Threads run one after another, each to its end. So there is no `__syncthreads` and no shared
// memory, and a kernel that uses them does not compile.
#pragma once

#include <cstring>
#include <tuple>
#include <utility>

#define __global__
#define __device__

struct dim3 {
    unsigned x, y, z;
};

inline thread_local dim3 gridDim, blockDim, blockIdx, threadIdx;

namespace cuda_sim {

struct Trap {};

template <class T> T load(const void *bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

template <class Body> void for_each(dim3 &index, dim3 extent, Body body) {
    for (index.z = 0; index.z < extent.z; index.z++)
        for (index.y = 0; index.y < extent.y; index.y++)
            for (index.x = 0; index.x < extent.x; index.x++) body();
}

template <class... Params, std::size_t... I>
std::tuple<Params...> unpack([[maybe_unused]] const void *const *args, std::index_sequence<I...>) {
    return {load<Params>(args[I])...};
}

// Returns false if the kernel trapped.
template <class... Params>
bool run(void (*kernel)(Params...), const dim3 *shape, const void *const *args) {
    auto values = unpack<Params...>(args, std::index_sequence_for<Params...>{});
    gridDim = shape[0];
    blockDim = shape[1];
    try {
        for_each(blockIdx, gridDim, [&] {
            for_each(threadIdx, blockDim, [&] { std::apply(kernel, values); });
        });
    } catch (Trap) {
        return false;
    }
    return true;
}

}  // namespace cuda_sim

[[noreturn]] inline void __trap() { throw cuda_sim::Trap{}; }

typedef unsigned long long cudaGraphConditionalHandle;

// The simulator defines this.
extern "C" void cuda_sim_set_conditional(cudaGraphConditionalHandle handle, unsigned value);

#define cudaGraphSetConditional cuda_sim_set_conditional

#define CUDA_SIM_KERNEL(name)                                                     \
    extern "C" bool name##_on_host(const dim3 *shape, const void *const *args) {  \
        return cuda_sim::run(name, shape, args);                                  \
    }
