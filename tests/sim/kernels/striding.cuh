// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// For a kernel whose threads stride over its items.
#pragma once

typedef unsigned long long u64;

static __device__ u64 first_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

static __device__ u64 thread_count() { return u64(gridDim.x) * blockDim.x; }
