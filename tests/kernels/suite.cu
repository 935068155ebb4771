// The suite's kernels. The GPU runs their PTX, and the simulator this text, through `host.cpp`.

typedef unsigned long long u64;

// The result depends on the order of the calls.
extern "C" __global__ void fold(unsigned *state, unsigned value) { *state = *state * 3 + value; }

// A log starts with the number of its entries.
extern "C" __global__ void append(unsigned *log, const unsigned *value) { log[++log[0]] = *value; }

extern "C" __global__ void scale(float *x, float factor, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) x[i] *= factor;
}

extern "C" __global__ void dimensions(unsigned *out) {
    unsigned all[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
    for (int i = 0; i < 6; i++) out[i] = all[i];
}

struct Affine {
    float factor, offset;
};

struct View {
    const float *data;
    unsigned short len;
};

struct Job {
    unsigned char tag;
    View inputs[2];
    float *out;
    unsigned last;
};

// Padding lies before, inside and after the structs.
extern "C" __global__ void structs(unsigned char first, Job job, short middle, Affine affine,
                                   double end) {
    float sum = 0;
    for (View input : job.inputs)
        for (int i = 0; input.data && i < input.len; i++) sum += input.data[i];
    float all[] = {sum * affine.factor + affine.offset, float(first), float(job.tag),
                   float(job.last), float(middle), float(end)};
    for (int i = 0; i < 6; i++) job.out[i] = all[i];
}

struct alignas(16) Wide {
    unsigned words[4];
};

extern "C" __global__ void aligned(unsigned *out, Wide wide) { *out = wide.words[3]; }

extern "C" __global__ void follow(const u64 *table, unsigned *out) {
    *out = *reinterpret_cast<const unsigned *>(*table);
}

extern "C" __device__ void cudaGraphSetConditional(u64 condition, unsigned value);

extern "C" __global__ void set_condition(u64 condition, const unsigned *value) {
    cudaGraphSetConditional(condition, *value);
}

// It stops at zero, so every loop on it ends.
extern "C" __global__ void count_down(unsigned *count) {
    if (*count) --*count;
}

// Logs `id`, and raises `flag` if it has now run `trigger` times in all.
extern "C" __global__ void mark(unsigned *log, unsigned room, unsigned id, unsigned *runs,
                                unsigned trigger, unsigned *flag) {
    if (log[0] < room) log[++log[0]] = id;
    if (++*runs == trigger) *flag = 1;
}

extern "C" __global__ void store(unsigned *word, unsigned value) { *word = value; }

// The helper of a hand-built graph. Only `status` cannot be null.
extern "C" __global__ void steer(u64 condition, const unsigned *flag, const unsigned *count,
                                 unsigned *status, unsigned *report) {
    unsigned before = *status, raised = flag ? *flag : 0, left = count ? *count : 1;
    if (raised && !before) *status = 1;
    if (report) *report = before || raised;
    cudaGraphSetConditional(condition, !before && !raised && left);
}

extern "C" __global__ void affine(double *x, double factor, double offset, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) x[i] = x[i] * factor + offset;
}

extern "C" __global__ void nothing() {}

extern "C" __global__ void fault() { __trap(); }

#ifdef __CUDA_ARCH__
static __device__ u64 pause_and_tell_nanoseconds() {
    __nanosleep(1000);
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
#endif

// As `count_down`, after a pause in which a kernel that does not wait for it would read the old count.
extern "C" __global__ void count_down_slowly(unsigned *count) {
    u64 start = pause_and_tell_nanoseconds();
    while (pause_and_tell_nanoseconds() - start < 1000000) {
    }
    if (*count) --*count;
}

// Hashes `input` into `out`, whose old contents count `weight` times. It starts after a pause, so that steps with no
// edge between them overtake each other.
extern "C" __global__ void mix(unsigned *out, unsigned len, const unsigned *input, unsigned count,
                               unsigned weight, unsigned hash) {
    u64 start = pause_and_tell_nanoseconds();
    while (pause_and_tell_nanoseconds() - start < hash % 4 * 5000) {
    }
    for (unsigned i = 0; i < count; i++) hash = hash * 31 + input[i];
    for (unsigned i = 0; i < len; i++) out[i] = out[i] * weight + hash + i;
}

// Holds its stream until the host raises flags[0]. After 30 seconds it gives up and raises flags[1].
extern "C" __global__ void hold(volatile unsigned *flags) {
    u64 start = pause_and_tell_nanoseconds();
    while (!flags[0]) {
        if (pause_and_tell_nanoseconds() - start > 30000000000) {
            flags[1] = 1;
            return;
        }
    }
}
