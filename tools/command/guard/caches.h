// Knows where compilers, downloaders and megaaot keep their caches. A played rank must be able to
// fill those, and what it puts there doesn't depend on how it trains.
#pragma once

#include "base/pool.h"
#include "tools/command/guard/paths.h"

typedef enum {
    CACHE_NONE,
    CACHE_OF_DOWNLOADS, // which may hold a model's only copy, so it is only added to
    CACHE_OF_BUILDS,
} CacheKind;

// Start one with `{.pool = pool}`.
typedef struct {
    Pool *pool;
    struct CachePlace *places;
    size_t count;
} Caches;

// Notes the caches that a thread's variable leads to, if any. It is given as NAME=VALUE.
Status caches_note_variable(Caches *caches, pid_t thread, const char *variable);
// The same for all that its program was started with.
Status caches_note_environment(Caches *caches, pid_t thread);
CacheKind caches_kind_at(const Caches *caches, const Path *path);
bool caches_lie_within(const Caches *caches, const Path *directory);
