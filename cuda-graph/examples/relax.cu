// The kernel of the `capture` and `replay` examples.

// Moves each element of `x` the fraction `rate` of the way to `target`.
extern "C" __global__ void relax(float *x, const float *target, float rate, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) x[i] = fmaf(rate, target[i] - x[i], x[i]);
}
