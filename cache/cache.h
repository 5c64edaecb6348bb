// Bytes under keys, in a local tier and any number of shared ones. A fault in a tier can cost time,
// never a wrong result. A Cache is used by one thread at a time, and holds nothing open.
#ifndef CACHE_CACHE_H
#define CACHE_CACHE_H

#include "cache/index.h"
#include "cache/lease.h"
#include "cache/local.h"

typedef struct {
    const char *root;
    bool hangs; // it ran out of time once, so it isn't waited for again
} SharedTier;

typedef struct {
    Events *events;
    double timeout; // for one lookup or one publish, all tiers and retries together
    double lease_patience;
    StoppedHolder stopped_holder;
    Database local; // use cache_local, which sets its deadline
    uint64_t local_limit;
    const char *moved; // why the local tier is not in its usual place, or NULL
    SharedTier *shared;
    size_t shared_count;
    Trust trust;
    const Signer *signer;
    bool
        signs_anew; // what is stored or published gets the signer's signature in place of any other
} Cache;

// All that it needs is in `pool`, so there is nothing to close.
Status cache_open(Pool *pool, const Settings *settings, Events *events, Cache *cache);
// From now on all that is stored is signed, and only what a trusted key or this one signed is used.
// Otherwise anyone who can write to the cache could have their code signed.
Status cache_sign_with(Cache *cache, Pool *pool, const char *key_path);

// A tier, with a full timeout from now.
Database cache_local(const Cache *cache);
Directory cache_directory(const Cache *cache, const char *root);

// An entry whose checksums, and signature if one is needed, hold.
typedef struct {
    Entry entry;
    Bytes *parts;
    const char *path; // of the file that it came from
} Hit;

// The caller's own check of an entry, made before it is used or copied to another tier.
typedef struct {
    Status (*check)(void *context, Pool *pool, const Hit *hit);
    void *context;
} Judge;

// Unpacks the entry and has it judged. Corrupt entries get a message that starts with the path.
Status cache_accept(Pool *pool, Judge judge, Status status, Digest key, Hit *hit);

typedef struct {
    const char *name;   // of the program; if NULL, every program's directory is tried
    const Digest *keys; // any will do; the best comes first
    size_t key_count;
    Judge judge;
    bool must_copy;    // failing to copy a shared hit to the local tier is a failure
    bool is_repeat;    // the caller has looked before, so nothing is counted or reported again
    bool is_uncounted; // it is one part of a lookup, whose caller counts the whole: cache_count
} Query;

// Tries the local tier, then each shared one, and copies a shared hit to the local tier. With no
// hit, the result is the worst that any tier gave: corrupt, then environment, then miss.
Status cache_find(Cache *cache, Pool *pool, const Query *query, Hit *hit);

// Counts a lookup in the statistics, and a hit as a use of its entry. `hit` is NULL for a miss.
void cache_count(const Cache *cache, const Query *query, const Hit *hit);

// In these two, tier 0 is the local one, and the shared ones follow.
//
// The bundles that a tier lists under the coarse key `query->keys[choice]`, most promising first.
Status cache_index(Cache *cache, Pool *pool, size_t tier, const Query *query, size_t choice,
                   Index *index);
// Reads a trusted entry from one tier. Nothing is unpacked, copied, counted or reported.
Status cache_peek(const Cache *cache, Pool *pool, size_t tier, const char *name, Digest key,
                  double deadline, Entry *entry);

// For a compiler's results, which stay on this machine. Finding gives STATUS_MISS for any fault.
Status cache_find_local(Cache *cache, Pool *pool, Digest key, Hit *hit);
// Signs the entry if there is a signer, and keeps the tier under its limit. See local_put_all.
Status cache_store_local(Cache *cache, Entry *entry);

// Offers stored bundles to explain a miss. Shared tiers are sampled, and only if `widely`.
void cache_offer(Cache *cache, Pool *pool, bool widely, Nearest *nearest);

// The lease on building a key, in the first shared tier or else the local one.
Status cache_lease_init(const Cache *cache, Pool *pool, const char *name, Digest key, Lease *lease);
// Returns whether to build. A lease that can't be had at all is no reason to wait.
bool cache_lease_try(Cache *cache, Lease *lease);
void cache_lease_release(const Cache *cache, Lease *lease);

// Marks the tier if `status` says that it hangs. Returns `status`.
Status cache_watch(SharedTier *tier, Status status);
// Fails for a tier that is marked.
Status cache_reachable(const SharedTier *tier);

#endif
