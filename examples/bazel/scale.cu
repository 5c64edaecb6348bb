#include <cuda_bf16.h>

__global__ void scale(__nv_bfloat16 *x, float factor, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) x[i] = __float2bfloat16(factor * __bfloat162float(x[i]));
}
