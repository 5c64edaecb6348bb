// Rounds gradients to bf16 for their way through the network, and widens them again.
//
// Each thread takes four elements, and both tensors are aligned to 16 bytes. Not using cuda_bf16.h
// saves hashing it in every build.

constexpr int per_thread = 4;

struct bf16 {
    unsigned short bits;
};

// To the nearest, ties to even; a NaN stays one.
__device__ unsigned short narrow(float value) {
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ float widen(unsigned short bits) { return __uint_as_float(unsigned(bits) << 16); }

__device__ size_t first_element() {
    return (size_t(blockIdx.x) * blockDim.x + threadIdx.x) * per_thread;
}

/* contract
kernel: to_bf16(in x, out copy, count)
sizes: {x: count, copy: count}
grid: ceil_div(count, 4 * block_x)
block: 256
free: grid_x, block_x
require: grid_x * block_x * 4 >= count
*/
extern "C" __global__ void to_bf16(const float *from, bf16 *to, size_t count) {
    size_t i = first_element();
    if (i + per_thread <= count) {
        const float4 in = *reinterpret_cast<const float4 *>(from + i);
        *reinterpret_cast<ushort4 *>(to + i) =
            {narrow(in.x), narrow(in.y), narrow(in.z), narrow(in.w)};
    } else {
        for (; i < count; i++) to[i].bits = narrow(from[i]);
    }
}

/* contract
kernel: from_bf16(in copy, out x, count)
sizes: {x: count, copy: count}
grid: ceil_div(count, 4 * block_x)
block: 256
free: grid_x, block_x
require: grid_x * block_x * 4 >= count
*/
extern "C" __global__ void from_bf16(const bf16 *from, float *to, size_t count) {
    size_t i = first_element();
    if (i + per_thread <= count) {
        const ushort4 in = *reinterpret_cast<const ushort4 *>(from + i);
        *reinterpret_cast<float4 *>(to + i) = {widen(in.x), widen(in.y), widen(in.z), widen(in.w)};
    } else {
        for (; i < count; i++) to[i] = widen(from[i].bits);
    }
}
