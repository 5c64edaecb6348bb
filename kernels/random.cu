// Random weights from Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
//
// Element i takes word i % 4 of the output for the key `seed` and the counter (i / 4, stream, 0),
// where i / 4 fills two words. Changing that changes every run that starts from a seed.
#include "values.cuh"

__device__ inline uint4 philox(uint4 counter, u64 seed) {
    unsigned key0 = unsigned(seed), key1 = unsigned(seed >> 32);
    for (int round = 0; round < 10; round++) {
        const u64 a = u64(counter.x) * 0xd2511f53u, b = u64(counter.z) * 0xcd9e8d57u;
        counter = {unsigned(b >> 32) ^ counter.y ^ key0, unsigned(b),
                   unsigned(a >> 32) ^ counter.w ^ key1, unsigned(a)};
        key0 += 0x9e3779b9u;
        key1 += 0xbb67ae85u;
    }
    return counter;
}

// From 0 up to, but not including, 1.
__device__ inline float unit(unsigned bits) { return (bits >> 8) * (1.0f / (1 << 24)); }

// `shape` turns four uniform numbers into four of the wanted distribution.
template <class Shape>
__device__ inline void fill(f32 *x, bf16 *copy, u64 seed, unsigned stream, i64 count, Shape shape) {
    for_each_piece<4>(count, [=](Piece<4> piece) {
        const u64 group = piece.start / 4;
        const uint4 bits = philox({unsigned(group), unsigned(group >> 32), stream, 0}, seed);
        Values<4> four = {{unit(bits.x), unit(bits.y), unit(bits.z), unit(bits.w)}};
        shape(four);
        piece.store(x, four);
        if (copy) piece.store(copy, four);
    });
}

/* contract
kernel: fill_uniform(out x, out copy?, in seed, stream, count, low, high)
sizes: {x: count, copy: count, seed: 1}
grid: ceil_div(count, 1024)
block: 256
free: grid_x, block_x
*/
__global__ void __launch_bounds__(256)
    fill_uniform(f32 *x, bf16 *copy, const u64 *seed, unsigned stream, i64 count, float low,
                 float high) {
    fill(x, copy, *seed, stream, count, [=](Values<4> &four) {
        for (int i = 0; i < 4; i++) four[i] = low + (high - low) * four[i];
    });
}

/* contract
kernel: fill_normal(out x, out copy?, in seed, stream, count, mean, deviation)
sizes: {x: count, copy: count, seed: 1}
grid: ceil_div(count, 1024)
block: 256
free: grid_x, block_x
*/
// By the Box-Muller transform of each pair.
__global__ void __launch_bounds__(256)
    fill_normal(f32 *x, bf16 *copy, const u64 *seed, unsigned stream, i64 count, float mean,
                float deviation) {
    fill(x, copy, *seed, stream, count, [=](Values<4> &four) {
        for (int i = 0; i < 4; i += 2) {
            const float radius = deviation * sqrtf(-2 * logf(1 - four[i]));
            float sine, cosine;
            sincospif(2 * four[i + 1], &sine, &cosine);
            four[i] = mean + radius * cosine;
            four[i + 1] = mean + radius * sine;
        }
    });
}
