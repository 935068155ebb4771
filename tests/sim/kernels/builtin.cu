// `cargo xtask kernels` copies this file from `cuda-graph`. Edit it there.
// The fills and copies that run as kernels. `cargo xtask kernels` compiles this to PTX.

#include "striding.cuh"

struct alignas(16) Vector {
    u64 low, high;
};

template <class T>
static __device__ void fill(void *destination, u64 value, u64 width, u64 rows, u64 pitch) {
    for (u64 i = first_index(); i < width * rows; i += thread_count())
        static_cast<T *>(destination)[rows == 1 ? i : i / width * pitch + i % width] = T(value);
}

// Elements have `size` bytes, and rows are `pitch` elements apart.
extern "C" __global__ void cuda_graph_fill(char *destination, u64 value, u64 width, u64 rows,
                                           u64 pitch, u64 size) {
    if (rows == 1 && u64(destination) % sizeof(Vector) == 0) {
        u64 word = value, vectors = width * size / sizeof(Vector);
        for (u64 bytes = size; bytes < sizeof word; bytes *= 2) word |= word << 8 * bytes;
        for (u64 i = first_index(); i < vectors; i += thread_count())
            reinterpret_cast<Vector *>(destination)[i] = {word, word};
        destination += vectors * sizeof(Vector);
        width -= vectors * (unsigned(sizeof(Vector)) / unsigned(size));
    }
    if (size == 1) fill<unsigned char>(destination, value, width, rows, pitch);
    if (size == 2) fill<unsigned short>(destination, value, width, rows, pitch);
    if (size == 4) fill<unsigned>(destination, value, width, rows, pitch);
    if (size == 8) fill<u64>(destination, value, width, rows, pitch);
}

// Returns how many bytes it has copied.
template <class T> static __device__ u64 copy(char *destination, const char *source, u64 bytes) {
    if ((u64(destination) | u64(source)) % sizeof(T) != 0) return 0;
    for (u64 i = first_index(); i < bytes / sizeof(T); i += thread_count())
        reinterpret_cast<T *>(destination)[i] = reinterpret_cast<const T *>(source)[i];
    return bytes / sizeof(T) * sizeof(T);
}

extern "C" __global__ void cuda_graph_copy(char *destination, const char *source, u64 bytes) {
    u64 done = copy<Vector>(destination, source, bytes);
    done += copy<unsigned>(destination + done, source + done, bytes - done);
    copy<char>(destination + done, source + done, bytes - done);
}

// As many as fit a kernel's arguments. The host's `MOST_BLOCKS` is the same.
constexpr unsigned MOST_BLOCKS = 170;

struct Blocks {
    u64 count;
    struct {
        u64 source, destination, bytes;
    } all[MOST_BLOCKS];
};

// As `copy`, by the threads of one block. Several loads are under way at once, since the link is slow to answer.
template <class T> static __device__ unsigned copy_block(u64 destination, u64 source, unsigned bytes) {
    if ((destination | source) % sizeof(T) != 0) return 0;
    constexpr unsigned DEPTH = 4;
    unsigned len = bytes / sizeof(T);
    for (unsigned first = threadIdx.x; first < len; first += DEPTH * blockDim.x) {
        T values[DEPTH] = {};
        for (unsigned n = 0, i = first; n < DEPTH; n++, i += blockDim.x)
            if (i < len) values[n] = reinterpret_cast<const T *>(source)[i];
        for (unsigned n = 0, i = first; n < DEPTH; n++, i += blockDim.x)
            if (i < len) reinterpret_cast<T *>(destination)[i] = values[n];
    }
    return len * sizeof(T);
}

extern "C" __global__ void cuda_graph_copy_blocks(const __grid_constant__ Blocks blocks) {
    for (unsigned n = blockIdx.x; n < blocks.count; n += gridDim.x) {
        u64 to = blocks.all[n].destination, from = blocks.all[n].source;
        unsigned bytes = blocks.all[n].bytes, done = copy_block<Vector>(to, from, bytes);
        done += copy_block<unsigned>(to + done, from + done, bytes - done);
        copy_block<char>(to + done, from + done, bytes - done);
    }
}
