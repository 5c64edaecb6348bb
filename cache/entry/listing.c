#include "cache/entry/listing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

enum { CLOCK_DIFFERENCE_MAX = 15 * 60 };

bool listed_is_pinned(const ListedEntry *item, const Pinned *pinned) {
    if (digest_map_find(&pinned->keys, item->key)) return true;
    return item->name &&
           (pinned->everything ||
            digest_map_find(&pinned->programs, digest_of(bytes_of_string(item->name))));
}

bool time_is_in_future(double time, double now) { return time > now + CLOCK_DIFFERENCE_MAX; }

static double age_of(const ListedEntry *item, double now) {
    const bool is_misdated = time_is_in_future(item->time, now);
    return fmax(now - (is_misdated && item->changed ? item->changed : item->time), 0);
}

static int most_wanted_first(const void *left, const void *right, void *context) {
    const ListedEntry *a = left, *b = right;
    const double now = *(const double *)context;
    if (a->pinned != b->pinned) return a->pinned ? -1 : 1;
    if (time_is_in_future(a->time, now) != time_is_in_future(b->time, now))
        return a->time < b->time ? -1 : 1;
    if (a->time != b->time) return a->time > b->time ? -1 : 1;
    return memcmp(a->key.bytes, b->key.bytes, sizeof a->key);
}

// The room that a value takes in LMDB: whole pages if it is large, else a share of a half-full one.
static uint64_t room_for(uint64_t size) {
    enum { PAGE = 4096, OVERHEAD = 64 };
    return size > PAGE / 2 - OVERHEAD ? (size + OVERHEAD + PAGE - 1) / PAGE * PAGE + OVERHEAD
                                      : 2 * (size + OVERHEAD);
}

static Status added_cost(DigestMap *counted, const ListedEntry *item, uint64_t *cost) {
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

Status listing_choose(Pool *pool, Listing *listing, const Pinned *pinned, Limits limits,
                      uint64_t *kept_bytes) {
    for (size_t i = 0; i < listing->count; i++)
        listing->items[i].pinned = listed_is_pinned(&listing->items[i], pinned);
    double now = clock_wall();
    if (listing->count)
        qsort_r(listing->items, listing->count, sizeof(ListedEntry), most_wanted_first, &now);
    DigestMap counted = {.pool = pool};
    bool full = false;
    *kept_bytes = 0;
    for (size_t i = 0; i < listing->count; i++) {
        ListedEntry *item = &listing->items[i];
        uint64_t cost;
        TRY(added_cost(&counted, item, &cost));
        full |= *kept_bytes + cost > limits.max_size;
        item->to_remove = !item->pinned && (full || age_of(item, now) >= limits.max_age);
        if (!item->to_remove) *kept_bytes += cost;
    }
    return STATUS_OK;
}
