extern "C" __global__ void add(float *x, int amount) { x[threadIdx.x] += amount; }
