// The kernels of the benchmarks' decoder, which takes one token through the layers of a Llama.
//
// Every buffer holds bf16 and is aligned to 16 bytes. Every length is a multiple of 8, and every
// block is whole warps. Sums have a fixed order, so each run gives the same bits.

typedef unsigned short bf16;

// NVRTC would give each `constexpr` a global variable, which a module's kernels might share.
enum : unsigned {
    WARP = 32,
    ALL_LANES = 0xffffffff,
    // The elements in 16 bytes.
    CHUNK = 8,
    // A cache has a row for each lane.
    POSITIONS = WARP,
};

struct Floats {
    float at[CHUNK];
};

static __device__ float widen(bf16 value) { return __uint_as_float(unsigned(value) << 16); }

// Rounds to nearest, with ties to even. That alone would turn the device's NaN into a zero.
static __device__ bf16 narrow(float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static __device__ uint4 load(const bf16 *elements, unsigned chunk) {
    return reinterpret_cast<const uint4 *>(elements)[chunk];
}

static __device__ Floats widen(uint4 chunk) {
    unsigned pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    Floats all;
    for (unsigned i = 0; i < CHUNK / 2; i++) {
        all.at[2 * i] = __uint_as_float(pairs[i] << 16);
        all.at[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000);
    }
    return all;
}

static __device__ void store(bf16 *elements, unsigned chunk, Floats all) {
    unsigned pairs[CHUNK / 2];
    for (unsigned i = 0; i < CHUNK / 2; i++)
        pairs[i] = narrow(all.at[2 * i]) | unsigned(narrow(all.at[2 * i + 1])) << 16;
    reinterpret_cast<uint4 *>(elements)[chunk] = uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
}

static __device__ unsigned thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

static __device__ unsigned lane() { return threadIdx.x % WARP; }

static __device__ float warp_sum(float value) {
    for (unsigned mask = WARP / 2; mask; mask /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, mask);
    return value;
}

static __device__ float warp_max(float value) {
    for (unsigned mask = WARP / 2; mask; mask /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, mask));
    return value;
}

// A lane starts `DEPTH` loads of each side before it uses one, so that their latencies overlap.
template <unsigned DEPTH>
static __device__ float warp_dot(const bf16 *a, const bf16 *b, unsigned len) {
    float sum = 0;
#pragma unroll 1
    for (unsigned first = lane(); first < len / CHUNK; first += DEPTH * WARP) {
        uint4 left[DEPTH] = {}, right[DEPTH] = {};
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++) {
            unsigned chunk = first + i * WARP;
            if (chunk < len / CHUNK) left[i] = load(a, chunk), right[i] = load(b, chunk);
        }
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++) {
            Floats x = widen(left[i]), y = widen(right[i]);
            for (unsigned j = 0; j < CHUNK; j++) sum += x.at[j] * y.at[j];
        }
    }
    return warp_sum(sum);
}

// Where a cache's row has the head that serves query head `head`.
static __device__ unsigned shared_head(unsigned head, unsigned group, unsigned head_len) {
    return head / group * head_len;
}

// One block, with a thread for each chunk.
extern "C" __global__ void rms_norm(const bf16 *__restrict__ x, const bf16 *__restrict__ weights,
                                    bf16 *__restrict__ out, unsigned len) {
    __shared__ float sums[WARP];
    bool has_chunk = threadIdx.x < len / CHUNK;
    uint4 chunk = {}, weight_chunk = {};
    if (has_chunk) chunk = load(x, threadIdx.x), weight_chunk = load(weights, threadIdx.x);
    Floats all = widen(chunk), factors = widen(weight_chunk);

    float sum = 0;
    for (float value : all.at) sum += value * value;
    sum = warp_sum(sum);
    if (lane() == 0) sums[threadIdx.x / WARP] = sum;
    __syncthreads();
    sum = warp_sum(lane() < blockDim.x / WARP ? sums[lane()] : 0);

    float scale = rsqrtf(__fdividef(sum, len) + 1e-5f);
    for (unsigned i = 0; i < CHUNK; i++) all.at[i] *= scale * factors.at[i];
    if (has_chunk) store(out, threadIdx.x, all);
}

