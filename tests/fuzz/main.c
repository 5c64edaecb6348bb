// The long run: each target in turn, in a process of its own. docs/fuzzing.md has the command.
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/suggest.h"
#include "tests/fuzz/engine.h"

static Status run(const FuzzTarget *target, const Samples *samples, FuzzOptions options) {
    FuzzResult result;
    TRY(fuzz(target, samples, options, &result));
    printf("%s: %" PRIu64 " runs in %.0f s of CPU time, %" PRIu64
           " taken, %zu edges, %zu inputs kept\n",
           target->name, result.runs, result.seconds, result.taken, result.edges, result.corpus);
    return result.edges ? STATUS_OK
                        : FAILURE(STATUS_INVALID, "nothing guided it; add --config=fuzz");
}

// Returns in both processes. `is_child` tells them apart.
static Status run_apart(const FuzzTarget *target, const Samples *samples, FuzzOptions options,
                        bool *is_child) {
    int ended;
    const pid_t child = fork();
    if (child < 0) return SYSTEM_FAILURE(errno, "cannot fork");
    *is_child = child == 0;
    if (*is_child) return run(target, samples, options);
    if (waitpid(child, &ended, 0) < 0) return SYSTEM_FAILURE(errno, "cannot wait");
    if (ended == 0) return STATUS_OK;
    return FAILURE(STATUS_CORRUPT,
                   "%s %s; its last input is %s/input, and its next run starts there", target->name,
                   WIFSIGNALED(ended) && WTERMSIG(ended) == SIGPROF ? "took too long" : "failed",
                   options.directory);
}

static Status find_target(const char *name, const FuzzTarget **found) {
    Suggestion suggestion = {.wanted = name};
    for (size_t i = 0; (*found = fuzz_targets[i]); i++) {
        if (strcmp((*found)->name, name) == 0) return STATUS_OK;
        suggestion_offer(&suggestion, (*found)->name);
    }
    failure_set(0, "there is no target '%s'", name);
    suggestion_explain(&suggestion);
    return STATUS_INVALID;
}

static Status run_all(Pool *pool, int count, char **words) {
    const double seconds = count > 2 ? strtod(words[2], NULL) : 0;
    if (!(seconds > 0) || words[1][0] != '/')
        return FAILURE(STATUS_INVALID, "usage: fuzz /DIRECTORY SECONDS [TARGET...]");
    Samples samples;
    TRY(samples_read(pool, &samples));
    bool is_child = false;
    for (int i = 0; !is_child && (count > 3 ? 3 + i < count : fuzz_targets[i] != NULL); i++) {
        const FuzzTarget *target;
        TRY(find_target(count > 3 ? words[3 + i] : fuzz_targets[i]->name, &target));
        const FuzzOptions options = {path_join(pool, words[1], target->name), random_bits(),
                                     UINT64_MAX, seconds};
        NEED(options.directory);
        TRY(run_apart(target, &samples, options, &is_child));
    }
    return STATUS_OK;
}

int main(int count, char **words) {
    Pool pool = {0};
    const Status status = run_all(&pool, count, words);
    if (status) fprintf(stderr, "fuzz: %s\n", failure_message());
    pool_free(&pool);
    return (int)status;
}
