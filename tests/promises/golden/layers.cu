extern "C" __global__ void scale(const float *x, float *y, float factor, int length) {
    if (threadIdx.x < length) y[threadIdx.x] += factor * x[threadIdx.x];
}
