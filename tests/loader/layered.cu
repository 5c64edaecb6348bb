extern "C" __global__ void shift(const float *x, float *y, float by) {
    y[threadIdx.x] = x[threadIdx.x] + by;
}
