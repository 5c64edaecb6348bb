#include "cache/collect.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

// Each step gets a whole timeout, since a large tier takes many.
static Directory directory_of(const Cache *cache, const char *root) {
    return cache_directory(cache, root ? root : cache->local.directory);
}

static Status list_shared(const Cache *cache, Pool *pool, Collection *collection) {
    Directory directory = directory_of(cache, collection->root);
    const char **names;
    size_t count;
    TRY(shared_programs(&directory, pool, &names, &count));
    TRY(shared_find_litter(&directory, pool,
                           pool_format(pool, "%s/v%d", directory.root, FORMAT_VERSION),
                           &collection->litter));
    for (size_t i = 0; i < count; i++) {
        directory = directory_of(cache, collection->root);
        TRY(shared_list_program(&directory, pool, names[i], &collection->listing,
                                &collection->litter));
    }
    return STATUS_OK;
}

static Status list_local(const Cache *cache, Pool *pool, Collection *collection) {
    const Database database = cache_local(cache);
    const Directory directory = directory_of(cache, NULL);
    TRY(local_list(&database, pool, &collection->listing));
    return shared_find_litter(&directory, pool, pool_format(pool, "%s/leases", directory.root),
                              &collection->litter);
}

static Status survey(const Cache *cache, Pool *pool, Limits limits, const Digest *also_kept,
                     Collection *collection) {
    TRY(collection->root ? list_shared(cache, pool, collection)
                         : list_local(cache, pool, collection));
    const Directory directory = directory_of(cache, collection->root);
    DigestMap pins;
    TRY(pins_read(&directory, pool, &pins, &collection->litter));
    if (also_kept) TRY(digest_map_put(&pins, *also_kept, 0));
    return listing_choose(pool, &collection->listing, &pins, limits, &collection->kept_bytes);
}

Status collect_survey(const Cache *cache, Pool *pool, const char *root, Limits limits,
                      Collection *collection) {
    *collection = (Collection){.root = root};
    return survey(cache, pool, limits, NULL, collection);
}

// These two errands move `path` to and from the name in `input`.
static Status withdraw(Errand *errand) {
    const char *aside = (const char *)errand->input.data;
    // If the name is gone, another collector has it, or an earlier attempt of this one does.
    if (rename(errand->path, aside) != 0 && errno != ENOENT && errno != ESTALE)
        return SYSTEM_FAILURE(errno, "cannot remove %s", errand->path);
    double *modified;
    NEW(&errand->pool, modified, 1);
    errand->output = (Bytes){(const uint8_t *)modified, sizeof *modified};
    const Status status = cluster_modified(aside, modified);
    return status && failure_errno() == ENOENT ? FAILURE(STATUS_MISS, "%s is gone", errand->path)
                                               : status;
}

static Status put_back(Errand *errand) {
    const char *aside = (const char *)errand->input.data;
    if (link(aside, errand->path) == 0 || errno == EEXIST || rename(aside, errand->path) == 0)
        return STATUS_OK;
    return SYSTEM_FAILURE(errno, "cannot put %s back as %s", aside, errand->path);
}

typedef struct {
    Listed *item;
    Errand move;
} Withdrawal;

// Deleting by name could take a file that was published or pinned a moment ago. So files are first
// moved aside, where nothing more can happen to them, then judged again, and put back if need be.
static Status remove_batch(const Cache *cache, Pool *pool, const char *root, bool despite_pins,
                           Withdrawal *batch, size_t count) {
    SavedFailure first = {0};
    for (size_t i = 0; i < count; i++) {
        const Directory directory = directory_of(cache, root);
        Listed *item = batch[i].item;
        const Status status =
            first.status ? STATUS_MISS
                         : directory_run(&directory, pool, "collect", withdraw, &batch[i].move);
        if (status && status != STATUS_MISS) failure_save(&first, status);
        if (status == STATUS_MISS) batch[i].item = NULL;
        item->doomed = !status && *(const double *)batch[i].move.output.data <= item->time;
    }
    Directory directory = directory_of(cache, root);
    DigestMap pins = {0};
    if (!first.status && !despite_pins)
        failure_save(&first, pins_read(&directory, pool, &pins, NULL));
    for (size_t i = 0; i < count; i++) {
        Listed *item = batch[i].item;
        if (!item) continue;
        directory = directory_of(cache, root);
        if (first.status || digest_map_find(&pins, item->key)) item->doomed = false;
        Status status = item->doomed
                            ? STATUS_OK
                            : directory_run(&directory, pool, "collect", put_back, &batch[i].move);
        if (!status)
            status = directory_run(&directory, pool, "collect", cluster_remove,
                                   &(Errand){.path = (const char *)batch[i].move.input.data});
        if (status && !first.status) failure_save(&first, status);
        if (status && failure_errno() == ETIMEDOUT) break;
    }
    return failure_restore(&first);
}

static Status remove_shared(const Cache *cache, Pool *pool, bool despite_pins,
                            Collection *collection) {
    Withdrawal batch[64];
    size_t count = 0;
    for (size_t i = 0; i < collection->listing.count; i++) {
        Listed *item = &collection->listing.items[i];
        if (!item->doomed) continue;
        const char *path = shared_path(pool, collection->root, item->name, item->key);
        const char *aside = path ? cluster_hidden_name(pool, path, WITHDRAWN_SUFFIX) : NULL;
        NEED(aside);
        batch[count++] = (Withdrawal){item, {.path = path, .input = bytes_of_string(aside)}};
        if (count < LENGTH(batch)) continue;
        TRY(remove_batch(cache, pool, collection->root, despite_pins, batch, count));
        count = 0;
    }
    return count ? remove_batch(cache, pool, collection->root, despite_pins, batch, count)
                 : STATUS_OK;
}

static Status remove_local(const Cache *cache, Pool *pool, Collection *collection) {
    Database database = cache_local(cache);
    const uint64_t size = database_size(&database);
    bool any = false;
    for (size_t i = 0; i < collection->listing.count; i++)
        any |= collection->listing.items[i].doomed;
    // Copying the file is worth it only if that frees something.
    if (size == 0 ||
        (!any && size <= collection->kept_bytes + collection->kept_bytes / 4 + (64 << 10)))
        return STATUS_OK;
    TRY(local_remove(&database, pool, &collection->listing));
    database = cache_local(cache);
    return database_compact(&database);
}

Status collect_remove(const Cache *cache, Pool *pool, bool despite_pins, Collection *collection) {
    for (size_t i = 0; i < collection->litter.count; i++) {
        const Directory directory = directory_of(cache, collection->root);
        TRY(directory_run(&directory, pool, "collect", cluster_remove,
                          &(Errand){.path = collection->litter.paths[i]}));
    }
    return collection->root ? remove_shared(cache, pool, despite_pins, collection)
                            : remove_local(cache, pool, collection);
}

Status collect_overflow(const Cache *cache, Digest newest) {
    Pool pool = {0};
    Collection collection = {0};
    // Going well under the limit keeps the next stores from each paying for a collection.
    Status status =
        survey(cache, &pool, (Limits){.max_size = cache->local_limit / 4 * 3, .max_age = INFINITY},
               &newest, &collection);
    if (!status) status = collect_remove(cache, &pool, false, &collection);
    pool_free(&pool);
    return status;
}

Status collect_pin(const Cache *cache, Pool *pool, const char *root, PinSet set, int64_t *expires) {
    // Left to the pin, a new local directory would get a shared one's permissions.
    if (!root) TRY(directory_create(cache->local.directory));
    const Directory directory = directory_of(cache, root);
    return pins_add(&directory, pool, set, expires);
}
