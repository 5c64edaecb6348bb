#include "loader/lookup.h"

#include <string.h>

#include "base/phase.h"
#include "bundle/read_values.h"
#include "loader/by_reads.h"
#include "loader/prefetch.h"

static bool is_recorded(const Identity *identity) { return identity_field(identity, LAYOUT_FIELD); }

static void say_where(const Cache *cache) {
    failure_append(" in %s", cache->local.directory);
    for (size_t i = 0; i < cache->shared_count; i++)
        failure_append(" or %s", cache->shared[i].root);
}

static Status explain_miss(Cache *cache, Pool *pool, const Wanted *wanted, Digest key,
                           NearestValues values_read, const char ***differing) {
    const Identity *identity = &wanted->identity;
    if (!identity->name) {
        failure_set(0, "there is no bundle %s", digest_hex(key).text);
        say_where(cache);
        failure_append("; `megaaot cache list` shows the keys that there are");
        return STATUS_MISS;
    }
    Nearest nearest = {
        .wanted = identity, .device_sm = wanted->device_sm, .is_coarse = wanted->reader != NULL};
    // Thousands of ranks can miss at once, so with a lock file the shared tiers aren't searched.
    if (!values_read.stored) cache_offer(cache, pool, !wanted->lock && !wanted->to_build, &nearest);
    const bool is_locked = wanted->lock && lock_find(wanted->lock, key);
    const double nearest_stored = nearest.found ? nearest.distance : -1;
    for (size_t i = 0; wanted->lock && !is_locked && i < wanted->lock->bundle_count; i++)
        nearest_offer(&nearest, &wanted->lock->bundles[i].identity);
    const char *sentence;
    Explanation why = {.sentence.pool = pool};
    TRY(values_read.stored ? read_values_explain(values_read.wanted, values_read.stored, &why)
                           : nearest_explain(&nearest, &why));
    APPEND(pool, why.names, why.count, NULL);
    *differing = why.names;
    TRY(text_to_string(&why.sentence, &sentence));
    const bool is_stored = values_read.stored || nearest.distance == nearest_stored;
    const char *values = fields_show(pool, identity->fields, identity->field_count);
    const Target target =
        wanted->device_sm ? (Target){wanted->device_sm, TARGET_PLAIN} : identity->target;
    failure_set(0, "there is no bundle of '%s' for %s%s%s", identity->name,
                target_name(target).text, strlen(values) < 200 && values[0] ? " with " : "",
                strlen(values) < 200 ? values : "");
    say_where(cache);
    if (sentence[0])
        failure_append(". The nearest %s differs in %s",
                       is_stored ? "stored one" : "one in the lock file", sentence);
    if (!sentence[0] && wanted->reader && identity_reads(&nearest.best, &(ReadDigests){0}))
        failure_append(". A cache has a bundle like it that its index doesn't list, which "
                       "`megaaot cache verify --repair` mends");
    if (is_recorded(identity))
        failure_append(". Record it with `megaaot record`, or set MEGAAOT_SHARED to the cache that "
                       "it was recorded into");
    else if (is_locked)
        failure_append(". %s lists it, so build it into this cache, or set MEGAAOT_SHARED to the "
                       "one that it was built into",
                       wanted->lock->path);
    else
        failure_append(". Ask for one that was built, or build this one (`megaaot build` takes "
                       "--set and --arch)");
    return STATUS_MISS;
}

static Status find(Cache *cache, Pool *pool, const Wanted *wanted, const Query *query, Found *found,
                   NearestValues *nearest) {
    if (wanted->reader) return find_by_reads(cache, pool, wanted->reader, query, found, nearest);
    if (prefetch_claim(wanted->prefetches, cache, pool, query, found)) return STATUS_OK;
    return cache_find(cache, pool, query, &found->hit);
}

Status lookup(Cache *cache, Pool *pool, const Wanted *wanted, Found *found) {
    Digest keys[TARGET_CHOICES_MAX];
    Query query = {.name = wanted->identity.name,
                   .keys = keys,
                   .judge = lookup_judge(found),
                   .must_copy = wanted->must_copy,
                   .is_repeat = wanted->is_repeat};
    TRY(wanted_keys(pool, wanted, keys, &query.key_count));
    events_scope(cache->events, query.name, keys[0]);
    found->lock = wanted->lock;
    NearestValues nearest = {0};
    Status status = PHASE("lookup", find(cache, pool, wanted, &query, found, &nearest));
    if (status == STATUS_INVALID && wanted->reader) return status;
    if (status == STATUS_OK) {
        events_scope(cache->events, found->bundle.identity.name, found->bundle.key.digest);
        EVENT(cache->events, "aot_cache_hit", ATTRIBUTE("aot_path", value_string(found->hit.path)));
    }
    if (status == STATUS_OK || wanted->is_repeat) return status;
    const char **differing = (const char *[]){NULL};
    if (status == STATUS_MISS)
        status = explain_miss(cache, pool, wanted, keys[0], nearest, &differing);
    if (status == STATUS_CORRUPT)
        failure_append("; `megaaot %s%s` replaces it",
                       is_recorded(&wanted->identity) ? "record" : "build",
                       cache->trust.count ? " --sign KEY" : "");
    const char *reason = status == STATUS_MISS      ? "absent"
                         : status == STATUS_CORRUPT ? "refused"
                                                    : "unavailable";
    EVENT(cache->events, "aot_cache_miss", ATTRIBUTE("aot_path", value_string(cache->local.path)),
          ATTRIBUTE("reason", value_string(reason)), {.name = "fields", .list = differing},
          ATTRIBUTE("detail", value_string(failure_message())));
    return status;
}
