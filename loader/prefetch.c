#include "loader/prefetch.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/phase.h"
#include "base/thread.h"
#include "loader/request.h"

typedef struct {
    const char *name, *json;
} HeldEvent;

// Of the request, the thread reads only the name and the lock, which never change.
struct Prefetch {
    Prefetch *next;
    bool is_running, is_claimed;
    Pool pool;
    Events events;
    Cache cache;
    Digest keys[TARGET_CHOICES_MAX];
    Query query;
    Status status;
    Found found;
    HeldEvent *held;
    size_t held_count;
};

// For every prefetch's two flags, and the variables below.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t one_has_ended = PTHREAD_COND_INITIALIZER;
static int running;
// The last thread to finish its work, until it is joined. Each joins the one before it.
static pthread_t ending;
static bool one_is_ending;

// Joins the last thread. Before a fork it must have ended, and not just be done: see thread_finish.
static void join_ending(void) {
    if (one_is_ending) pthread_join(ending, NULL);
    one_is_ending = false;
}

// A child would have a running prefetch's locks on the cache, and no thread to give them back.
static void before_fork(void) {
    pthread_mutex_lock(&mutex);
    while (running) pthread_cond_wait(&one_has_ended, &mutex);
    join_ending();
}

static void after_fork_in_parent(void) { pthread_mutex_unlock(&mutex); }

static void after_fork_in_child(void) {
    pthread_cond_init(&one_has_ended, NULL);
    pthread_mutex_unlock(&mutex);
}

static int fork_error;

static void watch_forks(void) {
    fork_error = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static void note_end(Prefetch *prefetch) {
    pthread_mutex_lock(&mutex);
    join_ending();
    ending = pthread_self();
    one_is_ending = true;
    prefetch->is_running = false;
    running--;
    pthread_cond_broadcast(&one_has_ended);
    pthread_mutex_unlock(&mutex);
}

static void await(const Prefetch *prefetch) {
    pthread_mutex_lock(&mutex);
    while (prefetch->is_running) pthread_cond_wait(&one_has_ended, &mutex);
    join_ending();
    pthread_mutex_unlock(&mutex);
}

static Status hold(Prefetch *prefetch, const char *name, const char *json) {
    const HeldEvent event = {pool_string(&prefetch->pool, name),
                             pool_string(&prefetch->pool, json)};
    NEED(event.name && event.json);
    APPEND(&prefetch->pool, prefetch->held, prefetch->held_count, event);
    return STATUS_OK;
}

static void hold_event(const char *name, const char *json, void *user) { hold(user, name, json); }

static void *run(void *argument) {
    Prefetch *prefetch = argument;
    prefetch->status = PHASE("lookup", cache_find(&prefetch->cache, &prefetch->pool,
                                                  &prefetch->query, &prefetch->found.hit));
    note_end(prefetch);
    return NULL;
}

static void discard(Prefetch *prefetch) {
    await(prefetch);
    pool_free(&prefetch->pool);
    free(prefetch);
}

static void discard_all(Prefetch *list) {
    for (Prefetch *next; list; list = next) {
        next = list->next;
        discard(list);
    }
}

static Prefetch *find_unclaimed(Prefetch *list, const Cache *cache, const Query *query) {
    for (; list; list = list->next)
        if (!list->is_claimed && list->query.key_count == query->key_count &&
            memcmp(list->keys, query->keys, query->key_count * sizeof(Digest)) == 0 &&
            strcmp(list->cache.local.path, cache->local.path) == 0)
            return list;
    return NULL;
}

// All that reads the environment is done here, since the trainer may be changing it afterwards.
static Status prepare(const megaaot_request *request, const Wanted *wanted, Prefetch *prefetch) {
    megaaot_request quiet = {.identity = request->identity, .settings = request->settings};
    quiet.settings.given[SETTING_EVENTS] = "";
    TRY(request_open_cache(&quiet, &prefetch->pool, &prefetch->events, &prefetch->cache));
    prefetch->events.callback = hold_event;
    prefetch->events.user = prefetch;
    prefetch->found.lock = wanted->lock;
    prefetch->query = (Query){.name = wanted->identity.name,
                              .keys = prefetch->keys,
                              .judge = lookup_judge(&prefetch->found)};
    TRY(wanted_keys(&prefetch->pool, wanted, prefetch->keys, &prefetch->query.key_count));
    events_scope(&prefetch->events, wanted->identity.name, prefetch->keys[0]);
    return STATUS_OK;
}

static Status start_thread(Prefetch *prefetch) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (fork_error) return SYSTEM_FAILURE(fork_error, "cannot prepare for a fork");
    pthread_t thread;
    pthread_mutex_lock(&mutex);
    const Status status = thread_start(&thread, run, prefetch);
    prefetch->is_running = !status;
    running += prefetch->is_running;
    pthread_mutex_unlock(&mutex);
    return status;
}

