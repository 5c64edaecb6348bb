// Adds a loaded bundle to a lock file, for megaaot_write_lock.
#include <string.h>

#include "aot/stage.h"
#include "loader/load.h"
#include "megaaot_aot.h"

static Status add_to_lock(Pool *pool, const Bundle *bundle, const char *path) {
    const Lock *old;
    Lock lock = {
        .path = path, .name = bundle->identity.name, .revision = bundle->identity.revision};
    TRY(stage_old_lock(pool, path, &old));
    const bool is_same =
        old && strcmp(old->name, lock.name) == 0 && digest_equal(old->revision, lock.revision);
    for (size_t i = 0; is_same && i < old->bundle_count; i++)
        if (!digest_equal(old->bundles[i].key, bundle->key.digest))
            APPEND(pool, lock.bundles, lock.bundle_count, old->bundles[i]);
    APPEND(pool, lock.bundles, lock.bundle_count,
           (LockedBundle){bundle->identity, bundle->key.digest, true, bundle->content});
    lock_sort(&lock);
    return lock_write(&lock);
}

megaaot_status megaaot_write_lock(const megaaot_bundle *bundle, const char *path) {
    if (!bundle || !path) return NULL_ARGUMENT();
    LOCAL_POOL(pool);
    return (megaaot_status)add_to_lock(&pool, &bundle->found.bundle, path);
}
