// What a megaaot_request holds, for the loader and the command.
#ifndef LOADER_REQUEST_H
#define LOADER_REQUEST_H

#include "loader/lookup.h"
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
    Prefetch *prefetches;
    EventCallback *callback;
    void *user;
    void (*notice)(const char *message);
    megaaot_read_function *read;
    void *read_user;
    bool is_candidate; // it only collects what a reader sets
};

// Fails for a request that can't be used, with the failure that made it so. Takes NULL.
Status request_usable(const megaaot_request *request);
// A request for one bundle, by its key.
Status request_from_key(Digest key, megaaot_request **request);
// Sets a value of a lock's program from "NAME=VALUE", as typed on a command line.
Status request_assign(megaaot_request *request, const char *assignment);

// Adds the lock's defaults, and fails if a value is still missing, or if the request has failed.
Status request_wanted(const megaaot_request *request, Pool *pool, Wanted *wanted);

// Refuses an identity whose dim NAME_size is not the size of the request's communicator NAME.
Status request_check_sizes(const megaaot_request *request, const Identity *identity);

// Whether every value that `chosen` has is also the identity's.
bool identity_has_values(const Identity *identity, const Identity *chosen);

// Splits "NAME=VALUE".
Status assignment_split(Pool *pool, const char *assignment, const char **name, const char **value);

#endif
