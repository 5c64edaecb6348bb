// What a tier holds, and the choice of what a collection removes from it.
#ifndef CACHE_LISTING_H
#define CACHE_LISTING_H

#include "base/digest_map.h"
#include "cache/entry.h"

typedef struct {
    Digest key;
    const char *name; // of the program; NULL for a compiler's result, or if it can't be read
    double time;      // last used (local), or last published (shared), since 1970
    uint64_t stored_bytes;
    const Entry *entry; // a local one's record, without its parts, if it can be read
    bool pinned, doomed;
} Listed;

typedef struct {
    Listed *items;
    size_t count;
} Listing;

typedef struct {
    uint64_t max_size; // UINT64_MAX for no limit
    double max_age;    // INFINITY for no limit
} Limits;

// Marks as pinned what `pins` has, then dooms the oldest of the rest until the limits hold.
// A part that several entries share counts once. `kept_bytes` is the size of what stays.
Status listing_choose(Pool *pool, Listing *listing, const DigestMap *pins, Limits limits,
                      uint64_t *kept_bytes);

#endif
