// Kernels that are right for some indices and wrong for others, which the simulator must report.

#define KERNEL(name) extern "C" __global__ void name(unsigned *data, int at)

// The last thread of the last block writes at `at`, and each other writes the first element.
KERNEL(write_global) {
    bool is_last = blockIdx.x == gridDim.x - 1 && threadIdx.x == blockDim.x - 1;
    data[is_last ? at : 0] = 7;
}

KERNEL(read_pair) {
    uint2 pair = *(uint2 *)(data + at);
    data[0] = pair.x + pair.y;
}

KERNEL(count) { atomicAdd(data + at, 1); }

// The data is an address.
KERNEL(write_through) { (*(unsigned **)data)[at] = 7; }

KERNEL(read_shared) {
    __shared__ volatile unsigned first[8], second[8];
    first[threadIdx.x] = second[threadIdx.x] = 1;
    data[0] = first[at] + second[0];
}

KERNEL(write_dynamic) {
    extern __shared__ volatile unsigned dynamic[];
    dynamic[at] = 1;
}

KERNEL(read_local) {
    unsigned local[8];
    for (int i = 0; i < 8; i++) local[i] = data[0] + i;
    data[0] = local[at];
}

__constant__ unsigned table[4] = {1, 2, 3, 4};

KERNEL(read_constant) { data[0] = table[at]; }

// The threads below `at` wait for their whole warp, and the others for the block.
KERNEL(part_ways) {
    if (threadIdx.x < at) {
        __syncwarp();
    } else {
        __syncthreads();
    }
}

KERNEL(await_threads) { asm volatile("bar.sync 1, %0;" ::"r"(at)); }

KERNEL(await_flag) {
    while (((volatile unsigned *)data)[at] == 0) {}
}

KERNEL(shuffle) { data[0] = __shfl_sync(at, threadIdx.x, 0); }

KERNEL(check) {
    assert(at < 3);
    if (at < 0) __trap();
}

static __device__ __noinline__ unsigned descend(unsigned *data, int depth) {
    return depth == 0 ? 0 : descend(data, depth - 1) ^ atomicAdd(data, 1);
}

KERNEL(recurse) { data[1] = descend(data, at); }

KERNEL(allocate) {
    if (at > 0) *(void **)data = malloc(at);
}
