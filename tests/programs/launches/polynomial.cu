__constant__ float coefficients[3];
__device__ int calls;

__global__ void polynomial(const float *x, float *y) {
    const float at = x[threadIdx.x];
    y[threadIdx.x] = (coefficients[2] * at + coefficients[1]) * at + coefficients[0];
    if (threadIdx.x == 0) calls++;
}
