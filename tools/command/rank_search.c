#include "tools/command/rank_search.h"

#include <stdlib.h>

#include "bundle/rank_group.h"

typedef struct {
    const RankSearch *search;
    Pool *pool;
    bool *is_played, *is_start;
    Digest *outcomes;
    uint32_t *starts; // the ranks through which all lines are searched
    size_t start_count;
    // By a coordinate times its axis's stride: whether a run has been seen to begin or end there.
    bool *is_edge;
} Progress;

// The ranks that differ from `first` only on this axis, where its own coordinate is 0.
typedef struct {
    uint32_t first;
    MeshAxis axis;
} Line;

static Status play(Progress *progress, uint32_t rank) {
    if (progress->is_played[rank]) return STATUS_OK;
    progress->is_played[rank] = true;
    return progress->search->play(progress->search->user, rank, &progress->outcomes[rank]);
}

static Status add_start(Progress *progress, uint32_t rank) {
    if (!progress->is_start[rank])
        APPEND(progress->pool, progress->starts, progress->start_count, rank);
    progress->is_start[rank] = true;
    return STATUS_OK;
}

// Runs mostly end where they do on other lines, so those places are tried before the middle.
static uint32_t choose_between(const Progress *progress, uint32_t low, uint32_t high,
                               uint32_t stride) {
    for (uint32_t at = low + stride; at < high; at += stride)
        if (progress->is_edge[at]) return at;
    return low + (high - low) / stride / 2 * stride;
}

// `low` and `high` are distances from the line's first rank.
static Status halve(Progress *progress, Line line, uint32_t low, uint32_t high) {
    TRY(play(progress, line.first + low));
    TRY(play(progress, line.first + high));
    if (digest_equal(progress->outcomes[line.first + low], progress->outcomes[line.first + high]))
        return STATUS_OK;
    if (high - low == line.axis.stride) {
        progress->is_edge[low] = progress->is_edge[high] = true;
        TRY(add_start(progress, line.first + low));
        return add_start(progress, line.first + high);
    }
    const uint32_t middle = choose_between(progress, low, high, line.axis.stride);
    TRY(halve(progress, line, low, middle));
    return halve(progress, line, middle, high);
}

static int ascending(const void *left, const void *right) {
    const uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

// A stride that doesn't fit with the smaller ones, or with the job's size, is left out.
static Status list_axes(const Progress *progress, MeshAxis **axes, size_t *count) {
    const RankSearch *search = progress->search;
    uint32_t *strides = NULL, stride = 1;
    size_t stride_count = 0;
    TRY(search->strides(search->user, &strides, &stride_count));
    if (stride_count) qsort(strides, stride_count, sizeof *strides, ascending);
    for (size_t i = 0; i <= stride_count; i++) {
        const uint32_t end = i < stride_count ? strides[i] : search->size;
        if (end <= stride || end % stride || search->size % end) continue;
        APPEND(progress->pool, *axes, *count, (MeshAxis){end / stride, stride});
        stride = end;
    }
    return STATUS_OK;
}

static Status search_mesh(Progress *progress) {
    MeshAxis *axes = NULL;
    size_t axis_count = 0;
    TRY(list_axes(progress, &axes, &axis_count));
    TRY(add_start(progress, 0));
    TRY(add_start(progress, progress->search->size - 1));
    // Halving adds starts as this goes.
    for (size_t i = 0; i < progress->start_count; i++) {
        for (size_t k = 0; k < axis_count; k++) {
            const MeshAxis axis = axes[k];
            const uint32_t rank = progress->starts[i];
            const Line line = {rank - rank / axis.stride % axis.size * axis.stride, axis};
            TRY(halve(progress, line, 0, (axis.size - 1) * axis.stride));
        }
    }
    return STATUS_OK;
}

Status rank_search_run(const RankSearch *search) {
    LOCAL_POOL(pool);
    Progress progress = {.search = search, .pool = &pool};
    NEW(&pool, progress.is_played, search->size);
    NEW(&pool, progress.is_start, search->size);
    NEW(&pool, progress.outcomes, search->size);
    NEW(&pool, progress.is_edge, search->size);
    TRY(play(&progress, 0));
    if (!search->plays_all) return search_mesh(&progress);
    for (uint32_t rank = 1; rank < search->size; rank++) TRY(play(&progress, rank));
    return STATUS_OK;
}
