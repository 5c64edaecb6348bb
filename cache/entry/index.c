#include "cache/entry/index.h"

#include <stdlib.h>
#include <string.h>

Status index_place(Pool *pool, const Entry *entry, Digest *coarse, IndexItem *item) {
    ReadDigests reads;
    if (!identity_reads(&entry->identity, &reads)) return STATUS_MISS;
    *item = (IndexItem){.list = reads.list, .key = entry->key.digest};
    return key_coarse(pool, &entry->identity, coarse);
}

bool index_has(const Index *index, IndexItem item) {
    for (size_t i = 0; i < index->count; i++)
        if (digest_equal(index->items[i].key, item.key) &&
            digest_equal(index->items[i].list, item.list))
            return true;
    return false;
}

static int latest_first(const void *left, const void *right) {
    const IndexItem *a = left, *b = right;
    if (a->time != b->time) return a->time > b->time ? -1 : 1;
    return memcmp(&a->key, &b->key, sizeof a->key);
}

void index_sort(Index *index) {
    if (index->count) qsort(index->items, index->count, sizeof *index->items, latest_first);
}
