// Works out which bundle a request wants and which keys it may be under, and checks what is found.
#pragma once

#include "bundle/bundle.h"
#include "cache/cache.h"
#include "loader/list_reader.h"
#include "loader/lock.h"
#include "runtime/membership.h"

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
    struct Prefetch *prefetches; // that may have done most of the work
    ListReader *reader;          // if set, the identity is a coarse key: see by_reads.h
} Wanted;

typedef struct {
    Hit hit;
    Bundle bundle;
    const Lock *lock;
} Found;

// Adds the lock's defaults, and fails if a value is still missing, or if the request has failed.
Status request_wanted(const megaaot_request *request, Pool *pool, Wanted *wanted);
// Refuses an identity whose dims NAME_size and NAME_rank are not the size of the communicator NAME,
// and this process's rank in it.
Status identity_check_ranks(const Identity *identity, const Communicators *communicators);
// The second of those dims, or NULL.
const Field *identity_rank_dim(const Identity *identity, const Membership *member);
// Whether every value that `chosen` has is also the identity's.
bool identity_has_values(const Identity *identity, const Identity *chosen);
// The keys that would do, the best first. With a reader they are coarse keys.
Status wanted_keys(Pool *pool, const Wanted *wanted, Digest keys[TARGET_CHOICES_MAX],
                   size_t *count);
// Accepts only a valid bundle that agrees with `found->lock`, and leaves it in `found->bundle`.
Judge lookup_judge(Found *found);
// Makes later events name this program and key.
void events_scope(Events *events, const char *program, Digest key);
