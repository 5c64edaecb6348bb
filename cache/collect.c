#include "cache/collect.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "cache/shared_index.h"

// Each step gets a whole timeout, since a large tier takes many.
static Directory directory_of(const Cache *cache, const char *root) {
    return cache_directory(cache, root ? root : cache->local.directory);
}

static Status list_shared(const Cache *cache, Pool *pool, Collection *collection) {
    Directory directory = directory_of(cache, collection->root);
    TRY(shared_programs(&directory, pool, &collection->programs, &collection->program_count));
    TRY(shared_find_litter(&directory, pool,
                           pool_format(pool, "%s/v%d", directory.root, FORMAT_VERSION),
                           &collection->litter));
    TRY(shared_find_litter(&directory, pool, directory.root, &collection->litter));
    for (size_t i = 0; i < collection->program_count; i++) {
        directory = directory_of(cache, collection->root);
        TRY(shared_list_program(&directory, pool, collection->programs[i], &collection->listing,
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

// These two errands move `path` to and from the name in `input`. If there is nothing to move,
// another collector has done it, or an earlier attempt of this one has.
static Status withdraw(Errand *errand) {
    if (rename(errand->path, (const char *)errand->input.data) == 0 || errno == ENOENT)
        return STATUS_OK;
    return SYSTEM_FAILURE(errno, "cannot remove %s", errand->path);
}

static Status put_back(Errand *errand) {
    const char *aside = (const char *)errand->input.data;
    if (link(aside, errand->path) == 0 || errno == ENOENT) return STATUS_OK;
    // What is there takes its place, and so must be kept as long.
    if (errno == EEXIST) {
        const Status status = cluster_touch(errand);
        return status == STATUS_MISS ? SYSTEM_FAILURE(EAGAIN, "cannot put %s back", aside) : status;
    }
    if (!error_passes(errno) && rename(aside, errand->path) == 0) return STATUS_OK;
    return SYSTEM_FAILURE(errno, "cannot put %s back as %s", aside, errand->path);
}

// The removal of some files from one directory.
typedef struct {
    const Cache *cache;
    Pool *pool;
    const char *root;
    bool despite_pins;
} Sweep;

static Status run(const Sweep *sweep, ErrandWork *work, Errand *errand) {
    const Directory directory = directory_of(sweep->cache, sweep->root);
    return directory_run(&directory, sweep->pool, "collect", work, errand);
}

static Status restore(const Sweep *sweep, const char *aside, const char *path) {
    TRY(run(sweep, put_back, &(Errand){.path = path, .input = bytes_of_string(aside)}));
    return run(sweep, cluster_remove, &(Errand){.path = aside});
}

// Spares the item if the file at `path` is gone, or has been renewed since the survey.
static Status judge_again(const Sweep *sweep, const char *path, Listed *item) {
    Errand errand = {.path = path};
    const Status status = run(sweep, cluster_describe, &errand);
    item->doomed = !status && ((const ClusterFile *)errand.output.data)->modified <= item->time;
    return status == STATUS_MISS ? STATUS_OK : status;
}

typedef struct {
    Listed *item;
    const char *path, *aside; // `aside` is set once the file may be there
} Withdrawal;

// A file that is aside is hidden from readers, so it is judged just before the move and just after.
static Status move_aside(const Sweep *sweep, Withdrawal *file) {
    NEED(file->path = shared_path(sweep->pool, sweep->root, file->item->name, file->item->key));
    TRY(judge_again(sweep, file->path, file->item));
    if (!file->item->doomed) return STATUS_OK;
    NEED(file->aside = cluster_hidden_name(sweep->pool, file->path, WITHDRAWN_SUFFIX));
    TRY(run(sweep, withdraw, &(Errand){.path = file->path, .input = bytes_of_string(file->aside)}));
    TRY(judge_again(sweep, file->aside, file->item));
    if (file->item->doomed) return STATUS_OK;
    TRY(restore(sweep, file->aside, file->path));
    file->aside = NULL;
    return STATUS_OK;
}

// Deleting by name could take a file that was published or pinned a moment ago. So files are first
// moved aside, where nothing more can happen to them, then judged again, and put back if need be.
// What a failure leaves aside, the next collector puts back.
static Status remove_batch(const Sweep *sweep, Withdrawal *batch, size_t count) {
    Status status = STATUS_OK;
    for (size_t i = 0; i < count && !status; i++) status = move_aside(sweep, &batch[i]);
    DigestMap pins = {0};
    const Directory directory = directory_of(sweep->cache, sweep->root);
    if (!status && !sweep->despite_pins) status = pins_read(&directory, sweep->pool, &pins, NULL);
    SavedFailure first;
    failure_save(&first, status);
    for (size_t i = 0; i < count && !(status && failure_errno() == ETIMEDOUT); i++) {
        const Withdrawal *file = &batch[i];
        if (first.status || digest_map_find(&pins, file->item->key)) file->item->doomed = false;
        if (!file->aside) continue;
        status = file->item->doomed ? run(sweep, cluster_remove, &(Errand){.path = file->aside})
                                    : restore(sweep, file->aside, file->path);
        if (!first.status) failure_save(&first, status);
    }
    return failure_restore(&first);
}

static Status remove_shared(const Cache *cache, bool despite_pins, Collection *collection) {
    const Listing *listing = &collection->listing;
    for (size_t next = 0; next < listing->count;) {
        Withdrawal batch[64];
        size_t count = 0;
        for (; next < listing->count && count < LENGTH(batch); next++)
            if (listing->items[next].doomed)
                batch[count++] = (Withdrawal){.item = &listing->items[next]};
        if (count == 0) break;
        Pool pool = {0};
        const Sweep sweep = {cache, &pool, collection->root, despite_pins};
        const Status status = remove_batch(&sweep, batch, count);
        pool_free(&pool);
        TRY(status);
        for (size_t i = 0; i < count; i++)
            if (!batch[i].item->doomed) collection->kept_bytes += batch[i].item->stored_bytes;
    }
    return STATUS_OK;
}

// A collector that died may have had a wanted bundle aside. If not, the next survey dooms it again.
static Status remove_litter(const Sweep *sweep, const char *path) {
    const char *name = path_name(path);
    Digest key;
    if (!shared_is_withdrawn(name, &key))
        return run(sweep, cluster_remove, &(Errand){.path = path});
    return restore(
        sweep, path,
        pool_format(sweep->pool, "%.*s%s.mdb", (int)(name - path), path, digest_hex(key).text));
}

// A bundle that a collector has moved aside may come back, so it keeps its marker.
static Status sweep_indexes(const Cache *cache, Pool *pool, const Collection *collection) {
    DigestMap kept = {.pool = pool};
    Digest key;
    for (size_t i = 0; i < collection->listing.count; i++)
        if (!collection->listing.items[i].doomed)
            TRY(digest_map_put(&kept, collection->listing.items[i].key, 0));
    for (size_t i = 0; i < collection->litter.count; i++)
        if (shared_is_withdrawn(path_name(collection->litter.paths[i]), &key))
            TRY(digest_map_put(&kept, key, 0));
    for (size_t i = 0; i < collection->program_count; i++)
        TRY(shared_index_sweep(directory_of(cache, collection->root), cache->timeout, pool,
                               collection->programs[i], &kept));
    return STATUS_OK;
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
    const Sweep sweep = {.cache = cache, .pool = pool, .root = collection->root};
    // A leftover that can't be removed is reported, but mustn't keep the tier from shrinking.
    SavedFailure first = {0};
    for (size_t i = 0; i < collection->litter.count; i++) {
        const Status status = remove_litter(&sweep, collection->litter.paths[i]);
        if (status && failure_errno() == ETIMEDOUT) return status;
        if (!first.status) failure_save(&first, status);
    }
    TRY(collection->root ? remove_shared(cache, despite_pins, collection)
                         : remove_local(cache, pool, collection));
    TRY(sweep_indexes(cache, pool, collection));
    return failure_restore(&first);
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
    TRY(pins_add(&directory, pool, set, expires));
    // A collector that is at work sees a file's time before it moves it, and the pin only after.
    for (size_t i = 0; root && i < set.key_count; i++) {
        const Directory renewal = directory_of(cache, root);
        const Status status =
            directory_run(&renewal, pool, "renew", cluster_touch,
                          &(Errand){.path = shared_path(pool, root, set.name, set.keys[i])});
        if (status != STATUS_MISS) TRY(status);
    }
    return STATUS_OK;
}
