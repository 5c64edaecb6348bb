// One operation of the cache on a synthetic entry, with the settings of the environment.
//
//   client publish NUMBER VARIANT   stores and publishes, as a build does; prints the winning
//   variant client find NUMBER              prints the variant client lease COUNT PATIENCE takes
//   the leases of keys 0 to COUNT-1, prints "held" and how
//                                   many times it had to wait, and keeps them until its input ends
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "cache/publish.h"
#include "tests/cluster/synthetic.h"

static Status show(const Hit *hit, uint32_t number) {
    uint32_t variant;
    if (!synthetic_check(hit, number, &variant)) abort();
    printf("%u\n", variant);
    return STATUS_OK;
}

static Status publish(Cache *cache, Pool *pool, uint32_t number, uint32_t variant) {
    Hit hit;
    bool wrote;
    TRY(synthetic_make(pool, number, variant, &hit));
    TRY(cache_store_local(cache, &hit.entry));
    TRY(cache_publish(cache, pool, (Judge){0}, &hit, &wrote));
    return show(&hit, number);
}

static Status find(Cache *cache, Pool *pool, uint32_t number) {
    Hit hit;
    TRY(synthetic_find(cache, pool, number, &hit));
    return show(&hit, number);
}

static Status lease(Cache *cache, Pool *pool, uint32_t count, double patience) {
    Lease *leases;
    NEW(pool, leases, count);
    cache->lease_patience = patience;
    unsigned waited = 0;
    for (uint32_t i = 0; i < count; i++) {
        Key key;
        TRY(synthetic_key(pool, i, &key));
        TRY(cache_lease_init(cache, pool, synthetic_name(i), key.digest, &leases[i]));
        if (cache_lease_try(cache, &leases[i])) continue;
        waited++;
        while (!cache_lease_try(cache, &leases[i])) clock_sleep(0.1);
    }
    printf("held %u\n", waited);
    fflush(stdout);
    while (getchar() != EOF) continue;
    for (uint32_t i = 0; i < count; i++) cache_lease_release(cache, &leases[i]);
    return STATUS_OK;
}

static Status run(Pool *pool, int count, char **arguments) {
    if (count < 3) return FAILURE(STATUS_INVALID, "see the top of client.c");
    const Settings settings = {0};
    const uint32_t number = (uint32_t)strtoul(arguments[2], NULL, 10);
    const double value = count > 3 ? strtod(arguments[3], NULL) : 0;
    Events events;
    Cache cache;
    TRY(events_open(pool, &settings, &events));
    TRY(cache_open(pool, &settings, &events, &cache));
    if (strcmp(arguments[1], "publish") == 0) return publish(&cache, pool, number, (uint32_t)value);
    if (strcmp(arguments[1], "lease") == 0) return lease(&cache, pool, number, value);
    return find(&cache, pool, number);
}

int main(int count, char **arguments) {
    Pool pool = {0};
    const Status status = run(&pool, count, arguments);
    if (status) fprintf(stderr, "client: %s\n", failure_message());
    pool_free(&pool);
    return (int)status;
}
