// Kernels as people write them, which the simulator runs from their PTX. Each takes an output, an input and a count.

#define KERNEL(name, Out, In) extern "C" __global__ void name(Out *out, const In *in, unsigned n)

typedef unsigned long long u64;

const unsigned ALL = ~0u;
const int TILE = 16;

static __device__ unsigned index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// A tree in dynamic shared memory, then shuffles, then one atomic for each block.
KERNEL(reduce, u64, unsigned) {
    extern __shared__ u64 partial[];
    u64 sum = 0;
    for (unsigned i = index(); i < n; i += gridDim.x * blockDim.x) sum += in[i];
    partial[threadIdx.x] = sum;
    for (unsigned half = blockDim.x / 2; half >= 32; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) partial[threadIdx.x] = sum += partial[threadIdx.x + half];
    }
    if (threadIdx.x >= 32) return;
    for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(ALL, sum, step);
    if (threadIdx.x == 0) atomicAdd(out, sum);
}

KERNEL(transpose, float, float) {
    __shared__ float tile[TILE][TILE + 1];
    unsigned x = blockIdx.x * TILE, y = blockIdx.y * TILE, i = threadIdx.x, j = threadIdx.y;
    if (x + i < n && y + j < n) tile[j][i] = in[(y + j) * n + x + i];
    __syncthreads();
    if (y + i < n && x + j < n) out[(x + j) * n + y + i] = tile[i][j];
}

// The input has both factors.
KERNEL(matmul, float, float) {
    __shared__ float a[TILE][TILE], b[TILE][TILE];
    unsigned i = threadIdx.y, j = threadIdx.x, row = blockIdx.y * TILE + i, column = index();
    float sum = 0;
    for (unsigned start = 0; start < n; start += TILE) {
        a[i][j] = row < n && start + j < n ? in[row * n + start + j] : 0;
        b[i][j] = column < n && start + i < n ? in[(n + start + i) * n + column] : 0;
        __syncthreads();
        for (int k = 0; k < TILE; k++) sum = fmaf(a[i][k], b[k][j], sum);
        __syncthreads();
    }
    if (row < n && column < n) out[row * n + column] = sum;
}

static __device__ unsigned scan_warp(unsigned value) {
    for (int step = 1; step < 32; step *= 2) {
        unsigned before = __shfl_up_sync(ALL, value, step);
        if (threadIdx.x % 32 >= step) value += before;
    }
    return value;
}

// Inclusive, within one block.
KERNEL(scan, unsigned, unsigned) {
    __shared__ unsigned totals[32];
    unsigned i = threadIdx.x, sum = scan_warp(i < n ? in[i] : 0);
    if (i % 32 == 31) totals[i / 32] = sum;
    __syncthreads();
    if (i < 32) totals[i] = scan_warp(i < blockDim.x / 32 ? totals[i] : 0);
    __syncthreads();
    if (i < n) out[i] = sum + (i >= 32 ? totals[i / 32 - 1] : 0);
}

// Of the bytes of `n` vectors.
KERNEL(count_bytes, unsigned, uchar4) {
    __shared__ unsigned bins[256];
    for (unsigned i = threadIdx.x; i < 256; i += blockDim.x) bins[i] = 0;
    __syncthreads();
    for (unsigned i = index(); i < n; i += gridDim.x * blockDim.x) {
        uchar4 four = in[i];
        unsigned char bytes[] = {four.x, four.y, four.z, four.w};
        for (unsigned char byte : bytes) atomicAdd(bins + byte, 1);
    }
    __syncthreads();
    for (unsigned i = threadIdx.x; i < 256; i += blockDim.x) atomicAdd(out + i, bins[i]);
}

// The product, by compare and swap, and then one result for each other atomic.
KERNEL(atomics, unsigned, unsigned) {
    if (index() >= n) return;
    unsigned value = in[index()], seen = 0, expected;
    do {
        expected = seen;
        seen = atomicCAS(out, expected, (expected | 1) * (value | 1));
    } while (seen != expected);
    atomicMax(out + 1, value);
    atomicMin((int *)out + 2, (int)value);
    atomicXor(out + 3, value);
    atomicOr(out + 4, 1 << value % 19);
    atomicInc(out + 5, 6);
    atomicDec(out + 6, 6);
    atomicAdd((float *)out + 7, value % 8);
    atomicAdd((double *)out + 4, value);
}

