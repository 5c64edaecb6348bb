// A hash table from digests to indexes, for finding equal things in linear time.
#ifndef BASE_DIGEST_MAP_H
#define BASE_DIGEST_MAP_H

#include "base/digest.h"

// Start one with `{.pool = pool}`.
typedef struct {
    Pool *pool;
    struct DigestSlot *slots;
    size_t count, capacity;
} DigestMap;

// Returns the value, which may be changed until the next put, or NULL.
size_t *digest_map_find(const DigestMap *map, Digest key);
Status digest_map_put(DigestMap *map, Digest key, size_t value);

#endif
