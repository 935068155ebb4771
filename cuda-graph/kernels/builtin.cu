// What the driver's own fills and copies cannot do. `cargo xtask kernels` compiles this to PTX.

typedef unsigned long long u64;

struct alignas(16) Vector {
    u64 low, high;
};

static __device__ u64 first_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

static __device__ u64 thread_count() { return u64(gridDim.x) * blockDim.x; }

template <class T>
static __device__ void fill(void *destination, u64 value, u64 width, u64 rows, u64 pitch) {
    for (u64 i = first_index(); i < width * rows; i += thread_count())
        static_cast<T *>(destination)[rows == 1 ? i : i / width * pitch + i % width] = T(value);
}

// The driver fills with patterns of up to four bytes, and an older one cannot update a fill of rows.
// Elements have `size` bytes, and rows are `pitch` elements apart.
extern "C" __global__ void cuda_graph_fill(void *destination, u64 value, u64 width, u64 rows,
                                           u64 pitch, u64 size) {
    if (size == 1) fill<unsigned char>(destination, value, width, rows, pitch);
    if (size == 2) fill<unsigned short>(destination, value, width, rows, pitch);
    if (size == 4) fill<unsigned>(destination, value, width, rows, pitch);
    if (size == 8) fill<u64>(destination, value, width, rows, pitch);
}

// The driver's copy from host to host blocks its caller until the stream reaches it, even as a
// graph node.
extern "C" __global__ void cuda_graph_copy(char *destination, const char *source, u64 bytes) {
    bool aligned = (u64(destination) | u64(source)) % sizeof(Vector) == 0;
    u64 vectors = aligned ? bytes / sizeof(Vector) : 0;
    for (u64 i = first_index(); i < vectors; i += thread_count())
        reinterpret_cast<Vector *>(destination)[i] = reinterpret_cast<const Vector *>(source)[i];
    for (u64 i = vectors * sizeof(Vector) + first_index(); i < bytes; i += thread_count())
        destination[i] = source[i];
}