static Status start(megaaot_request *request, Wanted wanted, uint32_t device_sm) {
    Prefetch *prefetch = calloc(1, sizeof *prefetch);
    NEED(prefetch);
    wanted.device_sm = device_sm;
    Status status = prepare(request, &wanted, prefetch);
    const bool is_new =
        !status && !find_unclaimed(request->prefetches, &prefetch->cache, &prefetch->query);
    if (is_new) status = start_thread(prefetch);
    if (status || !is_new) {
        discard(prefetch);
        return status;
    }
    prefetch->next = request->prefetches;
    request->prefetches = prefetch;
    request->free_prefetches = discard_all;
    return STATUS_OK;
}

static Status start_all(megaaot_request *request, const char *arch, Pool *pool) {
    Wanted wanted;
    Target gpu = {0};
    TRY(request_wanted(request, pool, &wanted));
    if (arch) TRY(target_parse(arch, &gpu));
    // The key isn't known until the reader has run, and that is for the loading thread.
    if (wanted.reader) return STATUS_OK;
    if (wanted.identity.target.sm || !wanted.identity.name) return start(request, wanted, 0);
    if (arch) return start(request, wanted, gpu.sm);
    if (!wanted.lock)
        return FAILURE(STATUS_INVALID, "with no lock file, it needs the GPU's architecture; pass "
                                       "one such as \"sm_90\"");
    for (size_t i = 0; i < wanted.lock->bundle_count; i++) {
        const Identity *locked = &wanted.lock->bundles[i].identity;
        if (identity_has_values(locked, &wanted.identity))
            TRY(start(request, wanted, locked->target.sm));
    }
    return STATUS_OK;
}

megaaot_status megaaot_prefetch(megaaot_request *request, const char *arch) {
    Status status = request_usable(request);
    if (status) return (megaaot_status)status;
    for (Prefetch **at = &request->prefetches; *at;) {
        Prefetch *prefetch = *at;
        if (!prefetch->is_claimed) {
            at = &prefetch->next;
            continue;
        }
        *at = prefetch->next;
        discard(prefetch);
    }
    Pool pool = {0};
    // NVTX reads the environment at its first range, so open one here before the thread does.
    status = PHASE("prefetch", start_all(request, arch, &pool));
    pool_free(&pool);
    if (status) failure_prefix("cannot prefetch: ");
    return (megaaot_status)status;
}

// Whether cache_find would come upon these very bytes first, with today's cache and trusted keys.
static bool is_still_stored(const Cache *cache, const Query *query, Entry *entry) {
    const double deadline = clock_now() + cache->timeout / 4;
    Pool pool = {0};
    Entry stored;
    Status status = STATUS_MISS;
    for (size_t i = 0; i < query->key_count && status == STATUS_MISS; i++)
        status = cache_peek(cache, &pool, 0, query->name, query->keys[i], deadline, &stored);
    bool is_same = !status && bytes_equal(stored.record, entry->record);
    for (size_t i = 0; is_same && i < entry->part_count; i++)
        is_same = bytes_equal(stored.parts[i].stored, entry->parts[i].stored);
    if (is_same) entry->signature = stored.signature;
    pool_free(&pool);
    return is_same;
}

bool prefetch_claim(Prefetch *list, Cache *cache, Pool *pool, const Query *query, Found *found) {
    if (!list) return false;
    pthread_mutex_lock(&mutex);
    Prefetch *prefetch = find_unclaimed(list, cache, query);
    if (prefetch) prefetch->is_claimed = true;
    pthread_mutex_unlock(&mutex);
    if (!prefetch) return false;
    await(prefetch);
    for (size_t i = 0; i < prefetch->held_count; i++)
        events_pass_on(cache->events, prefetch->held[i].name, prefetch->held[i].json);
    const bool serves =
        !prefetch->status && is_still_stored(cache, query, &prefetch->found.hit.entry);
    if (serves) {
        *found = prefetch->found;
        pool_absorb(pool, &prefetch->pool);
    }
    pool_free(&prefetch->pool);
    return serves;
}
