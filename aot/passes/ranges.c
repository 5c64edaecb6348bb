#include "aot/passes/ranges.h"

#include <stdlib.h>

typedef struct {
    uint32_t resource;
    uint64_t at, *source;
} Cut;

static int in_order(const void *left, const void *right) {
    const Cut *a = left, *b = right;
    if (a->resource != b->resource) return a->resource < b->resource ? -1 : 1;
    return (a->at > b->at) - (a->at < b->at);
}

Status ranges_cut(Pool *pool, Range *ranges, size_t count, size_t *piece_count) {
    Cut *cuts;
    NEW(pool, cuts, 2 * count);
    for (size_t i = 0; i < count; i++) {
        cuts[2 * i] = (Cut){ranges[i].resource, ranges[i].first, &ranges[i].first};
        cuts[2 * i + 1] = (Cut){ranges[i].resource, ranges[i].end, &ranges[i].end};
    }
    qsort(cuts, 2 * count, sizeof *cuts, in_order);
    *piece_count = 0;
    for (size_t i = 0; i < 2 * count; i++) {
        *piece_count +=
            i && cuts[i - 1].resource == cuts[i].resource && cuts[i - 1].at != cuts[i].at;
        *cuts[i].source = *piece_count;
    }
    return STATUS_OK;
}
