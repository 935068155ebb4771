// The quickstart's kernel. `cargo xtask kernels` compiles this to PTX.

// Adds to each of 256 bins how often its value is among the bytes. A block has 256 threads.
extern "C" __global__ void histogram(const unsigned char *bytes, unsigned len,
                                     unsigned long long *bins) {
    __shared__ unsigned counts[256];
    counts[threadIdx.x] = 0;
    __syncthreads();
    for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x)
        atomicAdd(&counts[bytes[i]], 1u);
    __syncthreads();
    atomicAdd(&bins[threadIdx.x], (unsigned long long)counts[threadIdx.x]);
}
