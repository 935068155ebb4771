// The kernels of the `with_cudarc` example. Each block or warp has one sequence of the batch.

struct Cursor {
    unsigned step, goes_on;
};

extern "C" __global__ void begin(float *state, unsigned *tokens, Cursor *cursor, const unsigned *prompt) {
    state[blockIdx.x * blockDim.x + threadIdx.x] = 0;
    if (threadIdx.x == 0) tokens[blockIdx.x] = prompt[blockIdx.x];
    if (threadIdx.x == 0 && blockIdx.x == 0) cursor->step = 0;
}

extern "C" __global__ void embed(float *state, const float *table, const unsigned *tokens,
                                 const Cursor *cursor) {
    unsigned token = tokens[cursor->step * gridDim.x + blockIdx.x];
    state[blockIdx.x * blockDim.x + threadIdx.x] += table[token * blockDim.x + threadIdx.x];
}

extern "C" __global__ void activate(float *state, const float *mixed) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    state[i] = __sinf(mixed[i]);
}

// Appends each sequence's likeliest token. The decoding ends when one is `stop`, or after `limit` steps.
extern "C" __global__ void pick(unsigned *tokens, Cursor *cursor, const float *logits, unsigned vocabulary,
                                unsigned stop, unsigned limit) {
    const float *row = logits + threadIdx.y * vocabulary;
    unsigned best = threadIdx.x, step = cursor->step + 1;
    for (unsigned i = best + 32; i < vocabulary; i += 32)
        if (row[i] > row[best]) best = i;
    for (int reach = 16; reach > 0; reach /= 2) {
        unsigned other = __shfl_down_sync(~0u, best, reach);
        if (row[other] > row[best]) best = other;
    }
    if (threadIdx.x == 0) tokens[step * blockDim.y + threadIdx.y] = best;
    bool has_stopped = __syncthreads_or(threadIdx.x == 0 && best == stop);
    if (threadIdx.x == 0 && threadIdx.y == 0) *cursor = {step, !has_stopped && step < limit};
}
