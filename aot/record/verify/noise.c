#include "aot/record/verify/noise.h"

#include <math.h>
#include <string.h>

enum { SPREAD = 16 };

// The widths of a number's fields, after its sign.
typedef struct {
    int exponent, fraction;
} Format;

static const Format formats[TYPE_COUNT] = {
    [TYPE_F16] = {5, 10},  [TYPE_BF16] = {8, 7}, [TYPE_F32] = {8, 23},
    [TYPE_F64] = {11, 52}, [TYPE_C64] = {8, 23}, [TYPE_C128] = {11, 52},
};

bool noise_has_type(Type type) { return formats[type].exponent != 0; }

// SplitMix64.
static uint64_t draw(uint64_t *state) {
    uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

void noise_fill(uint8_t *to, size_t bytes, Type type, double size, uint64_t seed) {
    const Format format = formats[type];
    const int width = 1 + format.exponent + format.fraction, bias = (1 << format.exponent) / 2 - 1;
    // The exponents stop short of `end`. They spread less where the type has few below that.
    const int wanted = bias + ilogb(size) + 2, end = wanted < 1          ? 1
                                                     : wanted > 2 * bias ? 2 * bias
                                                                         : wanted;
    uint64_t spread = SPREAD;
    while (spread > (uint64_t)end) spread /= 2;
    const uint64_t lowest = (uint64_t)end - spread;
    // Each number in a word keeps its random sign and fraction, and adds a few bits to `lowest`.
    uint64_t kept = 0, added = 0;
    for (int at = 0; at < 64; at += width) {
        kept |= (UINT64_C(1) << (width - 1) | ((spread << format.fraction) - 1)) << at;
        added |= lowest << format.fraction << at;
    }
    uint64_t state = draw(&seed), word;
    for (; bytes >= sizeof word; to += sizeof word, bytes -= sizeof word) {
        word = (draw(&state) & kept) + added;
        memcpy(to, &word, sizeof word);
    }
    word = (draw(&state) & kept) + added;
    memcpy(to, &word, bytes);
}
