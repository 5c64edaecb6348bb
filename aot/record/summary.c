#include "aot/record/summary.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

enum { SIGN_OFFSETS = 4096 };

static double signs[SIGN_OFFSETS + SUMMARY_BUCKETS];

static uint64_t scramble(uint64_t number) {
    uint64_t bits;
    const Digest digest = digest_of((Bytes){(const uint8_t *)&number, sizeof number});
    memcpy(&bits, digest.bytes, sizeof bits);
    return bits;
}

static void make_signs(void) {
    for (size_t i = 0; i < LENGTH(signs); i++) signs[i] = scramble(~i) & 1 ? 1 : -1;
}

static double from_half(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                       : ldexp(exponent ? fraction + 1024 : fraction,
                                               exponent ? exponent - 25 : -24);
    return bits >> 15 ? -size : size;
}

typedef union {
    uint8_t bytes[8 * SUMMARY_BUCKETS];
    uint16_t halves[SUMMARY_BUCKETS];
    uint32_t words[SUMMARY_BUCKETS];
    uint64_t longs[SUMMARY_BUCKETS];
    float singles[SUMMARY_BUCKETS];
    double doubles[SUMMARY_BUCKETS];
} Values;

// The loops over a block have a fixed length, so that the compiler vectorises them.
static void to_doubles(Type type, const Values *restrict from, Values *restrict to) {
    if (type == TYPE_F32)
        for (size_t i = 0; i < SUMMARY_BUCKETS; i++) to->doubles[i] = from->singles[i];
    else if (type == TYPE_F64)
        *to = *from;
    else if (type == TYPE_F16)
        for (size_t i = 0; i < SUMMARY_BUCKETS; i++) to->doubles[i] = from_half(from->halves[i]);
    else if (type == TYPE_BF16)
        for (size_t i = 0; i < SUMMARY_BUCKETS; i++) {
            const union {
                uint32_t word;
                float single;
            } wide = {(uint32_t)from->halves[i] << 16};
            to->doubles[i] = wide.single;
        }
    else
        for (size_t i = 0; i < SUMMARY_BUCKETS; i++) {
            int64_t integer = 0;
            memcpy(&integer, from->bytes + type_size(type) * i, type_size(type));
            to->doubles[i] = (double)integer;
        }
}

static void take_out_non_finite(Summary *summary, Values *block) {
    // An exponent of all ones carries into the top bit.
    uint64_t carries = 0;
    for (size_t i = 0; i < SUMMARY_BUCKETS; i++)
        carries |= (block->longs[i] & UINT64_C(0x7ff) << 52) + (UINT64_C(1) << 52);
    for (size_t i = 0; carries >> 63 && i < SUMMARY_BUCKETS; i++) {
        const double value = block->doubles[i];
        if (isfinite(value)) continue;
        const uint64_t kind = isnan(value) ? 2 : value < 0;
        summary->non_finite += scramble(4 * (summary->blocks * SUMMARY_BUCKETS + i) + kind);
        summary->has_nans |= isnan(value) != 0;
        block->doubles[i] = 0;
    }
}

// Each block is turned, or a difference in one column of a matrix would all fall in one bucket,
// and flipped, or the table's slight excess of one sign would add up.
static void add_block(Summary *summary, const double *restrict block) {
    const uint64_t choice = scramble(summary->blocks++);
    double *restrict sums = summary->sums + choice % SUMMARY_BUCKETS;
    const double *sign = signs + choice / SUMMARY_BUCKETS % SIGN_OFFSETS;
    const double flip = choice >> 63 ? -1 : 1;
    for (size_t i = 0; i < SUMMARY_BUCKETS; i++) sums[i] += flip * sign[i] * block[i];
}

void summary_add(Summary *summary, Type type, Bytes values) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_signs);
    const Digest chain[] = {summary->digest, digest_of(values)};
    summary->digest = digest_of((Bytes){(const uint8_t *)chain, sizeof chain});
    // A complex number counts as two real ones.
    type = type == TYPE_C64 ? TYPE_F32 : type == TYPE_C128 ? TYPE_F64 : type;
    const size_t block_bytes = (size_t)SUMMARY_BUCKETS * type_size(type);
    Values raw, block;
    for (size_t at = 0; at < values.size; at += block_bytes) {
        const size_t size = values.size - at < block_bytes ? values.size - at : block_bytes;
        memcpy(raw.bytes, values.data + at, size);
        memset(raw.bytes + size, 0, block_bytes - size);
        to_doubles(type, &raw, &block);
        take_out_non_finite(summary, &block);
        add_block(summary, block.doubles);
    }
}

static double bucket(const Summary *summary, size_t index) {
    return summary->sums[index] + summary->sums[index + SUMMARY_BUCKETS];
}

double summary_distance(const Summary *a, const Summary *b) {
    if (digest_equal(a->digest, b->digest)) return 0;
    double sum = 0;
    for (size_t i = 0; i < SUMMARY_BUCKETS; i++) sum += pow(bucket(a, i) - bucket(b, i), 2);
    return a->non_finite == b->non_finite && isfinite(sum) ? fmax(sqrt(sum), 1e-300) : INFINITY;
}

double summary_norm(const Summary *summary) {
    double sum = 0;
    for (size_t i = 0; i < SUMMARY_BUCKETS; i++) sum += pow(bucket(summary, i), 2);
    return sqrt(sum);
}
