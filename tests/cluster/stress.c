// stress ROOT_A ROOT_B SCRATCH ROUNDS
//
// Writers, readers and collectors, each a process, on one shared directory that is seen through two
// mounts. They keep in common memory what each key has been promised, and hold every lookup to it.
// Prints counts as JSON, and fails if a promise was broken or the run proved nothing.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "cache/collect.h"
#include "cache/publish.h"
#include "tests/cluster/synthetic.h"

enum { WRITERS = 16, READERS = 64, COLLECTORS = 2, READERS_PER_NODE = 8, MAX_AGE = 3600 };

// In each round, all writers race for one key, and then each has a key of every kind.
typedef enum { PINNED, DISCARDED, REPUBLISHED, PINNED_LATE, KINDS } Kind;
enum { KEYS_PER_ROUND = 1 + WRITERS * KINDS };

typedef enum {
    PROMISE_NONE,
    // It was saved after it had grown old, so a collector may move it aside and put it back.
    PROMISE_KEPT,
    PROMISE_ALWAYS_THERE,
} Promise;

typedef struct {
    _Atomic unsigned publishes, races_lost, hits, misses, collected, retries, gave_up, moved_aside;
    _Atomic unsigned promised, crashes, wrong, two_winners, lost;
    pthread_barrier_t start_of_round;
    _Atomic unsigned round;
    _Atomic bool is_over;
    struct {
        _Atomic unsigned promise, variants; // a bit for each variant that was seen
    } keys[];
} Board;

static Board *board;
static uint32_t rounds;

static void blame(_Atomic unsigned *count, uint32_t number, const char *what) {
    ++*count;
    fprintf(stderr, "stress: key %u: %s\n", number, what);
}

// A failure that is reported breaks no promise, so the caller counts it and tries again.
static bool gave_up(Status status) {
    if (status != STATUS_ENVIRONMENT) return false;
    fprintf(stderr, "stress: %s\n", failure_message());
    if (++board->gave_up > 200) _exit(1);
    return true;
}

static void judge(Status status, const Hit *hit, uint32_t number, bool has_one_winner) {
    uint32_t variant;
    if (status)
        blame(&board->wrong, number, failure_message());
    else if (!synthetic_check(hit, number, &variant))
        blame(&board->wrong, number, "wrong bytes");
    else if (has_one_winner && (board->keys[number].variants |= 1U << variant) != 1U << variant)
        blame(&board->two_winners, number, "two winners");
}

static bool is_raced(uint32_t number) { return number % KEYS_PER_ROUND == 0; }

static void publish(Cache *cache, Pool *pool, uint32_t number, uint32_t variant) {
    Hit hit;
    bool wrote = false;
    Status status;
    do {
        status = synthetic_make(pool, number, variant, &hit);
        if (!status) status = cache_publish(cache, pool, (Judge){0}, &hit, &wrote);
    } while (gave_up(status));
    judge(status, &hit, number, is_raced(number));
    board->publishes++;
    board->races_lost += is_raced(number) && !wrote;
}

static Digest key_of(Pool *pool, uint32_t number) {
    Key key;
    if (synthetic_key(pool, number, &key)) abort();
    return key.digest;
}

static void make_old(const Cache *cache, Pool *pool, uint32_t number) {
    const char *path =
        shared_path(pool, cache->shared[0].root, synthetic_name(number), key_of(pool, number));
    const struct timespec then = {.tv_sec = (time_t)(clock_wall() - 2 * MAX_AGE)};
    while (utimensat(AT_FDCWD, path, (struct timespec[]){then, then}, 0) != 0 && errno != ENOENT)
        clock_sleep(0.01);
}

