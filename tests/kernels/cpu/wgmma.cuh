// Stands in for kernels/wgmma.cuh. A product is added only when its batch is waited for.
#pragma once
#include "ptx.cuh"

namespace cpu {

struct Product {
    float *to, value;
    int batch;
};
inline std::vector<Product> products[1024];
inline int batches[1024];

} // namespace cpu

inline void publish_shared() {}
template <class T> void pin(T &) {}
inline unsigned unknown_zero() { return 0; }
inline void begin_batch() {}
inline void end_batch() { cpu::batches[threadIdx.x]++; }

template <int Pending> void finish_batches() {
    auto &products = cpu::products[threadIdx.x];
    auto next = products.begin();
    for (; next != products.end() && next->batch < cpu::batches[threadIdx.x] - Pending; ++next)
        *next->to += next->value;
    products.erase(products.begin(), next);
}

template <bool Transposed, int Tiles>
void start_mma(float (&c)[Tiles][4], const unsigned (&a)[4], const void *b, int offset, bool adds) {
    struct Fragment {
        unsigned short at[4][2];
    };
    // The four warps must all come here, though the hardware wouldn't wait for them.
    __syncthreads();
    const Fragment *lanes = cpu::from_lanes(__builtin_bit_cast(Fragment, a));
    for (int i = 0; i < 4 * Tiles; i++) {
        const int row = threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
        const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        if (!adds) c[i / 4][i % 4] = 0;
        float sum = 0;
        for (int k = 0; k < 16; k++) {
            std::size_t address = reinterpret_cast<std::size_t>(b) + offset;
            address += Transposed ? 128 * k + 2 * column : 128 * column + 2 * k;
            address ^= (address >> 7 & 7) << 4;
            const unsigned u = lanes[row % 8 * 4 + k % 8 / 2].at[row / 8 + k / 8 * 2][k % 2];
            const unsigned v = *reinterpret_cast<const unsigned short *>(address);
            sum += __uint_as_float(u << 16) * __uint_as_float(v << 16);
        }
        cpu::products[threadIdx.x].push_back({&c[i / 4][i % 4], sum, cpu::batches[threadIdx.x]});
    }
}
