// Chooses which of a job's ranks `megaaot record --ranks` has to play, to meet all its bundles.
//
// Ranks differ by their coordinates in the job's mesh, and along an axis they come in runs: the
// last few have shorter shards, or all differ. So a line of the mesh is searched by playing its two
// ends, and halving it wherever two ends differ. Where the runs end on one axis can depend on the
// place on another, as with shards of shards. So it searches every line through the first rank, the
// last, and each rank that it has found at the end of a run.
#pragma once

#include "base/digest.h"
#include "base/pool.h"

typedef struct {
    uint32_t size;
    bool plays_all;
    // `outcome` is the same for two ranks that load the same bundles.
    Status (*play)(void *user, uint32_t rank, Digest *outcome);
    // The distances between the ranks of the job's groups, in any order. Rank 0 has been played.
    Status (*strides)(void *user, uint32_t **strides, size_t *count);
    void *user;
} RankSearch;

// Plays rank 0 first, and no rank twice.
Status rank_search_run(const RankSearch *search);