// Returns whether the tier holds the key, as `cache pin` reports it.
static bool pin(const Cache *cache, Pool *pool, uint32_t number) {
    const Digest key = key_of(pool, number);
    const PinSet set = {synthetic_name(number), &key, 1};
    Status status;
    do {
        const Directory directory = cache_directory(cache, cache->shared[0].root);
        Entry entry;
        status = collect_pin(cache, pool, directory.root, set, &(int64_t){0});
        if (!status)
            status = shared_get_afresh(&directory, pool, set.name, key, &cache->trust, &entry);
    } while (gave_up(status));
    return status == STATUS_OK;
}

static void write_round(Cache *cache, Pool *pool, uint32_t round, uint32_t writer) {
    const uint32_t raced = round * KEYS_PER_ROUND, own = raced + 1 + writer * KINDS;
    publish(cache, pool, raced, 1 + writer);
    board->keys[raced].promise = PROMISE_ALWAYS_THERE;
    for (uint32_t kind = 0; kind < KINDS; kind++) publish(cache, pool, own + kind, 1);
    board->keys[own + PINNED].promise = PROMISE_ALWAYS_THERE;
    if (!pin(cache, pool, own + PINNED)) blame(&board->lost, own + PINNED, "gone before its pin");
    for (uint32_t kind = 0; kind < KINDS; kind++) make_old(cache, pool, own + kind);
    // So that what follows meets the collectors at every stage of their work.
    clock_sleep((double)(random_bits() % 300) / 1000);
    publish(cache, pool, own + REPUBLISHED, 2);
    board->keys[own + REPUBLISHED].promise = PROMISE_KEPT;
    if (pin(cache, pool, own + PINNED_LATE)) board->keys[own + PINNED_LATE].promise = PROMISE_KEPT;
}

static void run_writer(Cache *cache, uint32_t writer) {
    for (uint32_t round = 0; round < rounds; round++) {
        pthread_barrier_wait(&board->start_of_round);
        board->round = round;
        Pool pool = {0};
        write_round(cache, &pool, round, writer);
        pool_free(&pool);
    }
}

static Status read_shared(const Cache *cache, Pool *pool, uint32_t number, Hit *hit) {
    const Directory directory = cache_directory(cache, cache->shared[0].root);
    const Digest key = key_of(pool, number);
    hit->path = directory.root;
    const Status status =
        shared_get(&directory, pool, synthetic_name(number), key, &cache->trust, &hit->entry);
    return cache_accept(pool, (Judge){0}, status, key, hit);
}

static void look_up(Cache *cache, uint32_t number, bool through_local) {
    const Promise promise = board->keys[number].promise;
    Pool pool = {0};
    Hit hit;
    Status status;
    do
        status = through_local ? synthetic_find(cache, &pool, number, &hit)
                               : read_shared(cache, &pool, number, &hit);
    while (gave_up(status));
    if (status != STATUS_MISS)
        judge(status, &hit, number, is_raced(number));
    else if (promise == PROMISE_ALWAYS_THERE)
        blame(&board->lost, number, "it is missing");
    else if (promise == PROMISE_KEPT)
        board->moved_aside++;
    ++*(status ? &board->misses : &board->hits);
    pool_free(&pool);
}

// Some lookups are for keys yet to come, so that the mounts remember them as absent.
static void run_reader(Cache *cache, uint32_t reader) {
    (void)reader;
    while (!board->is_over) {
        const uint32_t open = board->round + 2 < rounds ? board->round + 2 : rounds;
        uint32_t number = (uint32_t)(random_bits() % (open * KEYS_PER_ROUND));
        if (random_bits() % 4 == 0) number -= number % KEYS_PER_ROUND;
        const double start = clock_now();
        look_up(cache, number, random_bits() % 4 == 0);
        // 64 readers that never paused would starve the writers of a small machine.
        clock_sleep(0.05 + 6 * (clock_now() - start));
    }
}

static void collect(const Cache *cache) {
    Pool pool = {0};
    Collection collection;
    Status status = collect_plan(cache, &pool, cache->shared[0].root, (Limits){UINT64_MAX, MAX_AGE},
                                 NULL, &collection);
    if (!status) status = collect_remove(cache, &pool, false, &collection);
    for (size_t i = 0; !status && i < collection.listing.count; i++)
        board->collected += collection.listing.items[i].to_remove;
    if (status && !gave_up(status)) blame(&board->wrong, 0, failure_message());
    pool_free(&pool);
}

