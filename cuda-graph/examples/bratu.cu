// Newton's method with PCG for Bratu's problem, on a square grid with zeros around it.

typedef unsigned long long u64;

// The conditions, the flag and the counters, as `solver.rs` reads them.
struct Words {
    unsigned triplets, is_full, pcg_goes_on, newton_goes_on, newton_steps, pcg_passes;
};

// Each Newton step notes its residual's norm after `rz`.
struct Scalars {
    double rz, residuals[1];
};

struct Solver {
    double *u, *du, *r, *p, *q, *diagonal;
    Scalars *scalars;
    Words *words;
    u64 side;
};

struct Triplet {
    unsigned row, column;
    double value;
};

// Where a row's triplets are.
struct Row {
    unsigned start, count;
};

// The kernels that sum run as one block of this many threads, so each run adds in the same order.
const int THREADS = 512;
const unsigned MAX_PCG_PASSES = 5000;

// One thread a row. A row that finds no room raises the flag, and writes no triplet.
extern "C" __global__ void assemble(Solver s, Row *rows, Triplet *triplets, unsigned room,
                                    double load) {
    unsigned side = s.side, row = blockIdx.x * blockDim.x + threadIdx.x, columns[4], count = 0;
    if (row >= side * side) return;
    if (row % side > 0) columns[count++] = row - 1;
    if (row % side + 1 < side) columns[count++] = row + 1;
    if (row >= side) columns[count++] = row - side;
    if (row + side < side * side) columns[count++] = row + side;

    double source = load * exp(s.u[row]), residual = source - 4 * s.u[row];
    for (unsigned i = 0; i < count; i++) residual += s.u[columns[i]];
    s.r[row] = residual;
    s.diagonal[row] = 4 - source;

    unsigned start = atomicAdd(&s.words->triplets, count + 1);
    rows[row] = {start, count + 1};
    if (start + count + 1 > room) {
        s.words->is_full = 1;
        return;
    }
    triplets[start] = {row, row, 4 - source};
    for (unsigned i = 0; i < count; i++) triplets[start + 1 + i] = {row, columns[i], -1};
}

// q = A p. It trusts the rows, so it must not run after an overflow.
extern "C" __global__ void multiply(Solver s, const Row *rows, const Triplet *triplets) {
    unsigned row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= s.side * s.side) return;
    double sum = 0;
    for (unsigned i = 0; i < rows[row].count; i++) {
        Triplet triplet = triplets[rows[row].start + i];
        sum += triplet.value * s.p[triplet.column];
    }
    s.q[row] = sum;
}

static __device__ double block_sum(double value) {
    __shared__ double sums[THREADS / 32];
    for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    __syncthreads();
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
    __syncthreads();
    value = 0;
    for (double sum : sums) value += sum;
    return value;
}

#define FOR_EACH_ROW(i) for (unsigned i = threadIdx.x; i < s.side * s.side; i += THREADS)

// Makes the next direction, and decides whether there is another pass.
static __device__ void turn(Solver s, bool is_start) {
    double old_rz = s.scalars->rz, rz = 0, rr = 0;
    FOR_EACH_ROW(i) {
        rz += s.r[i] * s.r[i] / s.diagonal[i];
        rr += s.r[i] * s.r[i];
    }
    rz = block_sum(rz);
    rr = block_sum(rr);
    FOR_EACH_ROW(i) s.p[i] = s.r[i] / s.diagonal[i] + (is_start ? 0 : rz / old_rz * s.p[i]);
    if (threadIdx.x > 0) return;
    double *first = s.scalars->residuals + s.words->newton_steps;
    if (is_start) *first = sqrt(rr);
    s.scalars->rz = rz;
    s.words->pcg_passes += !is_start;
    s.words->pcg_goes_on = sqrt(rr) > 1e-6 * *first && s.words->pcg_passes < MAX_PCG_PASSES;
}

extern "C" __global__ void start_pcg(Solver s) {
    FOR_EACH_ROW(i) s.du[i] = 0;
    turn(s, true);
}

extern "C" __global__ void advance_pcg(Solver s) {
    double pq = 0;
    FOR_EACH_ROW(i) pq += s.p[i] * s.q[i];
    double alpha = s.scalars->rz / block_sum(pq);
    FOR_EACH_ROW(i) {
        s.du[i] += alpha * s.p[i];
        s.r[i] -= alpha * s.q[i];
    }
    turn(s, false);
}

extern "C" __global__ void advance_newton(Solver s, unsigned max_steps) {
    FOR_EACH_ROW(i) s.u[i] += s.du[i];
    if (threadIdx.x > 0) return;
    double residual = *(s.scalars->residuals + s.words->newton_steps++);
    s.words->newton_goes_on = residual > 1e-10 && s.words->newton_steps < max_steps;
}
