#include "tests/fuzz/coverage.h"

#include <string.h>

// These run for every branch, and the sanitizers' checks would double the time of a run.
#define HOT __attribute__((no_sanitize("address", "undefined")))

enum { EDGES = 1 << 18, SITES = 1 << 12 };

static bool is_on;
static uint8_t hits[EDGES], seen[EDGES];
static uint32_t taken[EDGES], previous;
static size_t taken_count, edge_count;
static uint64_t block_count;

// The last unequal pair at each place that compares. `used` lists the places.
typedef struct {
    Comparison pairs[SITES];
    uint16_t used[SITES];
    size_t count;
} Table;

static Table tables[2];

// The same in every process, wherever the program is loaded.
HOT static inline uint32_t hash(const void *code) {
    return (uint32_t)(((uintptr_t)code - (uintptr_t)hits) * UINT64_C(0x9e3779b97f4a7c15) >> 40);
}

HOT static inline Comparison *slot(Table *table, uint32_t site) {
    Comparison *pair = &table->pairs[site % SITES];
    if (!pair->sizes[0]) table->used[table->count++] = site % SITES;
    return pair;
}

HOT static inline void note_numbers(uint32_t site, uint64_t a, uint64_t b, uint8_t size) {
    if (!is_on || a == b) return;
    Comparison *pair = slot(&tables[false], site);
    __builtin_memcpy(pair->bytes[0], &a, sizeof a);
    __builtin_memcpy(pair->bytes[1], &b, sizeof b);
    pair->sizes[0] = pair->sizes[1] = size;
}

HOT static void note_strings(const char *a, const char *b, size_t limit, bool ends_at_zero) {
    if (!is_on || !limit || (ends_at_zero && !(*a && *b))) return;
    // By content: one call in a loop goes through a whole list of keywords.
    Comparison made = {0};
    uint32_t site = 0;
    for (int side = 0; side < 2; side++) {
        const char *text = side ? b : a;
        uint8_t size = 0;
        for (; size < limit && size < OPERAND_BYTES_MAX && (text[size] || !ends_at_zero); size++)
            site = site * 31 + (made.bytes[side][size] = (uint8_t)text[size]);
        made.sizes[side] = size;
    }
    *slot(&tables[true], site) = made;
}

// NOLINTBEGIN(bugprone-reserved-identifier,misc-use-internal-linkage): the compiler calls these.
#define HOOK(name, ...)                                                                            \
    void name(__VA_ARGS__);                                                                        \
    HOT void name(__VA_ARGS__)
#define CALLER hash(__builtin_return_address(0))
#define COMPARES(size, type)                                                                       \
    HOOK(__sanitizer_cov_trace_cmp##size, type a, type b) { note_numbers(CALLER, a, b, size); }    \
    HOOK(__sanitizer_cov_trace_const_cmp##size, type a, type b) {                                  \
        note_numbers(CALLER, a, b, size);                                                          \
    }

HOOK(__sanitizer_cov_trace_pc, void) {
    if (!is_on) return;
    const uint32_t here = CALLER, edge = (here ^ previous) % EDGES;
    previous = here >> 1;
    block_count++;
    if (!hits[edge]) taken[taken_count++] = edge;
    hits[edge] += hits[edge] < UINT8_MAX;
}

COMPARES(1, uint8_t)
COMPARES(2, uint16_t)
COMPARES(4, uint32_t)
COMPARES(8, uint64_t)
HOOK(__sanitizer_cov_trace_cmpf, float a, float b) { (void)a, (void)b; }
HOOK(__sanitizer_cov_trace_cmpd, double a, double b) { (void)a, (void)b; }

// `cases` are their count, their width in bits, and then their values.
HOOK(__sanitizer_cov_trace_switch, uint64_t value, void *table) {
    const uint64_t *cases = table;
    if (cases[0])
        note_numbers(CALLER, value, cases[2 + block_count % cases[0]], (uint8_t)(cases[1] / 8));
}

HOOK(__sanitizer_weak_hook_strcmp, void *caller, const char *a, const char *b, int order) {
    if (caller && order) note_strings(a, b, SIZE_MAX, true);
}

HOOK(__sanitizer_weak_hook_strncmp, void *caller, const char *a, const char *b, size_t size,
     int order) {
    if (caller && order) note_strings(a, b, size, true);
}

HOOK(__sanitizer_weak_hook_memcmp, void *caller, const void *a, const void *b, size_t size,
     int order) {
    if (caller && order) note_strings(a, b, size, false);
}
// NOLINTEND(bugprone-reserved-identifier,misc-use-internal-linkage)

void coverage_start(void) {
    taken_count = block_count = previous = 0;
    is_on = true;
}

HOT bool coverage_stop(uint64_t *blocks) {
    bool is_new = false;
    is_on = false;
    for (size_t i = 0; i < taken_count; i++) {
        const uint32_t edge = taken[i];
        const uint8_t power = (uint8_t)(1 << (31 - __builtin_clz(hits[edge])));
        edge_count += !seen[edge];
        is_new |= !(seen[edge] & power);
        seen[edge] |= power;
        hits[edge] = 0;
    }
    *blocks = block_count;
    return is_new;
}

size_t coverage_edges(void) { return edge_count; }

const Comparison *coverage_comparison(uint64_t random, bool of_strings) {
    const Table *table = &tables[of_strings];
    return table->count ? &table->pairs[table->used[random % table->count]] : NULL;
}
