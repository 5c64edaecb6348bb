#include "aot/build.h"

#include <string.h>

#include "aot/manifest/values.h"
#include "aot/stage.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/phase.h"
#include "cache/publish.h"
#include "loader/lookup.h"

// Each lease that is held costs a thread and a write a second.
enum { GROUP_MAX = 64 };

typedef struct {
    BuiltBundle *built;
    Lease lease;
    bool is_done;
} Order;

typedef struct {
    Pool *pool;
    Cache *cache;
    const BuildOptions *options;
    BuildResult *result;
    Recipe recipe;
    const Lock *old_lock; // NULL if there is none that can be read
} Build;

static Batch new_batch(const Build *build, Pool *pool, bool afresh) {
    return (Batch){.pool = pool,
                   .toolkit = build->recipe.toolkit,
                   .cache = build->cache,
                   .afresh = afresh,
                   .limits = build->options->limits,
                   .reporter = build->options->reporter};
}

static Status publish(const Build *build, Pool *pool, Found *found, Order *order) {
    bool wrote;
    // What was published first stays, whatever this lock file says: others' lock files rely on it.
    found->lock = NULL;
    TRY(PHASE("publish",
              cache_publish(build->cache, pool, lookup_judge(found), &found->hit, &wrote)));
    order->built->content = found->hit.entry.content;
    order->built->bytes = entry_bytes(&found->hit.entry);
    order->built->stored_bytes = entry_stored_bytes(&found->hit.entry);
    order->is_done = true;
    return STATUS_OK;
}

// Whatever keeps a lookup from hitting, the cure is to build.
static Status use_cached(const Build *build, Order *order, bool is_repeat) {
    Pool pool = {0};
    Found found;
    const Wanted wanted = {.identity = *order->built->identity,
                           .lock = build->old_lock,
                           .to_build = true,
                           .is_repeat = is_repeat};
    Status status = STATUS_OK;
    order->built->was_cached = lookup(build->cache, &pool, &wanted, &found) == STATUS_OK;
    events_scope(build->cache->events, wanted.identity.name, order->built->key.digest);
    if (order->built->was_cached) status = publish(build, &pool, &found, order);
    pool_free(&pool);
    return status;
}

static Status store(const Build *build, Pool *pool, const Batch *batch, const Assembly *assembly,
                    Order *order) {
    Found found = {0};
    size_t count;
    TRY(assembly_finish(pool, &build->recipe, batch, assembly, &found.hit.parts, &count));
    TRY(bundle_open(pool, assembly->key.digest, found.hit.parts, count, &found.bundle));
    TRY(entry_pack(pool, assembly->key, found.hit.parts, count, &found.hit.entry));
    TRY(PHASE("store", stage_store(build->cache, &found.hit)));
    return publish(build, pool, &found, order);
}

static Status differs(const BuiltBundle *built, Digest fresh, const char *other, Digest its) {
    if (digest_equal(fresh, its)) return STATUS_OK;
    return FAILURE(STATUS_CORRUPT,
                   "bundle %s is not reproducible: compiled afresh its content is %s, and %s has "
                   "%s; look for __DATE__ or __TIME__ in its sources",
                   digest_hex(built->key.digest).text, digest_hex(fresh).text, other,
                   digest_hex(its).text);
}

static Status compare(const Build *build, Pool *pool, const Batch *batch, const Assembly *assembly,
                      Order *order) {
    Bytes *parts;
    size_t count;
    TRY(assembly_finish(pool, &build->recipe, batch, assembly, &parts, &count));
    const Digest fresh = digest_of(parts[0]);
    const LockedBundle *locked = lock_find(build->old_lock, assembly->key.digest);
    if (locked && locked->content_is_known)
        TRY(differs(order->built, fresh, build->old_lock->path, locked->content));
    return differs(order->built, fresh, "the cache", order->built->content);
}

static Status compile_group(Build *build, Batch *batch, Order **group, size_t count) {
    Assembly assemblies[GROUP_MAX];
    for (size_t i = 0; i < count; i++) {
        assemblies[i] =
            (Assembly){.identity = group[i]->built->identity, .key = group[i]->built->key};
        TRY(PHASE("unroll", assembly_begin(&build->recipe, batch, &assemblies[i])));
    }
    Status status = PHASE("compile", batch_run(batch));
    build->result->compiled += batch->compiled;
    for (size_t i = 0; i < count && batch->failed; i++)
        TRY(assembly_blame(&build->recipe, batch, &assemblies[i]));
    for (size_t i = 0; i < count && !status; i++) {
        Pool pool = {0};
        status = (batch->afresh ? compare : store)(build, &pool, batch, &assemblies[i], group[i]);
        pool_free(&pool);
        cache_lease_release(build->cache, &group[i]->lease);
    }
    return status;
}

static Status run_group(Build *build, Order **group, size_t count, bool afresh) {
    Pool pool = {0};
    Batch batch = new_batch(build, &pool, afresh);
    const Status status = compile_group(build, &batch, group, count);
    pool_free(&pool);
    return status;
}