static void run_collector(Cache *cache, uint32_t collector) {
    (void)collector;
    for (bool is_last = false; !is_last; clock_sleep(0.01)) {
        is_last = board->is_over;
        collect(cache);
    }
}

static void run_audit(Cache *cache, uint32_t mount) {
    for (uint32_t number = 0; number < rounds * KEYS_PER_ROUND; number++) {
        if (board->keys[number].promise == PROMISE_NONE) continue;
        board->keys[number].promise = PROMISE_ALWAYS_THERE;
        board->promised += mount == 0;
        look_up(cache, number, false);
    }
}

static void count_event(const char *name, const char *json, void *user) {
    (void)json, (void)user;
    board->retries += bytes_equal(bytes_of_string(name), bytes_of_string("aot_retry"));
}

typedef struct {
    const char *name;
    void (*run)(Cache *cache, uint32_t index);
    uint32_t count, per_node;
} Role;

// Nodes alternate between the mounts, and each has a local cache.
static void start(Role role, char **arguments) {
    for (uint32_t i = 0; i < role.count; i++) {
        const pid_t child = fork();
        board->crashes += child < 0;
        if (child) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        const uint32_t node = i / role.per_node;
        Pool pool = {0};
        const Settings settings = {
            {[SETTING_SHARED] = arguments[1 + node % 2],
             [SETTING_CACHE] = pool_format(&pool, "%s/%s%u", arguments[3], role.name, node),
             [SETTING_TRUSTED_KEYS] = "",
             [SETTING_TIMEOUT] = "10m"}};
        Events events = {.callback = count_event};
        Cache cache;
        if (gave_up(cache_open(&pool, &settings, &events, &cache))) _exit(1);
        role.run(&cache, i);
        _exit(0);
    }
}

// The other writers would wait for ever for one that crashed, so a crash ends the run.
static void wait_for(uint32_t count) {
    for (int status; count > 0 && !board->crashes && wait(&status) > 0; count--)
        board->crashes += status != 0;
}

int main(int count, char **arguments) {
    rounds = count == 5 ? (uint32_t)strtoul(arguments[4], NULL, 10) : 0;
    if (rounds == 0) return fputs("usage: stress ROOT_A ROOT_B SCRATCH ROUNDS\n", stderr), 2;
    board = mmap(NULL, sizeof *board + (size_t)rounds * KEYS_PER_ROUND * sizeof board->keys[0],
                 PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (board == MAP_FAILED) return perror("stress"), 1;
    pthread_barrierattr_t across_processes;
    pthread_barrierattr_init(&across_processes);
    pthread_barrierattr_setpshared(&across_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->start_of_round, &across_processes, WRITERS);
    start((Role){"reader", run_reader, READERS, READERS_PER_NODE}, arguments);
    start((Role){"collector", run_collector, COLLECTORS, 1}, arguments);
    start((Role){"writer", run_writer, WRITERS, 1}, arguments);
    wait_for(WRITERS);
    board->is_over = true;
    wait_for(READERS + COLLECTORS);
    start((Role){"audit", run_audit, 2, 1}, arguments);
    wait_for(2);
    printf("{\"rounds\": %u", rounds);
#define PRINT(name) printf(", \"" #name "\": %u", board->name)
    PRINT(publishes), PRINT(races_lost), PRINT(hits), PRINT(misses), PRINT(collected);
    PRINT(retries), PRINT(gave_up), PRINT(moved_aside), PRINT(promised), PRINT(crashes);
    PRINT(wrong), PRINT(two_winners), PRINT(lost);
    puts("}");
    const bool is_broken = board->crashes || board->wrong || board->two_winners || board->lost;
    return is_broken || !board->collected || !board->races_lost || !board->promised;
}