// A warp for each row. Without the bounds, ptxas saves registers by delaying half of the loads.
extern "C" __global__ void __launch_bounds__(256, 4)
    product(const bf16 *__restrict__ matrix, const bf16 *__restrict__ x, bf16 *__restrict__ out,
            unsigned rows, unsigned columns) {
    unsigned row = thread_index() / WARP;
    if (row >= rows) return;
    float sum = warp_dot<4>(matrix + (unsigned long long)row * columns, x, columns);
    if (lane() == 0) out[row] = narrow(sum);
}

// A thread for each pair of elements, which lie half a head apart. `angles` has half a head of
// cosines, and then their sines.
extern "C" __global__ void rotate(const bf16 *__restrict__ angles, bf16 *__restrict__ x,
                                  unsigned len, unsigned head_len) {
    unsigned pair = thread_index(), half = head_len / 2;
    if (pair >= len / 2) return;
    unsigned angle = pair % half, first = pair / half * head_len + angle;
    float cosine = widen(angles[angle]), sine = widen(angles[half + angle]);
    float a = widen(x[first]), b = widen(x[first + half]);
    x[first] = narrow(a * cosine - b * sine);
    x[first + half] = narrow(a * sine + b * cosine);
}

// A thread for each chunk.
extern "C" __global__ void write_cache(const bf16 *__restrict__ row, bf16 *__restrict__ cache,
                                       unsigned len, unsigned position) {
    unsigned chunk = thread_index();
    if (chunk >= len / CHUNK) return;
    reinterpret_cast<uint4 *>(cache + position * len)[chunk] = load(row, chunk);
}

// A warp for each head and position. `group` query heads share one of the cache's, whose rows have
// `kv` elements.
extern "C" __global__ void score(const bf16 *__restrict__ query, const bf16 *__restrict__ keys,
                                 bf16 *__restrict__ scores, unsigned heads, unsigned head_len,
                                 unsigned group, unsigned kv) {
    unsigned index = thread_index() / WARP, head = index / POSITIONS, position = index % POSITIONS;
    if (head >= heads) return;
    const bf16 *key = keys + position * kv + shared_head(head, group, head_len);
    float sum = warp_dot<1>(key, query + head * head_len, head_len);
    if (lane() == 0) scores[index] = narrow(sum * rsqrtf(float(head_len)));
}

// The sum of the cache's rows, weighted by the softmax of the scores. A warp for each chunk of the
// result, and a lane for each position. The sizes are those of `score`.
extern "C" __global__ void attend(const bf16 *__restrict__ scores, const bf16 *__restrict__ values,
                                  bf16 *__restrict__ out, unsigned heads, unsigned head_len,
                                  unsigned group, unsigned kv) {
    unsigned chunk = thread_index() / WARP, head = chunk * CHUNK / head_len;
    if (head >= heads) return;
    const bf16 *value = values + lane() * kv + shared_head(head, group, head_len);
    Floats all = widen(load(value, chunk - head * head_len / CHUNK));
    float own = widen(scores[head * POSITIONS + lane()]);

    float weight = __expf(own - warp_max(own)), total = warp_sum(weight);
#pragma unroll
    for (float &element : all.at) element = __fdividef(warp_sum(element * weight), total);
    if (lane() == 0) store(out, chunk, all);
}

// A thread for each chunk.
extern "C" __global__ void add(const bf16 *__restrict__ x, bf16 *__restrict__ residual,
                               unsigned len) {
    unsigned chunk = thread_index();
    if (chunk >= len / CHUNK) return;
    Floats all = widen(load(residual, chunk)), more = widen(load(x, chunk));
    for (unsigned i = 0; i < CHUNK; i++) all.at[i] += more.at[i];
    store(residual, chunk, all);
}

// SiLU of the gate, times `up`. A thread for each chunk.
extern "C" __global__ void mix(const bf16 *__restrict__ gate, const bf16 *__restrict__ up,
                               bf16 *__restrict__ out, unsigned len) {
    unsigned chunk = thread_index();
    if (chunk >= len / CHUNK) return;
    Floats gates = widen(load(gate, chunk)), all = widen(load(up, chunk));
    for (unsigned i = 0; i < CHUNK; i++)
        all.at[i] *= __fdividef(gates.at[i], 1 + __expf(-gates.at[i]));
    store(out, chunk, all);
}
