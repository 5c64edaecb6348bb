// Stands in for kernels/ptx.cuh. The layouts are those of the PTX manual's sections on ldmatrix and
// on the fragments of mma.m16n8k16.
#pragma once
#include "threads.h"

inline unsigned pack(float low, float high) {
    const auto narrow = [](float value) {
        const unsigned bits = __builtin_bit_cast(unsigned, value);
        return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return narrow(low) | narrow(high) << 16;
}

inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_inverse(float x) { return 1 / x; }
inline void forget(uint4 &) {}

namespace cpu {

struct Copy {
    void *to;
    const void *from;
    int bytes;
};
inline std::vector<Copy> copies[1024];

inline void check_alignment(const void *pointer, int bytes) {
    if (reinterpret_cast<std::size_t>(pointer) % bytes) fail("a misaligned address");
}

} // namespace cpu

// A copy may land at any time before the wait, so until then its target holds NaN.
template <int Bytes> void start_copy(void *to, const void *from, bool exists) {
    cpu::check_alignment(to, Bytes);
    cpu::check_alignment(from, Bytes);
    std::memset(to, 0xff, Bytes);
    cpu::copies[threadIdx.x].push_back({to, exists ? from : nullptr, Bytes});
}

inline void finish_copies() {
    static const char zeros[16] = {};
    for (const cpu::Copy &copy : cpu::copies[threadIdx.x])
        std::memcpy(copy.to, copy.from ? copy.from : zeros, copy.bytes);
    cpu::copies[threadIdx.x].clear();
}

template <bool Transposed> void load_matrices(unsigned (&to)[4], const void *row) {
    struct Row {
        unsigned short at[8];
    };
    cpu::check_alignment(row, 16);
    const Row *rows = cpu::from_lanes(*static_cast<const Row *>(row));
    const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int m = 0; m < 4; m++) {
        const Row *matrix = rows + 8 * m;
        to[m] = Transposed ? matrix[pair].at[group] | unsigned(matrix[pair + 1].at[group]) << 16
                           : matrix[group].at[pair] | unsigned(matrix[group].at[pair + 1]) << 16;
    }
}

inline void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Fragments {
        unsigned a[4], b[2];
    };
    const Fragments *lanes = cpu::from_lanes(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    for (int i = 0; i < 4; i++) {
        const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k += 2) {
            const unsigned u = lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2];
            const unsigned v = lanes[column * 4 + k % 8 / 2].b[k / 8];
            c[i] += __uint_as_float(u << 16) * __uint_as_float(v << 16) +
                    __uint_as_float(u & 0xffff0000) * __uint_as_float(v & 0xffff0000);
        }
    }
}
