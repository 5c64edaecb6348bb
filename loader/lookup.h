// From what is wanted to a validated bundle, or to the reason why there is none.
#ifndef LOADER_LOOKUP_H
#define LOADER_LOOKUP_H

#include "bundle/bundle.h"
#include "cache/cache.h"
#include "loader/list_reader.h"
#include "loader/lock.h"

// prefetch.h has its calls.
typedef struct Prefetch Prefetch;

typedef struct {
    // With no name, the bundle is wanted by `key` alone.
    Identity identity;
    Digest key;
    // If set, the identity's target is ignored, and the best one for this device is wanted.
    uint32_t device_sm;
    // If set, a stored bundle must have the content that the lock gives for its key.
    const Lock *lock;
    bool to_build;  // a miss is expected, so it isn't worth reading shared tiers to explain it
    bool must_copy; // as in Query
    bool is_repeat;
    Prefetch *prefetches; // that may have done most of the work
    ListReader *reader;   // if set, the identity is a coarse key: see by_reads.h
} Wanted;

typedef struct {
    Hit hit;
    Bundle bundle;
    const Lock *lock;
} Found;

// The keys that would do, the best first. With a reader they are coarse keys.
Status wanted_keys(Pool *pool, const Wanted *wanted, Digest keys[TARGET_CHOICES_MAX],
                   size_t *count);
// Sends aot_cache_hit or aot_cache_miss, and leaves the events' scope on this bundle.
// STATUS_INVALID means that the reader gave up.
Status lookup(Cache *cache, Pool *pool, const Wanted *wanted, Found *found);

// Accepts only a valid bundle that agrees with `found->lock`, and leaves it in `found->bundle`.
Judge lookup_judge(Found *found);

// The config value that every recording has, and no manifest can: its state's layout.
#define LAYOUT_FIELD "arena.layout"

void events_scope(Events *events, const char *program, Digest key);

#endif
