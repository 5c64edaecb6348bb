// A megaaot_request collects the values, bindings and settings of a load, and its first failure.
#pragma once

#include "cache/cache.h"
#include "loader/lock.h"
#include "megaaot.h"
#include "runtime/membership.h"
#include "runtime/memory.h"

struct megaaot_request {
    Pool pool;
    SavedFailure failure; // the first
    Lock *lock;
    Identity identity; // with only the fields that have been set; no name if it is for one `key`
    DigestMap field_places; // by the digest of their names
    Digest key;
    Settings settings;
    Binding *bindings;
    size_t binding_count;
    Communicators communicators;
    struct Prefetch *prefetches;
    void (*free_prefetches)(struct Prefetch *list); // set along with them, by megaaot_prefetch
    EventCallback *callback;
    void *user;
    void (*notice)(const char *message);
    megaaot_read_function *read;
    void *read_user;
    bool has_roll_call;
    bool is_candidate; // it only collects what a reader sets
};

// Fails for a request that can't be used, with the failure that made it so. Takes NULL.
Status request_usable(const megaaot_request *request);
// A request for one bundle, by its key.
Status request_from_key(Digest key, megaaot_request **request);
// Sets a value of a lock's program from "NAME=VALUE", as typed on a command line.
Status request_assign(megaaot_request *request, const char *assignment);

// Opens the caches and the events that a request asks for.
Status request_open_cache(const megaaot_request *request, Pool *pool, Events *events, Cache *cache);

// Splits "NAME=VALUE".
Status assignment_split(Pool *pool, const char *assignment, const char **name, const char **value);
