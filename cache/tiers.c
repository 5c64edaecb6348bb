#include "cache/tiers.h"

#include <errno.h>
#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"
#include "cache/local/location.h"

enum { LEASE_PATIENCE = 10 };

static Status read_shared_tiers(Pool *pool, const Settings *settings, Cache *cache) {
    const char **roots;
    TRY(settings_list(pool, settings, SETTING_SHARED, &roots, &cache->shared_count));
    NEW(pool, cache->shared, cache->shared_count);
    for (size_t i = 0; i < cache->shared_count; i++) {
        size_t length = strlen(roots[i]);
        while (length > 1 && roots[i][length - 1] == '/') length--;
        NEED(cache->shared[i].root = pool_copy(pool, roots[i], length));
    }
    return STATUS_OK;
}

Status cache_open(Pool *pool, const Settings *settings, Events *events, Cache *cache) {
    *cache = (Cache){.events = events,
                     .lease_patience = LEASE_PATIENCE,
                     .local.events = events,
                     .image.events = events};
    TRY(settings_seconds(settings, SETTING_TIMEOUT, &cache->timeout));
    TRY(settings_bytes(settings, SETTING_CACHE_SIZE, &cache->local_limit));
    TRY(read_shared_tiers(pool, settings, cache));
    TRY(trust_load(pool, settings, &cache->trust));
    const double start = clock_now();
    TRY(location_choose(pool, settings, start + fmax(cache->timeout / 4, 1), true,
                        &cache->local.directory, &cache->moved, &cache->image.directory));
    if (cache->image.directory)
        NEED(cache->image.path = path_join(pool, cache->image.directory, "data.mdb"));
    NEED(cache->local.path = path_join(pool, cache->local.directory, "data.mdb"));
    if (cache->moved) {
        failure_set(0, "%s", cache->moved);
        events_fault(events, cache->local.directory);
    }
    return STATUS_OK;
}

Status cache_sign_with(Cache *cache, Pool *pool, const char *key_path) {
    Signer *signer;
    NEW(pool, signer, 1);
    TRY(signer_load(pool, key_path, signer));
    cache->signer = signer;
    return trust_add(pool, &cache->trust, signer->public_key);
}

Database cache_local(const Cache *cache) {
    return database_until(cache->local, clock_now() + cache->timeout);
}

Directory cache_directory(const Cache *cache, const char *root) {
    return (Directory){root, cache->events, clock_now() + cache->timeout};
}

Status tier_note_timeout(SharedTier *tier, Status status) {
    if (status == STATUS_ENVIRONMENT && failure_errno() == ETIMEDOUT) tier->hangs = true;
    return status;
}

Status tier_reachable(const SharedTier *tier) {
    if (!tier->hangs) return STATUS_OK;
    return FAILURE(STATUS_ENVIRONMENT,
                   "%s does not answer; check the mount, or raise MEGAAOT_TIMEOUT", tier->root);
}
