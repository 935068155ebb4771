// Loaded as PTX, as a fatbin and as cubins.

extern "C" __global__ void sample(unsigned *out, unsigned value) { *out = value; }
