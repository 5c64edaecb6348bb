#include "tests/fuzz/engine.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"
#include "tests/fuzz/coverage.h"
#include "tests/fuzz/mutate.h"

enum { INPUT_SECONDS_MAX = 30 };

typedef struct {
    const FuzzTarget *target;
    const Samples *samples;
    const char *input_path, *corpus_path;
    int input;
    // Most mutants are refused early, and so are theirs. Those that were taken get half the turns.
    Corpus taken, all;
    uint64_t costliest_seed;
} Fuzzer;

typedef struct {
    bool is_taken, is_new;
    uint64_t blocks;
} Outcome;

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void set_alarm(int seconds) {
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = seconds}, NULL);
}

static Status run_one(const Fuzzer *fuzzer, Bytes bytes, Outcome *outcome) {
    if (pwrite(fuzzer->input, bytes.data, bytes.size, 0) != (ssize_t)bytes.size ||
        ftruncate(fuzzer->input, (off_t)bytes.size) != 0)
        return SYSTEM_FAILURE(errno, "cannot write %s", fuzzer->input_path);
    Pool pool = {0};
    uint8_t *exact = pool_resize(&pool, NULL, bytes.size);
    NEED(exact);
    memcpy(exact, bytes.data, bytes.size);
    failure_set(0, "%s", "");
    set_alarm(INPUT_SECONDS_MAX);
    coverage_start();
    const Input input = {&pool, fuzzer->samples, {exact, bytes.size}, fuzzer->input_path};
    outcome->is_taken = fuzzer->target->run(&input) == STATUS_OK;
    outcome->is_new = coverage_stop(&outcome->blocks);
    pool_free(&pool);
    return STATUS_OK;
}

static Status keep(Fuzzer *fuzzer, Bytes bytes, Outcome outcome) {
    Corpus *all = &fuzzer->all, *taken = &fuzzer->taken;
    TRY(corpus_add(all, bytes));
    if (outcome.is_taken) APPEND(all->pool, taken->items, taken->count, all->items[all->count - 1]);
    return STATUS_OK;
}

static Status save(const Fuzzer *fuzzer, Bytes bytes) {
    const char *path =
        path_join(fuzzer->all.pool, fuzzer->corpus_path, digest_hex(digest_of(bytes)).text);
    NEED(path);
    // Not file_replace, which would wait for the disk.
    const int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (file < 0) return SYSTEM_FAILURE(errno, "cannot write %s", path);
    const Status status = file_write_open(file, path, bytes);
    close(file);
    return status;
}

static Status start(Pool *pool, Fuzzer *fuzzer, FuzzResult *result) {
    Corpus seeds = {.pool = pool};
    Samples earlier = {0};
    Outcome outcome;
    TRY(fuzzer->target->seed(fuzzer->samples, &seeds));
    if (seeds.count == 0) return FAILURE(STATUS_INVALID, "no sample suits this target");
    TRY(samples_add(pool, fuzzer->input_path, &earlier));
    TRY(samples_add(pool, fuzzer->corpus_path, &earlier));
    TRY(run_one(fuzzer, earlier.files[0].bytes, &outcome));
    for (size_t i = 0; i < seeds.count; i++) {
        TRY(run_one(fuzzer, seeds.items[i], &outcome));
        TRY(keep(fuzzer, seeds.items[i], outcome));
        result->seeds++;
        result->seeds_taken += outcome.is_taken;
        if (outcome.blocks > fuzzer->costliest_seed) fuzzer->costliest_seed = outcome.blocks;
    }
    for (size_t i = 1; i < earlier.file_count; i++) {
        TRY(run_one(fuzzer, earlier.files[i].bytes, &outcome));
        if (outcome.is_new) TRY(keep(fuzzer, earlier.files[i].bytes, outcome));
    }
    return STATUS_OK;
}

static Status explore(Pool *pool, Fuzzer *fuzzer, FuzzOptions options, FuzzResult *result) {
    Mutant *mutant;
    NEW(pool, mutant, 1);
    mutant->random = options.seed;
    TRY(start(pool, fuzzer, result));
    const double started = cpu_seconds();
    while (result->runs < options.runs && result->seconds < options.seconds) {
        const Corpus *all = &fuzzer->all,
                     *from = fuzzer->taken.count && result->runs % 2 ? &fuzzer->taken : all;
        const Bytes parent = from->items[mutant_below(mutant, from->count)];
        mutate(mutant, fuzzer->target->is_text, parent,
               all->items[mutant_below(mutant, all->count)]);
        const Bytes bytes = {mutant->data, mutant->size};
        Outcome outcome;
        TRY(run_one(fuzzer, bytes, &outcome));
        result->runs++;
        result->taken += outcome.is_taken && !bytes_equal(bytes, parent);
        result->seconds = cpu_seconds() - started;
        // Slow parents would take all the time.
        if (!outcome.is_new || outcome.blocks > 4 * fuzzer->costliest_seed + 10000) continue;
        TRY(keep(fuzzer, bytes, outcome));
        TRY(save(fuzzer, bytes));
    }
    result->edges = coverage_edges();
    result->corpus = fuzzer->all.count;
    return STATUS_OK;
}

static Status fuzz_in(Pool *pool, Fuzzer *fuzzer, FuzzOptions options, FuzzResult *result) {
    NEED(fuzzer->input_path = path_join(pool, options.directory, "input"));
    NEED(fuzzer->corpus_path = path_join(pool, options.directory, "corpus"));
    TRY(directory_create(fuzzer->corpus_path));
    fuzzer->input = open(fuzzer->input_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fuzzer->input < 0) return SYSTEM_FAILURE(errno, "cannot write %s", fuzzer->input_path);
    const Status status = explore(pool, fuzzer, options, result);
    close(fuzzer->input);
    return status;
}

Status fuzz(const FuzzTarget *target, const Samples *samples, FuzzOptions options,
            FuzzResult *result) {
    Pool pool = {0};
    Fuzzer fuzzer = {target, samples, .all.pool = &pool};
    *result = (FuzzResult){0};
    const Status status = fuzz_in(&pool, &fuzzer, options, result);
    set_alarm(0);
    pool_free(&pool);
    return status;
}
