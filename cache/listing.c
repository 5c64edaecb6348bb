#include "cache/listing.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

static int most_wanted_first(const void *left, const void *right) {
    const Listed *a = left, *b = right;
    if (a->pinned != b->pinned) return a->pinned ? -1 : 1;
    if (a->time != b->time) return a->time > b->time ? -1 : 1;
    return memcmp(a->key.bytes, b->key.bytes, sizeof a->key);
}

// The room that a value takes in LMDB: whole pages if it is large, else a share of a half-full one.
static uint64_t room_for(uint64_t size) {
    enum { PAGE = 4096, OVERHEAD = 64 };
    return size > PAGE / 2 - OVERHEAD ? (size + OVERHEAD + PAGE - 1) / PAGE * PAGE + OVERHEAD
                                      : 2 * (size + OVERHEAD);
}

static Status added_cost(DigestMap *counted, const Listed *item, uint64_t *cost) {
    *cost = item->stored_bytes;
    if (!item->entry) return STATUS_OK;
    *cost = room_for(item->entry->record.size) + room_for(sizeof(Signature));
    for (size_t i = 0; i < item->entry->part_count; i++) {
        const Part *part = &item->entry->parts[i];
        if (!digest_map_find(counted, part->address)) *cost += room_for(part->stored_size);
        TRY(digest_map_put(counted, part->address, 0));
    }
    return STATUS_OK;
}

Status listing_choose(Pool *pool, Listing *listing, const DigestMap *pins, Limits limits,
                      uint64_t *kept_bytes) {
    for (size_t i = 0; i < listing->count; i++)
        listing->items[i].pinned = digest_map_find(pins, listing->items[i].key);
    if (listing->count) qsort(listing->items, listing->count, sizeof(Listed), most_wanted_first);
    DigestMap counted = {.pool = pool};
    const double now = clock_wall();
    bool full = false;
    *kept_bytes = 0;
    for (size_t i = 0; i < listing->count; i++) {
        Listed *item = &listing->items[i];
        uint64_t cost;
        TRY(added_cost(&counted, item, &cost));
        full |= *kept_bytes + cost > limits.max_size;
        item->doomed = !item->pinned && (full || now - item->time > limits.max_age);
        if (!item->doomed) *kept_bytes += cost;
    }
    return STATUS_OK;
}
