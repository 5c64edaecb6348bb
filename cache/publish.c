#include "cache/publish.h"

#include <errno.h>

#include "base/clock.h"
#include "cache/sealed.h"
#include "cache/shared_index.h"

typedef struct {
    Cache *cache;
    Pool *pool;
    Judge judge;
    Hit *ours;
    Bytes file; // ours, sealed, once it is needed
    bool wrote;
} Publication;

static Status write_file(Publication *work, const Directory *directory, ErrandWork *how,
                         Errand *errand) {
    Entry *entry = &work->ours->entry;
    const Signer *signer = work->cache->signer;
    if (!work->file.data) TRY(sealed_write(work->pool, entry, signer, &work->file));
    *errand = (Errand){
        .path = shared_path(work->pool, directory->root, entry->identity.name, entry->key.digest),
        .input = work->file};
    TRY(directory_run(directory, work->pool, "publish", how, errand));
    if (how == cluster_publish && !errand->flag) return STATUS_OK;
    work->wrote = true;
    work->ours->path = errand->path;
    EVENT(work->cache->events, "after_aot_artifact_save",
          ATTRIBUTE("aot_path", value_string(errand->path)));
    return STATUS_OK;
}

// Reads what the tier has. Renewing its age comes first, so that a collector either sees the new
// age or has taken the file away before it is read.
static Status look(Publication *work, const Directory *directory, const Trust *trust, Hit *theirs) {
    const Entry *entry = &work->ours->entry;
    const char *name = entry->identity.name;
    NEED(theirs->path = shared_path(work->pool, directory->root, name, entry->key.digest));
    Status status = directory_run(directory, work->pool, "renew", cluster_touch,
                                  &(Errand){.path = theirs->path});
    if (!status)
        status = shared_get_afresh(directory, work->pool, name, entry->key.digest, trust,
                                   &theirs->entry);
    return cache_accept(work->pool, work->judge, status, entry->key.digest, theirs);
}

static Status adopt(Publication *work, Hit *theirs) {
    const bool same = digest_equal(theirs->entry.content, work->ours->entry.content);
    *work->ours = *theirs;
    return same ? STATUS_OK : cache_store_local(work->cache, &work->ours->entry);
}

// STATUS_MISS if the tier has nothing under the key.
static Status keep_or_mend(Publication *work, const Directory *directory) {
    const Cache *cache = work->cache;
    Hit theirs;
    const Status status = look(work, directory, &cache->trust, &theirs);
    if (status == STATUS_OK) return adopt(work, &theirs);
    if (status != STATUS_CORRUPT) return status;
    SavedFailure refusal;
    failure_save(&refusal, status);
    // A sound file that lacks only this machine's trust may have others'. Only a signed one
    // replaces it.
    const bool unsigned_ours =
        !cache->signer && !signature_is_present(&work->ours->entry.signature);
    // A later directory is somebody else's, and keeps it in any case.
    const bool is_later = directory->root != cache->shared[0].root;
    if (cache->trust.count && (unsigned_ours || is_later) &&
        look(work, directory, &(Trust){0}, &theirs) == STATUS_OK) {
        if (is_later) return STATUS_MISS;
        failure_restore(&refusal);
        failure_append("; publish with --sign to replace it");
        return STATUS_CORRUPT;
    }
    failure_restore(&refusal);
    failure_append("; replacing it");
    events_fault(cache->events, theirs.path);
    Errand errand;
    return write_file(work, directory, cluster_replace, &errand);
}

static Status publish_first(Publication *work, const Directory *directory) {
    Retry retry = {directory->events, "publish", directory->deadline, 0};
    Status status;
    do {
        Errand errand;
        TRY(write_file(work, directory, cluster_publish, &errand));
        if (errand.flag) return STATUS_OK;
        status = keep_or_mend(work, directory);
        if (status != STATUS_MISS) return status;
        status = SYSTEM_FAILURE(EAGAIN, "%s was removed while it was being published", errand.path);
    } while (retry_again(&retry, status));
    return status;
}

// Follows a step that may have left the bundle in the tier, and then makes sure of its marker.
static Status and_index(Publication *work, const Directory *directory, Status status) {
    return status ? status : shared_index_add(directory, work->pool, &work->ours->entry);
}

Status cache_publish(Cache *cache, Pool *pool, Judge judge, Hit *hit, bool *wrote) {
    Publication work = {.cache = cache, .pool = pool, .judge = judge, .ours = hit};
    const double deadline = clock_now() + cache->timeout;
    Status status = cache->shared_count ? STATUS_MISS : STATUS_OK;
    for (size_t i = 0; i < cache->shared_count && status == STATUS_MISS; i++) {
        SharedTier *tier = &cache->shared[i];
        // A later tier that hangs must leave time for the rest, and for writing to the first.
        const double now = clock_now(), parts = i ? (double)(cache->shared_count - i + 1) : 1;
        const Directory directory = {tier->root, cache->events, now + (deadline - now) / parts};
        status = cache_reachable(tier);
        if (!status)
            status =
                cache_watch(tier, and_index(&work, &directory, keep_or_mend(&work, &directory)));
        // Only the first tier has to work.
        if (i > 0 && status && status != STATUS_MISS) {
            events_fault(cache->events, tier->root);
            status = STATUS_MISS;
        }
    }
    if (status == STATUS_MISS) {
        const Directory directory = {cache->shared[0].root, cache->events, deadline};
        status = cache_watch(&cache->shared[0],
                             and_index(&work, &directory, publish_first(&work, &directory)));
    }
    *wrote = work.wrote;
    return status;
}