// Takes leases in order and stops at one that is held. All builders go in the same order, so the
// first gets the whole group, and the units that its bundles share are compiled once.
static Status claim_group(const Build *build, Order *orders, size_t order_count, Order **group,
                          size_t *count) {
    for (size_t i = 0; i < order_count && *count < GROUP_MAX; i++) {
        Order *order = &orders[i];
        if (order->is_done) continue;
        const bool is_ours = cache_lease_try(build->cache, &order->lease);
        // The last holder may have finished since the first look.
        TRY(use_cached(build, order, true));
        if (order->is_done)
            cache_lease_release(build->cache, &order->lease);
        else if (is_ours)
            group[(*count)++] = order;
        else
            break;
    }
    return STATUS_OK;
}

static Status fulfil(Build *build, Order *orders, size_t count) {
    const Reporter *reporter = &build->options->reporter;
    for (size_t i = 0; i < count; i++) TRY(use_cached(build, &orders[i], false));
    for (size_t first = 0, waits = 0;;) {
        while (first < count && orders[first].is_done) first++;
        if (first == count) return STATUS_OK;
        Order *group[GROUP_MAX];
        size_t claimed = 0;
        TRY(claim_group(build, orders + first, count - first, group, &claimed));
        if (claimed) TRY(run_group(build, group, claimed, false));
        if (orders[first].is_done) continue;
        if (waits++ == 0 && reporter->message)
            reporter->message(reporter->context,
                              "waiting for another process that is building the same bundle\n");
        clock_sleep(clock_back_off((int)waits, 0.05, 1));
    }
}

static Status check(Build *build, Order *orders, size_t count) {
    Order *group[GROUP_MAX];
    for (size_t i = 0; i < count; i++) {
        group[i % GROUP_MAX] = &orders[i];
        if ((i + 1) % GROUP_MAX == 0 || i + 1 == count)
            TRY(run_group(build, group, i % GROUP_MAX + 1, true));
    }
    return STATUS_OK;
}

// Shards take runs of neighbours, which share the most units. The name turns the order, so that
// manifests with few bundles don't all fall to the first shard.
static size_t shard_of(const char *name, size_t index, size_t count, size_t shard_count) {
    const Digest turn = digest_of(bytes_of_string(name));
    return (index * shard_count / count + (size_t)(turn.bytes[0] << 8 | turn.bytes[1])) %
           shard_count;
}

static Status list_bundles(Build *build, Lock *lock) {
    const Manifest *manifest = build->recipe.manifest;
    BuildResult *result = build->result;
    Identity *identities;
    TRY(manifest_combinations(build->pool, manifest, &identities, &lock->bundle_count));
    NEW(build->pool, lock->bundles, lock->bundle_count);
    for (size_t i = 0; i < lock->bundle_count; i++) {
        BuiltBundle built = {.identity = &identities[i]};
        identities[i].revision = lock->revision;
        TRY(key_make(build->pool, built.identity, &built.key));
        // Every shard writes the same file, so none gives the digests that only it knows.
        lock->bundles[i] = (LockedBundle){.identity = identities[i],
                                          .key = built.key.digest,
                                          .content_is_known = build->options->shard_count == 1};
        if (shard_of(manifest->name, i, lock->bundle_count, build->options->shard_count) ==
            build->options->shard)
            APPEND(build->pool, result->bundles, result->bundle_count, built);
    }
    return lock_check_size(lock);
}

Status build_manifest(Pool *pool, Cache *cache, const Toolkit *toolkit, const Manifest *manifest,
                      const BuildOptions *options, BuildResult *result) {
    Build build = {.pool = pool, .cache = cache, .options = options, .result = result};
    TRY(recipe_make(pool, manifest, toolkit, options->limits.time_limit, &build.recipe));
    *result = (BuildResult){.revision = build.recipe.revision};
    Lock lock = {.path = options->lock_path, .name = manifest->name, .revision = result->revision};
    TRY(stage_old_lock(pool, options->lock_path, &build.old_lock));
    TRY(list_bundles(&build, &lock));
    Order *orders;
    NEW(pool, orders, result->bundle_count);
    for (size_t i = 0; i < result->bundle_count; i++) {
        orders[i].built = &result->bundles[i];
        TRY(cache_lease_init(cache, pool, manifest->name, result->bundles[i].key.digest,
                             &orders[i].lease));
    }
    const Status status = PHASE("build", fulfil(&build, orders, result->bundle_count));
    for (size_t i = 0; i < result->bundle_count; i++) cache_lease_release(cache, &orders[i].lease);
    TRY(status);
    if (options->check) TRY(check(&build, orders, result->bundle_count));
    for (size_t i = 0; options->shard_count == 1 && i < result->bundle_count; i++)
        lock.bundles[i].content = result->bundles[i].content;
    return lock_write(&lock);
}
