#include <cuda_fp16.h>

// Every type of value, at offsets that need padding.
extern "C" __global__ void values(double *out, bool flag, signed char a, long long b, unsigned short c,
                                  float d, double e, unsigned f) {
    const double seen[] = {double(flag), double(a), double(b), double(c), d, e, double(f), SCALE};
    for (int i = 0; i < 8; i++) out[i] = seen[i];
}

// Static shared memory, and more dynamic shared memory than a kernel gets without asking.
extern "C" __global__ void __launch_bounds__(256) reverse(const float *in, float *out, int count) {
    __shared__ float first[100];
    extern __shared__ float whole[];
    for (int i = threadIdx.x; i < count; i += blockDim.x) whole[i] = in[i];
    if (threadIdx.x < 100) first[threadIdx.x] = in[threadIdx.x];
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) out[i] = whole[count - 1 - i] + first[i % 100];
}

template <class T> __global__ void round_to(const float *in, float *out) {
    out[threadIdx.x] = float(T(in[threadIdx.x] / 3));
}
