#include "aot/passes/scratch.h"

#include <stdlib.h>
#include <string.h>

#include "aot/passes/lifetimes.h"

// Keeps the pass linear. Beyond it, the smallest gap is given up.
enum { GAPS_MAX = 256 };

typedef struct {
    uint64_t offset, bytes;
    Moment end; // of all that was there
} Gap;

typedef struct {
    Pool *pool;
    size_t graph_count, count;
    const uint64_t *bytes;
    Lifetime *lifetimes;
    Packing *packing;
    bool *is_placed;
    size_t *uses_left;      // for each resource, in this graph and those to come
    Gap gaps[GAPS_MAX + 1]; // in order of offset
    size_t gap_count;
} Packer;

static void remove_gap(Packer *packer, size_t index) {
    Gap *gap = &packer->gaps[index];
    memmove(gap, gap + 1, (--packer->gap_count - index) * sizeof *gap);
}

static void add_gap(Packer *packer, Gap gap) {
    Gap *gaps = packer->gaps;
    size_t index = packer->gap_count++, smallest = 0;
    for (; index && gaps[index - 1].offset > gap.offset; index--) gaps[index] = gaps[index - 1];
    gaps[index] = gap;
    if (packer->gap_count <= GAPS_MAX) return;
    for (size_t i = 0; i < packer->gap_count; i++)
        if (gaps[i].bytes < gaps[smallest].bytes) smallest = i;
    remove_gap(packer, smallest);
}

// The smallest gap that is free by `start` and that fits, or else a free one at the top, or NULL.
// Neighbours are joined only once both are free for one tensor: a gap that another branch has just
// left would otherwise spoil the older one beside it.
static Gap *find_gap(Packer *packer, const uint32_t *start, uint64_t bytes) {
    Gap *best = NULL, *last_free = NULL;
    size_t kept = 0;
    bool is_free[GAPS_MAX];
    for (size_t i = 0; i < packer->gap_count; i++) {
        const Gap gap = packer->gaps[i];
        is_free[kept] = moment_precedes(gap.end, start, packer->graph_count);
        if (is_free[kept] && last_free && last_free->offset + last_free->bytes == gap.offset) {
            last_free->bytes += gap.bytes;
            moment_join(last_free->end, gap.end, packer->graph_count);
            continue;
        }
        if (is_free[kept]) last_free = &packer->gaps[kept];
        packer->gaps[kept++] = gap;
    }
    packer->gap_count = kept;
    for (size_t i = 0; i < kept; i++) {
        Gap *gap = &packer->gaps[i];
        if (is_free[i] && gap->bytes >= bytes && (!best || gap->bytes < best->bytes)) best = gap;
    }
    if (!best && last_free && last_free->offset + last_free->bytes == packer->packing->bytes)
        return last_free;
    return best;
}

static void place(Packer *packer, uint32_t resource) {
    const Lifetime lifetime = packer->lifetimes[resource];
    const uint64_t bytes = packer->bytes[resource];
    Gap *gap = find_gap(packer, lifetime.start, bytes);
    const uint64_t offset = gap ? gap->offset : packer->packing->bytes;
    packer->packing->offsets[resource] = offset;
    packer->is_placed[resource] = true;
    if (offset + bytes > packer->packing->bytes) packer->packing->bytes = offset + bytes;
    if (!gap) return;
    // In a graph that doesn't use this tensor, the next one here must still follow the last.
    moment_join(lifetime.end, gap->end, packer->graph_count);
    if (gap->bytes > bytes)
        *gap = (Gap){offset + bytes, gap->bytes - bytes, gap->end};
    else
        remove_gap(packer, (size_t)(gap - packer->gaps));
}

static int by_offset(const void *left, const void *right) {
    const Gap *a = left, *b = right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

// A graph starts with all the memory but that of the placed tensors that are still to be used.
static Status open_gaps(Packer *packer) {
    Gap *taken = NULL;
    size_t count = 0;
    for (size_t i = 0; i < packer->count; i++)
        if (packer->is_placed[i] && packer->uses_left[i])
            APPEND(packer->pool, taken, count,
                   (Gap){.offset = packer->packing->offsets[i], .bytes = packer->bytes[i]});
    APPEND(packer->pool, taken, count, (Gap){.offset = packer->packing->bytes});
    qsort(taken, count, sizeof *taken, by_offset);
    packer->gap_count = 0;
    for (uint64_t i = 0, offset = 0; i < count; i++) {
        if (taken[i].offset > offset) {
            const Gap gap = {offset, taken[i].offset - offset,
                             moment_of_nothing(packer->pool, packer->graph_count)};
            NEED(gap.end);
            add_gap(packer, gap);
        }
        if (taken[i].offset + taken[i].bytes > offset) offset = taken[i].offset + taken[i].bytes;
    }
    return STATUS_OK;
}

static bool is_packed(const Packer *packer, uint32_t resource) {
    return resource < packer->count && packer->bytes[resource];
}

// Places the tensors that no earlier graph has, each at its first use.
static Status pack_graph(Packer *packer, const Accesses *accesses) {
    size_t *last_use; // one more than the index of the access, if this graph places the tensor
    NEW(packer->pool, last_use, packer->count);
    TRY(open_gaps(packer));
    for (size_t i = 0; i < accesses->count; i++) {
        const uint32_t resource = accesses->items[i].resource;
        if (is_packed(packer, resource) && !packer->is_placed[resource]) last_use[resource] = i + 1;
    }
    for (size_t i = 0; i < accesses->count; i++) {
        const uint32_t resource = accesses->items[i].resource;
        if (!is_packed(packer, resource)) continue;
        packer->uses_left[resource]--;
        if (!packer->is_placed[resource]) place(packer, resource);
        if (last_use[resource] == i + 1)
            add_gap(packer, (Gap){packer->packing->offsets[resource], packer->bytes[resource],
                                  packer->lifetimes[resource].end});
    }
    return STATUS_OK;
}

static int busiest_first(const void *left, const void *right) {
    const Accesses *a = *(const Accesses *const *)left, *b = *(const Accesses *const *)right;
    if (a->count != b->count) return a->count > b->count ? -1 : 1;
    return (a > b) - (a < b);
}

Status scratch_pack(Pool *pool, const Graph *graphs, const Accesses *accesses, size_t graph_count,
                    const uint64_t *bytes, size_t count, Packing *packing) {
    Packer packer = {.pool = pool,
                     .graph_count = graph_count,
                     .count = count,
                     .bytes = bytes,
                     .packing = packing};
    const Accesses **order;
    *packing = (Packing){0};
    NEW(pool, packing->offsets, count);
    NEW(pool, packer.is_placed, count);
    NEW(pool, packer.uses_left, count);
    NEW(pool, order, graph_count);
    TRY(lifetimes_find(pool, graphs, accesses, graph_count, bytes, count, &packer.lifetimes));
    for (size_t g = 0; g < graph_count; g++) {
        order[g] = &accesses[g];
        for (size_t i = 0; i < accesses[g].count; i++)
            if (is_packed(&packer, accesses[g].items[i].resource))
                packer.uses_left[accesses[g].items[i].resource]++;
    }
    qsort((void *)order, graph_count, sizeof *order, busiest_first);
    for (size_t g = 0; g < graph_count; g++) TRY(pack_graph(&packer, order[g]));
    return STATUS_OK;
}
