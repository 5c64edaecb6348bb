#include <cuda_fp16.h>

// Every kernel takes one element a thread.
__device__ inline int element() { return blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void scale(const float *in, float *out, float factor, int count) {
    if (element() < count) out[element()] = factor * in[element()];
}

extern "C" __global__ void add(const float *in, float *total, float factor, int count) {
    if (element() < count) total[element()] += factor * in[element()];
}

// Hooks: a gradient is scaled up to travel as f16, and scaled back.
extern "C" __global__ void pack(const float *bucket, __half *wire, const float *gain, int count) {
    if (element() < count) wire[element()] = __float2half(bucket[element()] * *gain);
}

extern "C" __global__ void unpack(const __half *wire, float *bucket, const float *gain, int count) {
    if (element() < count) bucket[element()] = __half2float(wire[element()]) / *gain;
}

// Before the reduction, this gives another result than after it.
extern "C" __global__ void clamp(float *bucket, float limit, int count) {
    if (element() < count) bucket[element()] = fminf(bucket[element()], limit);
}
