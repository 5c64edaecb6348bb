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
static Status look(Publication *work, const Directory *directory, const Trust *trust, Judge judge,
                   Hit *theirs) {
    const Entry *entry = &work->ours->entry;
    const char *name = entry->identity.name;
    NEED(theirs->path = shared_path(work->pool, directory->root, name, entry->key.digest));
    Status status = directory_run(directory, work->pool, "renew", cluster_touch,
                                  &(Errand){.path = theirs->path});
    if (!status)
        status = shared_get_afresh(directory, work->pool, name, entry->key.digest, trust,
                                   &theirs->entry);
    return cache_accept(work->pool, judge, status, entry->key.digest, theirs);
}

static Status adopt(Publication *work, Hit *theirs) {
    const bool same = digest_equal(theirs->entry.content, work->ours->entry.content);
    *work->ours = *theirs;
    const Status status = same ? STATUS_OK : cache_store_local(work->cache, &work->ours->entry);
    // The local tier keeps a signed copy of its own, and lookups go on to the shared one.
    if (status == STATUS_CORRUPT) events_fault(work->cache->events, work->cache->local.path);
    return status == STATUS_CORRUPT ? STATUS_OK : status;
}

static Status replace(Publication *work, const Directory *directory) {
    Errand errand;
    return write_file(work, directory, cluster_replace, &errand);
}

// Follows a refusal of the file at `path`, and is STATUS_OK if that file may be replaced. A sound
// one that only this machine refuses may be trusted by others. So only a signer replaces it if it
// is signed, and only a signed one if it is not.
static Status may_replace(Publication *work, const Directory *directory, const char *path) {
    const Cache *cache = work->cache;
    SavedFailure refusal;
    failure_save(&refusal, STATUS_CORRUPT);
    Hit theirs;
    const Status status = look(work, directory, &(Trust){0}, (Judge){0}, &theirs);
    if (status == STATUS_CORRUPT)
        TRY(directory_run(directory, work->pool, "read", cluster_check_ownership,
                          &(Errand){.path = path}));
    else
        TRY(status);
    const Entry *entry = &theirs.entry;
    const bool is_signed = !status && signature_is_present(&entry->signature) &&
                           signature_holds(&entry->signature, SIGNED_RECORD, entry->record);
    const bool lacks_trust = !status && trust_check(&cache->trust, &entry->signature, SIGNED_RECORD,
                                                    entry->record) != STATUS_OK;
    failure_restore(&refusal);
    // A later directory is somebody else's, and keeps it in any case.
    if (directory->root != cache->shared[0].root && (is_signed || lacks_trust)) return STATUS_MISS;
    const bool is_kept =
        is_signed || (lacks_trust && !signature_is_present(&work->ours->entry.signature));
    if (cache->signer || !is_kept) return STATUS_OK;
    failure_append("; %spublish with --sign to replace it",
                   is_signed && lacks_trust ? "add that key to MEGAAOT_TRUSTED_KEYS, or " : "");
    return STATUS_CORRUPT;
}

static bool needs_new_signature(const Cache *cache, const Entry *entry) {
    return cache->signs_anew && !signer_has_signed(cache->signer, &entry->signature);
}

// STATUS_MISS if the tier has nothing under the key.
static Status keep_or_mend(Publication *work, const Directory *directory) {
    const Cache *cache = work->cache;
    Hit theirs;
    const Status status = look(work, directory, &cache->trust, work->judge, &theirs);
    if (status == STATUS_OK && !needs_new_signature(cache, &theirs.entry))
        return adopt(work, &theirs);
    if (status == STATUS_OK)
        return directory->root == cache->shared[0].root ? replace(work, directory) : STATUS_MISS;
    if (status != STATUS_CORRUPT) return status;
    SavedFailure kept;
    failure_save(&kept, may_replace(work, directory, theirs.path));
    // What has to stay may be a signed copy that another host has just mended the file with.
    if (kept.status == STATUS_CORRUPT &&
        look(work, directory, &cache->trust, work->judge, &theirs) == STATUS_OK)
        return adopt(work, &theirs);
    TRY(failure_restore(&kept));
    failure_append("; replacing it");
    events_fault(cache->events, theirs.path);
    return replace(work, directory);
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
