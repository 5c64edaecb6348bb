#include "tools/command/played_ranks.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "tools/command/cli/output.h"
#include "tools/command/guard/set_aside.h"
#include "tools/command/interrupts.h"
#include "tools/command/key_log.h"
#include "tools/command/rank_search.h"

// megaaot.torch replaces it as it is imported. A process group that is made before that would wait
// for peers. It fails instead, and shows this text.
#define NO_PORT "import megaaot.torch before making a process group"

// As torchrun would, with one rank on each machine. No rank is ever met at the address.
static Status set_launchers_variables(const PlayedRanks *played, uint32_t rank) {
    LOCAL_POOL(pool);
    const char *number = pool_format(&pool, "%u", rank),
               *size = pool_format(&pool, "%u", played->size);
    NEED(number && size);
    const char *const variables[][2] = {
        {"RANK", number},          {"GROUP_RANK", number},
        {"WORLD_SIZE", size},      {"LOCAL_RANK", "0"},
        {"LOCAL_WORLD_SIZE", "1"}, {"MASTER_ADDR", "127.0.0.1"},
        {"MASTER_PORT", NO_PORT},  {"MEGAAOT_PLAYED_RANK", played->guard.folder}};
    for (size_t i = 0; i < LENGTH(variables); i++)
        if (setenv(variables[i][0], variables[i][1], 1)) return NO_MEMORY();
    return STATUS_OK;
}

// Bundles over one state share its regions, so each address counts once, at its largest.
static Status add_regions(Pool *pool, const Plan *plan, Region **regions, size_t *count) {
    for (const Region *one = plan->regions; one < plan->regions + plan->region_count; one++) {
        if (one->kind != REGION_STATE && one->kind != REGION_SCRATCH) continue;
        size_t at = 0;
        while (at < *count && (*regions)[at].address != one->address) at++;
        if (at == *count) APPEND(pool, *regions, *count, *one);
        if (one->size > (*regions)[at].size) (*regions)[at].size = one->size;
    }
    return STATUS_OK;
}

// Goes through the keys that the last run has added to the log.
static Status take_keys(PlayedRanks *played, PlayedRank *rank, Digest *outcome) {
    LOCAL_POOL(pool);
    Region *regions = NULL;
    Digest *keys;
    size_t region_count = 0;
    TRY(key_log_read(&pool, played->key_log, &played->log_bytes, &keys, &rank->bundle_count));
    for (size_t k = 0; k < rank->bundle_count; k++) {
        Wanted wanted = {.key = keys[k]};
        LOCAL_POOL(scratch);
        Found found;
        TRY(lookup(played->cache, &scratch, &wanted, &found));
        TRY(add_regions(&pool, &found.bundle.plan, &regions, &region_count));
        for (size_t i = 0; i < sizeof outcome->bytes; i++) outcome->bytes[i] ^= wanted.key.bytes[i];
    }
    for (size_t i = 0; i < region_count; i++)
        *(regions[i].kind == REGION_STATE ? &rank->state_bytes : &rank->scratch_bytes) +=
            regions[i].size;
    return STATUS_OK;
}

static Status play(void *user, uint32_t number, Digest *outcome) {
    PlayedRanks *played = user;
    PlayedRank rank = {.rank = number};
    fprintf(stderr, "megaaot: playing rank %u of %u\n", number, played->size);
    TRY(set_launchers_variables(played, number));
    const SavedFailure ended = failure_saved(played->run_trainer(played->call, &played->guard));
    TRY(set_aside_late(played->guard.folder));
    if (interrupts_have_come()) return FAILURE(STATUS_ENVIRONMENT, "it was interrupted");
    TRY_PREFIXED(failure_restore(&ended), "rank %u: ", number);
    TRY(take_keys(played, &rank, outcome));
    APPEND(played->call->pool, played->ranks, played->count, rank);
    return STATUS_OK;
}

// The trainer's megaaot.torch has written them, one on a line, as each group was made.
static Status read_strides(void *user, uint32_t **strides, size_t *count) {
    const PlayedRanks *played = user;
    Pool *pool = played->call->pool;
    const char *path = path_join(pool, played->guard.folder, "strides");
    Bytes text;
    NEED(path);
    if (!file_is_regular(path)) return STATUS_OK;
    TRY(file_read(pool, path, SIZE_MAX, &text));
    for (char *rest = (char *)text.data; rest;) {
        const uint32_t stride = (uint32_t)strtoul(strsep(&rest, "\n"), NULL, 10);
        APPEND(pool, *strides, *count, stride);
    }
    return STATUS_OK;
}

