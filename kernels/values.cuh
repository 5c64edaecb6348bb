// Types, and how several elements at a time move between memory and f32 registers.
#pragma once
#include "ptx.cuh"

// Named as in a manifest, so that one config value can be a tensor's type and an entry's.
using f32 = float;
using i64 = long long;
using u64 = unsigned long long;
struct bf16 {
    unsigned short bits;
};

// NVRTC makes a variable of any constant outside a function, and the kernels of a module that has
// variables never run side by side. So constants here are enumerators, macros or functions.
#define LOG2_E 1.4426950408889634f

__device__ inline float not_a_number() { return __uint_as_float(0x7fc00000); }
__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }
__device__ inline float low_half(unsigned pair) { return __uint_as_float(pair << 16); }
__device__ inline float high_half(unsigned pair) { return __uint_as_float(pair & 0xffff0000); }

// A launch of the wrong shape would leave part of the result unwritten, with no other sign.
__device__ inline void require(bool condition) {
    if (!condition) __trap();
}

template <int N> struct Values {
    float at[N];

    __device__ float &operator[](int i) { return at[i]; }
    __device__ float operator[](int i) const { return at[i]; }
    __device__ void operator+=(const Values &other) {
        for (int i = 0; i < N; i++) at[i] += other[i];
    }
    __device__ void operator*=(float factor) {
        for (int i = 0; i < N; i++) at[i] *= factor;
    }
};

__device__ inline Values<8> widen(uint4 bits) {
    return {{low_half(bits.x), high_half(bits.x), low_half(bits.y), high_half(bits.y),
             low_half(bits.z), high_half(bits.z), low_half(bits.w), high_half(bits.w)}};
}

// The N elements (4 or 8) from `start` on, in whichever tensor. `start` is a multiple of N. A piece
// at a tensor's end may have fewer, and the missing ones read as zeros.
template <int N> struct Piece {
    i64 start;
    int count = N;

    __device__ Values<N> load(const f32 *tensor) const {
        const f32 *from = tensor + start;
        Values<N> v;
        if (count < N) {
            for (int i = 0; i < N; i++) v[i] = i < count ? from[i] : 0;
            return v;
        }
        for (int i = 0; i < N; i += 4) {
            const float4 four = *reinterpret_cast<const float4 *>(from + i);
            v[i] = four.x, v[i + 1] = four.y, v[i + 2] = four.z, v[i + 3] = four.w;
        }
        return v;
    }

    __device__ Values<N> load(const bf16 *tensor) const {
        const bf16 *from = tensor + start;
        if (count < N) {
            Values<N> v;
            for (int i = 0; i < N; i++) v[i] = i < count ? low_half(from[i].bits) : 0;
            return v;
        }
        if constexpr (N == 4) {
            const uint2 bits = *reinterpret_cast<const uint2 *>(from);
            return {{low_half(bits.x), high_half(bits.x), low_half(bits.y), high_half(bits.y)}};
        } else {
            return widen(*reinterpret_cast<const uint4 *>(from));
        }
    }

    __device__ void store(f32 *tensor, const Values<N> &v) const {
        f32 *to = tensor + start;
        if (count < N) {
            for (int i = 0; i < N; i++)
                if (i < count) to[i] = v[i];
        } else {
            for (int i = 0; i < N; i += 4)
                *reinterpret_cast<float4 *>(to + i) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
        }
    }

    __device__ void store(bf16 *tensor, const Values<N> &v) const {
        bf16 *to = tensor + start;
        if (count < N) {
            for (int i = 0; i < N; i++)
                if (i < count) to[i].bits = pack(v[i], 0);
        } else if constexpr (N == 4) {
            *reinterpret_cast<uint2 *>(to) = {pack(v[0], v[1]), pack(v[2], v[3])};
        } else {
            *reinterpret_cast<uint4 *>(to) = {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]),
                                              pack(v[6], v[7])};
        }
    }
};

// Shares `count` elements out over the grid. If `visit` stores nothing, `Unroll` pieces can load
// together, which a small grid needs to keep the memory busy.
template <int N, int Unroll = 1, class Visit>
__device__ inline void for_each_piece(i64 count, Visit visit) {
    const i64 stride = i64(gridDim.x) * blockDim.x * N;
    i64 start = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * N;
#pragma unroll 1
    for (; Unroll > 1 && start + (Unroll - 1) * stride + N <= count; start += Unroll * stride)
        for (int i = 0; i < Unroll; i++) visit(Piece<N>{start + i * stride});
#pragma unroll 1
    for (; start + N <= count; start += stride) visit(Piece<N>{start});
    if (start < count) visit(Piece<N>{start, int(count % N)});
}

__device__ inline float sigmoid(float x) { return fast_inverse(1 + fast_exp2(-LOG2_E * x)); }
