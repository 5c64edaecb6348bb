#include "aot/record/verify/summary.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

enum { SIGN_OFFSETS = 4096 };

// These count powers of two. Elements are huge if they are HUGE_GAP above all the others, or
// HUGE_SPREAD above the median. ONE is the exponent of 1.0.
enum { HUGE_GAP = 7, HUGE_SPREAD = 10, ONE = 1023, NON_FINITE = 2047 };
// Fewer elements than this, far below the rest, are the tail that any tensor has.
enum { STRAYS = 8 };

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

// The loops over a chunk have a fixed length, so that the compiler vectorises them.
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

static void take_out_non_finite(Summary *summary, Values *chunk) {
    // An exponent of all ones carries into the top bit.
    uint64_t carries = 0;
    for (size_t i = 0; i < SUMMARY_BUCKETS; i++)
        carries |= (chunk->longs[i] & UINT64_C(0x7ff) << 52) + (UINT64_C(1) << 52);
    for (size_t i = 0; carries >> 63 && i < SUMMARY_BUCKETS; i++) {
        const double value = chunk->doubles[i];
        if (isfinite(value)) continue;
        const uint64_t kind = isnan(value) ? 2 : value < 0;
        summary->non_finite += scramble(4 * (summary->chunks * SUMMARY_BUCKETS + i) + kind);
        summary->has_nans |= isnan(value) != 0;
        chunk->doubles[i] = 0;
    }
}

// Reads the chunk that starts at byte `at`, padded with zeros. Returns the count of its elements.
static size_t read_chunk(Type type, Bytes values, size_t at, Values *chunk) {
    const size_t whole = (size_t)SUMMARY_BUCKETS * type_size(type),
                 size = values.size - at < whole ? values.size - at : whole;
    Values raw;
    memcpy(raw.bytes, values.data + at, size);
    memset(raw.bytes + size, 0, whole - size);
    to_doubles(type, &raw, chunk);
    return size / type_size(type);
}

// A complex number counts as two real ones.
static Type real_type(Type type) {
    return type == TYPE_C64 ? TYPE_F32 : type == TYPE_C128 ? TYPE_F64 : type;
}

void histogram_add(Histogram *histogram, Type type, Bytes values) {
    type = real_type(type);
    Values chunk;
    for (size_t at = 0; at < values.size; at += (size_t)SUMMARY_BUCKETS * type_size(type)) {
        const size_t count = read_chunk(type, values, at, &chunk);
        for (size_t i = 0; i < count; i++) histogram->counts[chunk.longs[i] >> 52 & NON_FINITE]++;
    }
}

// Of the elements with exponents from 1 to *top, leaves the huge ones out, and lowers *top to the
// highest of the rest. Returns the limit between them, or 0 if none is huge.
static double next_limit(const uint64_t *counts, int *top) {
    uint64_t total = 0, below = 0;
    int median = 0, above = 0;
    for (int exponent = 1; exponent <= *top; exponent++) total += counts[exponent];
    while (2 * below < total) below += counts[++median];
    below = total;
    for (int exponent = *top; exponent > 0; below -= counts[exponent--]) {
        if (!counts[exponent]) continue;
        const bool is_rest = below >= STRAYS || 2 * below >= total || above >= ONE + HUGE_SPREAD;
        const bool has_gap = above - exponent >= HUGE_GAP && is_rest;
        if (has_gap || (above > median + HUGE_SPREAD && exponent <= median + HUGE_SPREAD)) {
            *top = exponent;
            return ldexp(1, (has_gap ? above - 3 : exponent + 1) - ONE);
        }
        above = exponent;
    }
    return 0;
}

TierLimits histogram_limits(const Histogram *histogram) {
    Histogram counted = *histogram;
    int lowest = 1, top = NON_FINITE - 1;
    while (lowest < top && !counted.counts[lowest]) lowest++;
    // If all else is large, as in an additive mask, count the zeros as ordinary elements.
    if (lowest > ONE) counted.counts[ONE] = counted.counts[0];
    TierLimits limits = {{0}};
    for (size_t tier = 1; tier < SUMMARY_TIERS; tier++)
        limits.of_tier[tier] = next_limit(counted.counts, &top);
    return limits;
}

// Fades out the elements above the limit. With a sharp cut, rounding would move some in and out.
static void fade(double *restrict chunk, double limit) {
    for (size_t i = 0; i < SUMMARY_BUCKETS; i++) {
        const double size = fabs(chunk[i]), left = 2 * limit - size;
        const double least = size < left ? size : left;
        chunk[i] = copysign((least + fabs(least)) / 2, chunk[i]);
    }
}

// Adds a chunk to the sketch at a random rotation, so that one column of a matrix doesn't all fall
// in one bucket, and with a random sign, so that the table's slight bias doesn't add up. `turned`
// has room for a chunk at any turn, and its second half is folded onto its first at the end.
static void add_chunk(double *restrict turned, uint64_t choice, const double *restrict chunk) {
    double *restrict sums = turned + choice % SUMMARY_BUCKETS;
    const double *sign = signs + choice / SUMMARY_BUCKETS % SIGN_OFFSETS;
    const double flip = choice >> 63 ? -1 : 1;
    for (size_t i = 0; i < SUMMARY_BUCKETS; i++) sums[i] += flip * sign[i] * chunk[i];
}

Digest summary_next_digest(Digest digest, Bytes values) {
    const Digest chain[] = {digest, digest_of(values)};
    return digest_of((Bytes){(const uint8_t *)chain, sizeof chain});
}

size_t summary_tiers(const Summary *summary) {
    size_t count = 1;
    while (count < SUMMARY_TIERS && summary->limits.of_tier[count] > 0) count++;
    return count;
}

void summary_add(Summary *summary, Type type, Bytes values) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_signs);
    summary->digest = summary_next_digest(summary->digest, values);
    type = real_type(type);
    const size_t tiers = summary_tiers(summary);
    double turned[SUMMARY_TIERS][2 * SUMMARY_BUCKETS] = {{0}};
    Values chunk;
    for (size_t at = 0; at < values.size; at += (size_t)SUMMARY_BUCKETS * type_size(type)) {
        read_chunk(type, values, at, &chunk);
        take_out_non_finite(summary, &chunk);
        const uint64_t choice = scramble(summary->chunks++);
        add_chunk(turned[0], choice, chunk.doubles);
        for (size_t tier = 1; tier < tiers; tier++) {
            Values faded = chunk;
            fade(faded.doubles, summary->limits.of_tier[tier]);
            add_chunk(turned[tier], choice, faded.doubles);
        }
    }
    for (size_t tier = 0; tier < tiers; tier++)
        for (size_t i = 0; i < SUMMARY_BUCKETS; i++)
            summary->sums[tier][i] += turned[tier][i] + turned[tier][i + SUMMARY_BUCKETS];
}

double summary_distance(const Summary *a, const Summary *b, size_t tier) {
    if (digest_equal(a->digest, b->digest)) return 0;
    double sum = 0;
    for (size_t i = 0; i < SUMMARY_BUCKETS; i++) sum += pow(a->sums[tier][i] - b->sums[tier][i], 2);
    if (a->non_finite != b->non_finite || !isfinite(sum)) return INFINITY;
    return fmax(sqrt(sum), tier ? 0 : 1e-300);
}

double summary_norm(const Summary *summary, size_t tier) {
    double sum = 0;
    for (size_t i = 0; i < SUMMARY_BUCKETS; i++) sum += pow(summary->sums[tier][i], 2);
    return sqrt(sum);
}