static void remove_folder(Pool *pool, const char *folder) {
    const char **names;
    size_t count = 0;
    if (directory_list(pool, folder, &names, &count)) count = 0;
    for (size_t i = 0; i < count; i++) {
        const char *path = path_join(pool, folder, names[i]);
        if (path) unlink(path);
    }
    rmdir(folder);
}

// Starts a process that tidies up if the command is killed. It wakes when the descriptor `life` is
// closed, as it is at the command's death. It has a session of its own, since a whole process group
// may be killed.
static Status start_cleaner(const PlayedRanks *played, int *life) {
    int ends[2], ended = 0;
    if (pipe2(ends, O_CLOEXEC) != 0) return SYSTEM_FAILURE(errno, "cannot make a pipe");
    const pid_t middle = fork();
    if (!middle) {
        // The second fork keeps it from being a child, for which the tracer would wait.
        const pid_t last = setsid() < 0 ? -1 : fork();
        if (last) _exit(last < 0);
        close(ends[1]);
        if (read(ends[0], &(char){0}, 1) != 0 || !file_is_directory(played->guard.folder)) _exit(0);
        if (set_aside_all(played->guard.folder))
            fprintf(stderr, "megaaot: %s\n", failure_message());
        remove_folder(played->call->pool, played->guard.folder);
        unlink(played->key_log);
        _exit(0);
    }
    close(ends[0]);
    *life = ends[1];
    if (middle > 0 && waitpid(middle, &ended, 0) == middle && !ended) return STATUS_OK;
    return FAILURE(STATUS_ENVIRONMENT, "cannot start a process; raise the limit on their number");
}

static Status play_ranks(PlayedRanks *played, bool plays_all, int *life) {
    // With no variable, the trainer finds the same local cache as the command has.
    const char *cache =
        pool_format(played->call->pool, "MEGAAOT_CACHE=%s", played->cache->local.directory);
    NEED(cache);
    TRY(caches_note_variable(&played->guard.caches, getpid(), cache));
    TRY(start_cleaner(played, life));
    return rank_search_run(&(RankSearch){played->size, plays_all, play, read_strides, played});
}

Status played_ranks_run(PlayedRanks *played, bool plays_all) {
    Pool *pool = played->call->pool;
    // The trainer may change directory, so the path must be whole.
    char key_log[PATH_MAX];
    if (!realpath(played->key_log, key_log))
        return SYSTEM_FAILURE(errno, "cannot find %s", played->key_log);
    char *folder = pool_format(pool, "%s.XXXXXX", key_log);
    NEED(folder);
    if (!mkdtemp(folder)) return SYSTEM_FAILURE(errno, "cannot create %s", folder);
    played->guard = (Guard){.folder = folder, .caches.pool = pool, .marks.pool = pool};
    LOCAL_DESCRIPTOR(life, -1);
    SavedFailure outcome = failure_saved(play_ranks(played, plays_all, &life));
    if (set_aside_all(folder)) failure_save(&outcome, STATUS_ENVIRONMENT);
    remove_folder(pool, folder);
    return failure_restore(&outcome);
}

void played_ranks_write_json(Json *json, const PlayedRanks *played) {
    if (!played->count) return;
    json_begin_array(json, "ranks");
    for (const PlayedRank *one = played->ranks; one < played->ranks + played->count; one++) {
        json_begin_object(json, NULL);
        json_count(json, "rank", one->rank);
        json_count(json, "bundles", one->bundle_count);
        json_count(json, "state_bytes", one->state_bytes);
        json_count(json, "scratch_bytes", one->scratch_bytes);
        json_end_object(json);
    }
    json_end_array(json);
}

void played_ranks_print(const PlayedRanks *played) {
    for (const PlayedRank *one = played->ranks; one < played->ranks + played->count; one++)
        printf("rank %u: %zu bundle%s, in %s of GPU memory (state %s, scratch %s)\n", one->rank,
               one->bundle_count, plural(one->bundle_count),
               show_size(one->state_bytes + one->scratch_bytes).text,
               show_size(one->state_bytes).text, show_size(one->scratch_bytes).text);
    if (played->count && played->count < played->size)
        printf("The other %zu of the %u ranks lie between ranks that load the same, and are taken "
               "to as well; --every-rank plays them too\n",
               played->size - played->count, played->size);
}