// Lanes of one warp contend for a lock, and the sum behind it is not atomic.
KERNEL(locked_sum, unsigned, unsigned) {
    if (index() >= n) return;
    while (atomicCAS(out + 1, 0, 1) != 0) {}
    __threadfence();
    *(volatile unsigned *)out += in[index()];
    __threadfence();
    atomicExch(out + 1, 0);
}

// Each warp waits for the one after it, with no barrier.
KERNEL(relay, unsigned, unsigned) {
    __shared__ volatile unsigned turn, sum;
    if (threadIdx.x == 0) turn = n, sum = 0;
    __syncthreads();
    unsigned warp = threadIdx.x / 32;
    if (threadIdx.x % 32 > 0) return;
    while (turn != warp + 1) {}
    out[warp] = sum += in[warp];
    __threadfence_block();
    turn = warp;
}

// All blocks meet at a counter behind the output, and then each reads what the next has written.
KERNEL(meet, unsigned, unsigned) {
    volatile unsigned *mail = out + n, *arrived = out + 2 * n;
    if (threadIdx.x == 0) {
        mail[blockIdx.x] = in[blockIdx.x];
        __threadfence();
        atomicAdd((unsigned *)arrived, 1);
        while (*arrived < n) __nanosleep(100);
        __threadfence();
    }
    __syncthreads();
    if (threadIdx.x == blockDim.x - 1) out[blockIdx.x] = mail[(blockIdx.x + 1) % n];
}

// What `this_grid().sync()` of the cooperative groups does. It traps unless the launch is cooperative.
static __device__ void sync_grid() {
    unsigned high, low;
    asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    unsigned *workspace = (unsigned *)((u64)high << 32 | low);
    if (!workspace) __trap();
    __syncthreads();
    if (threadIdx.x == 0) {
        // The blocks' shares add up to the top bit.
        unsigned share = blockIdx.x == 0 ? (1u << 31) - (gridDim.x - 1) : 1;
        __threadfence();
        unsigned before = atomicAdd(workspace + 1, share);
        while ((before ^ ((volatile unsigned *)workspace)[1]) >> 31 == 0) {}
        __threadfence();
    }
    __syncthreads();
}

// Moves each element `n` blocks towards the start, one block at a time.
KERNEL(rotate, unsigned, unsigned) {
    volatile unsigned *ring = out;
    unsigned value = in[index()];
    for (unsigned i = 0; i < n; i++) {
        ring[index()] = value;
        sync_grid();
        value = ring[(index() + blockDim.x) % (gridDim.x * blockDim.x)];
        sync_grid();
    }
    ring[index()] = value;
}

// Eight results for each thread of a block of whole warps.
KERNEL(votes, unsigned, unsigned) {
    unsigned value = in[threadIdx.x], odd = __ballot_sync(ALL, value % 2);
    out += 8 * threadIdx.x;
    out[0] = odd;
    out[1] = __all_sync(ALL, value % 32) + 2 * __any_sync(ALL, value % 32 == 1);
    out[2] = __match_any_sync(ALL, value % 5);
    out[3] = __shfl_sync(ALL, value, 11, 8);
    out[4] = __shfl_xor_sync(ALL, value, 5);
    if (value % 2) {
        out[5] = __shfl_sync(odd, value, __ffs(odd) - 1);
    } else {
        out[5] = __popc(__ballot_sync(~odd, value % 4));
    }
    __syncwarp();
    out[6] = __syncthreads_count(value % 3);
    out[7] = __syncthreads_and(value % n) + 2 * __syncthreads_or(value % n == 1);
}

// The first warp fills a slot `n` times, and the second empties it, with a named barrier for each direction.
KERNEL(pipeline, unsigned, unsigned) {
    __shared__ unsigned slot[32];
    unsigned lane = threadIdx.x % 32;
    for (unsigned i = 0; i < n; i++) {
        if (threadIdx.x < 32) {
            slot[lane] = in[32 * i + lane];
            asm volatile("bar.arrive 1, 64; bar.sync 2, 64;" ::: "memory");
        } else if (threadIdx.x < 64) {
            asm volatile("bar.sync 1, 64;" ::: "memory");
            out[32 * i + lane] = slot[31 - lane];
            asm volatile("bar.arrive 2, 64;" ::: "memory");
        }
    }
}

