// Newton's method with PCG for Bratu's problem, on a square grid with zeros around it.

// What `solver.rs` compares, and what PCG keeps from pass to pass.
struct Norms {
    double at_start, left, goal, rz;
};

// What a pass of PCG changes, and the preconditioner.
struct Pcg {
    double *du, *r, *p;
    Norms *norms;
    const double *diagonal;
    unsigned len;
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

// One thread a row. A row that finds no room raises the flag, and writes no triplet.
__global__ void assemble(const double *u, double *r, double *diagonal, Row *rows, Triplet *triplets,
                         unsigned room, unsigned *taken, unsigned *is_full, unsigned side, double load) {
    unsigned row = blockIdx.x * blockDim.x + threadIdx.x, columns[4], count = 0;
    if (row >= side * side) return;
    if (row % side > 0) columns[count++] = row - 1;
    if (row % side + 1 < side) columns[count++] = row + 1;
    if (row >= side) columns[count++] = row - side;
    if (row + side < side * side) columns[count++] = row + side;

    double source = load * exp(u[row]), residual = source - 4 * u[row];
    for (unsigned i = 0; i < count; i++) residual += u[columns[i]];
    r[row] = residual;
    diagonal[row] = 4 - source;

    unsigned start = atomicAdd(taken, count + 1);
    rows[row] = {start, count + 1};
    if (start + count + 1 > room) {
        *is_full = 1;
        return;
    }
    triplets[start] = {row, row, 4 - source};
    for (unsigned i = 0; i < count; i++) triplets[start + 1 + i] = {row, columns[i], -1};
}

// q = A p. It trusts the rows, so it must not run after an overflow.
__global__ void multiply(double *q, const double *p, const Row *rows, const Triplet *triplets, unsigned len) {
    unsigned row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= len) return;
    double sum = 0;
    for (unsigned i = 0; i < rows[row].count; i++) {
        Triplet triplet = triplets[rows[row].start + i];
        sum += triplet.value * p[triplet.column];
    }
    q[row] = sum;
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

#define FOR_EACH_ROW(i) for (unsigned i = threadIdx.x; i < s.len; i += THREADS)

// Makes the next direction, and returns the residual's norm.
static __device__ double turn(Pcg s, bool is_start) {
    double old_rz = s.norms->rz, rz = 0, rr = 0;
    FOR_EACH_ROW(i) {
        rz += s.r[i] * s.r[i] / s.diagonal[i];
        rr += s.r[i] * s.r[i];
    }
    rz = block_sum(rz);
    rr = block_sum(rr);
    FOR_EACH_ROW(i) s.p[i] = s.r[i] / s.diagonal[i] + (is_start ? 0 : rz / old_rz * s.p[i]);
    if (threadIdx.x == 0) s.norms->rz = rz, s.norms->left = sqrt(rr);
    return sqrt(rr);
}

__global__ void start_pcg(Pcg s, const unsigned *newton_step, double *history) {
    FOR_EACH_ROW(i) s.du[i] = 0;
    double norm = turn(s, true);
    if (threadIdx.x == 0) history[*newton_step] = s.norms->at_start = norm, s.norms->goal = 1e-6 * norm;
}

__global__ void advance_pcg(Pcg s, const double *q) {
    double pq = 0;
    FOR_EACH_ROW(i) pq += s.p[i] * q[i];
    double alpha = s.norms->rz / block_sum(pq);
    FOR_EACH_ROW(i) {
        s.du[i] += alpha * s.p[i];
        s.r[i] -= alpha * q[i];
    }
    turn(s, false);
}

__global__ void advance_newton(double *u, const double *du, unsigned len) {
    unsigned row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < len) u[row] += du[row];
}
