#include "tools/command/cache/each_tier.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tools/command/cli/output.h"
#include "tools/command/cli/printable.h"

static Status find_root(TimedIo *io) {
    if (access(io->path, F_OK) == 0) return STATUS_OK;
    failure_set(errno, "cannot open the shared cache %s", io->path);
    if (failure_errno() == ENOENT)
        failure_append("; check the path and the mount, or build into it first");
    return STATUS_ENVIRONMENT;
}

// A mistyped or unmounted directory would otherwise look like a healthy, empty cache.
static Status check_exists(const Tier *tier) {
    const Directory directory = cache_directory(tier->cache, tier->root);
    return directory_run(&directory, tier->pool, "list", find_root, &(TimedIo){.path = tier->root});
}

static Status visit_tier(Tier tier, Status (*visit)(const Tier *tier)) {
    LOCAL_POOL(pool);
    Text text = {.pool = &pool};
    Skipped skipped = {.pool = &pool};
    tier.pool = &pool;
    tier.skipped = &skipped;
    tier.text = &text;
    const char *kind = tier.root ? "shared" : "local";
    tier.path = tier.root ? tier.root : tier.cache->local.directory;
    json_begin_object(tier.json, NULL);
    json_string(tier.json, "tier", kind);
    json_string(tier.json, "path", tier.path);
    Status status = tier.root ? check_exists(&tier) : STATUS_OK;
    if (!status) status = visit(&tier);
    // Warn of what was skipped. If the visit succeeded, the first cause is the failure instead.
    for (size_t i = !status; i < skipped.count; i++) print_warning(skipped.causes[i]);
    if (!status) status = skipped_result(&skipped);
    if (status) json_string(tier.json, "error", failure_message());
    json_end_object(tier.json);
    if (!tier.call->json && (text.size || !status))
        printf("%s cache %s\n%s", kind, printable(&pool, tier.path), text_string(&text));
    return status;
}

Status for_each_tier(Invocation *call, const char *by_default, Status (*visit)(const Tier *tier),
                     void *context) {
    const char *which = option_value(call, "tier") ? option_value(call, "tier") : by_default;
    const bool all = strcmp(which, "all") == 0, local = all || strcmp(which, "local") == 0,
               shared = all || strcmp(which, "shared") == 0;
    if (!local && !shared)
        return FAILURE(STATUS_INVALID, "--tier takes local, shared or all, not '%s'", which);
    Json json = result_begin(call);
    Tier tier = {.call = call, .json = &json, .context = context};
    TRY(open_cache(call, &tier.cache));
    if (!local && tier.cache->shared_count == 0)
        return FAILURE(STATUS_INVALID,
                       "there is no shared cache; give --shared, or set MEGAAOT_SHARED");
    SavedFailure first = {0};
    json_begin_array(&json, "tiers");
    for (size_t i = !local; i <= (shared ? tier.cache->shared_count : 0); i++) {
        tier.root = i ? tier.cache->shared[i - 1].root : NULL;
        const Status status = visit_tier(tier, visit);
        if (status && first.status) print_warning(failure_message());
        if (status && !first.status) failure_save(&first, status);
    }
    json_end_array(&json);
    TRY(result_print(call, &json));
    return failure_restore(&first);
}

Status tier_list(const Tier *tier, Collection *collection) {
    return collect_plan(tier->cache, tier->pool, tier->root, (Limits){UINT64_MAX, INFINITY},
                        tier->skipped, collection);
}

Status tier_read(const Tier *tier, Pool *pool, const ListedEntry *item, const Trust *trust,
                 Hit *hit) {
    const Database database = cache_local(tier->cache);
    const Directory directory = cache_directory(tier->cache, tier->root);
    NEED(hit->path =
             tier->root ? shared_path(pool, tier->root, item->name, item->key) : database.path);
    if (tier->root) return shared_get(&directory, pool, item->name, item->key, trust, &hit->entry);
    return local_get(&database, pool, item->key, trust, &hit->entry);
}