KERNEL(collatz, unsigned, unsigned) {
    if (index() >= n) return;
    unsigned steps = 0;
    for (u64 x = in[index()]; x > 1; steps++) x = x % 2 ? 3 * x + 1 : x / 2;
    out[index()] = steps;
}

// Each thread sorts twelve numbers in local memory.
KERNEL(sort_rows, short, short) {
    if (index() >= n) return;
    short row[12];
    for (int i = 0; i < 12; i++) {
        int at = i;
        short value = in[12 * index() + i];
#pragma unroll 1
        for (; at > 0 && row[at - 1] > value; at--) row[at] = row[at - 1];
        row[at] = value;
    }
    for (int i = 0; i < 12; i++) out[12 * index() + i] = row[i];
}

struct Span {
    short low;
    double high;
};

static __device__ __noinline__ unsigned fibonacci(unsigned k) {
    return k < 2 ? k : fibonacci(k - 1) + fibonacci(k - 2);
}
static __device__ __noinline__ unsigned square(unsigned k) { return k * k; }
static __device__ __noinline__ Span widen(Span span, int by) { return {short(span.low - by), span.high + by}; }
static __device__ __noinline__ void add_to(unsigned *place, unsigned value) { *place += value; }

__device__ unsigned (*functions[])(unsigned) = {fibonacci, square};

// Calls by name, by pointer and by recursion, with pointers to local, shared and global memory.
KERNEL(calls, unsigned, unsigned) {
    __shared__ unsigned shared[64];
    if (index() >= n) return;
    unsigned k = in[index()] % 12, local = functions[k % 2](k);
    Span span = widen({-3, 4}, k);
    shared[threadIdx.x] = span.high - span.low;
    add_to(&local, 1000);
    add_to(shared + threadIdx.x, local);
    add_to(out + index(), shared[threadIdx.x]);
}

__constant__ short weights[5] = {3, -1, 4, -1, 5};
__device__ float halves[3] = {0.5f, 1.5f};
__device__ float *second_half = halves + 1;
__device__ unsigned launches;

// One thread counts the launches in a variable of the module.
KERNEL(variables, float, unsigned) {
    unsigned k = in[threadIdx.x];
    out[threadIdx.x] = weights[k % 5] + halves[k % 3] * *second_half;
    if (threadIdx.x == 0) out[n] = ++launches;
}

// Eight functions of each input.
template <class T> static __device__ void evaluate(T *out, const T *in, unsigned n) {
    if (index() >= n) return;
    T x = in[index()];
    T results[] = {exp(-x / 64), log(x), sin(x), cos(x * 1048576), pow(x, T(1.5)), atan(x), tanh(x), cbrt(x)};
    for (int i = 0; i < 8; i++) out[8 * index() + i] = results[i];
}

KERNEL(math_f32, float, float) { evaluate(out, in, n); }
KERNEL(math_f64, double, double) { evaluate(out, in, n); }

KERNEL(fast_math, float4, float) {
    if (index() >= n) return;
    float x = in[index()];
    out[index()] = {__expf(x), __logf(x), __fdividef(__sinf(x), 2 + __cosf(x)), rsqrtf(x)};
}

// Waits `n` nanoseconds, and writes how far the timer and the clock have gone, and what `printf` returns.
KERNEL(clocks, u64, unsigned) {
    u64 start, now, ticks = clock64();
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
    while (now - start < n);
    out[0] = now - start;
    out[1] = clock64() - ticks;
    out[2] = printf("waited for %s %.1f us\n", "at least", n / 1000.0);
}

extern "C" __device__ void cudaGraphSetConditional(u64 handle, unsigned value);

// Halves each number, and goes on while any is left.
extern "C" __global__ void halve(u64 condition, unsigned *numbers, unsigned *passes) {
    bool goes_on = __syncthreads_or(numbers[threadIdx.x] /= 2);
    if (threadIdx.x > 0) return;
    ++*passes;
    cudaGraphSetConditional(condition, goes_on);
}
