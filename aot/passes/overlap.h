// Hides collectives behind compute: moves each launch earlier, and then each wait later.
//
// An entry walks along the list, carrying what it can't pass, until something stops it. No move
// takes the peak of memory past the budget, or raises the estimate of exposed time.
#pragma once

#include "aot/passes/timeline.h"

// docs/guide/scheduling.md gives their meaning.
typedef struct {
    double memory_budget, extra_cover;
    bool reorder_collectives, group_collectives, sink_past_collectives, recheck;
    int64_t move_limit, sink_limit;
} OverlapOptions;

typedef enum {
    STOP_COVERED,
    STOP_COLLECTIVE,
    STOP_DEPENDENCY,
    STOP_END,
    STOP_MEMORY,
    STOP_DELAY,
    STOP_DISTANCE,
    STOP_LIMIT,
    STOP_COUNT,
} MoveStop;

extern const char *const stop_names[STOP_COUNT];

typedef struct {
    uint32_t passed; // nodes
    MoveStop stop;
} MoveOutcome;

typedef struct {
    MoveOutcome launch, wait;
    int64_t cover_before, cover_after;
} CollectiveMoves;

typedef struct {
    Totals before, after;
    CollectiveMoves *moves; // for each node; only a collective's is filled in
} Overlap;

Status overlap_schedule(Pool *pool, const OverlapOptions *options, Timeline *timeline,
                        Overlap *overlap);
