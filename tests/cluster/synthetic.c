#include "tests/cluster/synthetic.h"

#include <string.h>

typedef struct {
    uint32_t number, variant;
} Label;

const char *synthetic_name(uint32_t number) {
    static const char *const names[] = {"p0", "p1", "p2"};
    return names[number % LENGTH(names)];
}

Status synthetic_key(Pool *pool, uint32_t number, Key *key) {
    Field field = {FIELD_DIM, "number", value_int(number)};
    const Identity identity = {
        .name = synthetic_name(number), .target = {.sm = 90}, .fields = &field, .field_count = 1};
    return key_make(pool, &identity, key);
}

// Every other variant has the same size, so that a host can't tell them apart by that.
static Status make_body(Pool *pool, Label label, Bytes *body) {
    const size_t count = 100 + label.number * 977 % 8000 + label.variant % 2 * 1024;
    uint64_t *words, state = (uint64_t)label.number << 32 | label.variant;
    NEW(pool, words, count);
    for (size_t i = 0; i < count; i++)
        words[i] = state = state * 6364136223846793005U + 1442695040888963407U;
    *body = (Bytes){(const uint8_t *)words, count * sizeof *words};
    return STATUS_OK;
}

Status synthetic_make(Pool *pool, uint32_t number, uint32_t variant, Hit *hit) {
    const Label label = {number, variant};
    Key key;
    TRY(synthetic_key(pool, number, &key));
    NEW(pool, hit->parts, 2);
    hit->parts[0].size = sizeof label;
    NEED(hit->parts[0].data = pool_copy(pool, &label, sizeof label));
    TRY(make_body(pool, label, &hit->parts[1]));
    return entry_pack(pool, key, hit->parts, 2, &hit->entry);
}

bool synthetic_check(const Hit *hit, uint32_t number, uint32_t *variant) {
    Label label;
    if (hit->entry.part_count != 2 || hit->parts[0].size != sizeof label) return false;
    memcpy(&label, hit->parts[0].data, sizeof label);
    *variant = label.variant;
    Pool pool = {0};
    Bytes body;
    const bool is_right = label.number == number && make_body(&pool, label, &body) == STATUS_OK &&
                          bytes_equal(body, hit->parts[1]);
    pool_free(&pool);
    return is_right;
}

Status synthetic_find(Cache *cache, Pool *pool, uint32_t number, Hit *hit) {
    Key key;
    TRY(synthetic_key(pool, number, &key));
    const Query query = {.name = synthetic_name(number), .keys = &key.digest, .key_count = 1};
    return cache_find(cache, pool, &query, hit);
}
