// `megaaot record`: runs a program so that it records its steps, then publishes and locks them.
#include <errno.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "aot/stage.h"
#include "base/file.h"
#include "bundle/rank_group.h"
#include "cache/publish.h"
#include "tools/command/cli/output.h"
#include "tools/command/cli/selection.h"
#include "tools/command/guard/tracer.h"
#include "tools/command/interrupts.h"
#include "tools/command/key_log.h"
#include "tools/command/played_ranks.h"

// The bundles of one program that the trainer used.
typedef struct {
    Lock lock;
    uint64_t *stored_bytes; // in the order in which they were used
} Used;

typedef struct {
    Invocation *call;
    Cache *cache;
    Used *programs;
    size_t program_count;
    PlayedRanks played;
} Recording;

// Sets the variable to the paths, made absolute, since the trainer may change directory.
static Status export_paths(Pool *pool, const char *variable, const char *const *paths,
                           size_t count) {
    char here[PATH_MAX];
    if (!getcwd(here, sizeof here))
        return SYSTEM_FAILURE(errno, "cannot name the current directory");
    Text text = {.pool = pool};
    for (size_t i = 0; i < count; i++) {
        const char *path = path_join(pool, here, paths[i]);
        NEED(path);
        text_format(&text, "%s%s", i ? ":" : "", path);
    }
    const char *value;
    TRY(text_to_string(&text, &value));
    return setenv(variable, value, 1) == 0 ? STATUS_OK : NO_MEMORY();
}

static Status set_environment(const Recording *recording, const char *key_log) {
    Pool *pool = recording->call->pool;
    const char **shared;
    size_t count;
    char self[PATH_MAX];
    TRY(settings_list(pool, &recording->call->settings, SETTING_SHARED, &shared, &count));
    TRY(export_paths(pool, "MEGAAOT_SHARED", shared, count));
    // Named, the cache would lose the read-only default beside it.
    if (!recording->cache->image.path)
        TRY(export_paths(pool, "MEGAAOT_CACHE", &recording->cache->local.directory, 1));
    TRY(export_paths(pool, "MEGAAOT_KEY_LOG", &key_log, 1));
    const char *key = option_value(recording->call, "sign");
    if (key) TRY(export_paths(pool, "MEGAAOT_SIGNING_KEY", &key, 1));
    if (setenv("MEGAAOT_ON_MISS", "record", 1) || unsetenv("MEGAAOT_DISABLE") ||
        unsetenv("MEGAAOT_PLAYED_RANK") ||
        (realpath("/proc/self/exe", self) && setenv("MEGAAOT_COMMAND", self, 0)))
        return NO_MEMORY();
    return STATUS_OK;
}

static Status run_unguarded(const Trainer *trainer, int *ended) {
    posix_spawn_file_actions_t actions;
    if (posix_spawn_file_actions_init(&actions)) return NO_MEMORY();
    const char *program = trainer->words[0];
    pid_t child = 0;
    int error = 0;
    if (trainer->prints_to_stderr)
        error = posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    if (!error) error = posix_spawnp(&child, program, &actions, NULL, trainer->words, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error) return (failure_set(error, "cannot run %s", program), STATUS_INVALID);
    trainer->on_child(child);
    const pid_t found = waitpid(child, ended, 0);
    trainer->on_child(0);
    return found < 0 ? SYSTEM_FAILURE(errno, "cannot wait for %s", program) : STATUS_OK;
}

// Only a played rank has a `guard`.
static Status run_trainer(const Invocation *call, Guard *guard) {
    char **words;
    NEW(call->pool, words, call->operand_count + 1);
    memcpy((void *)words, (const void *)call->operands, call->operand_count * sizeof *words);
    // With --json, stdout holds the result alone.
    const Trainer trainer = {words, .prints_to_stderr = call->json, interrupts_forward};
    int ended = 0;
    TRY(guard ? tracer_run(guard, &trainer, &ended) : run_unguarded(&trainer, &ended));
    if (WIFEXITED(ended) && WEXITSTATUS(ended) == 0) return STATUS_OK;
    return FAILURE(
        STATUS_COMPILE,
        "%s ended with %s %d, so no lock file is written; what it recorded stays in the cache",
        call->operands[0], WIFSIGNALED(ended) ? "signal" : "code",
        WIFSIGNALED(ended) ? WTERMSIG(ended) : WEXITSTATUS(ended));
}

static Status note_bundle(Recording *recording, const Entry *entry) {
    Pool *pool = recording->call->pool;
    LockedBundle bundle = {
        .key = entry->key.digest, .content_is_known = true, .content = entry->content};
    TRY(key_parse(pool, entry->key.text, &bundle.identity));
    size_t index = 0;
    while (index < recording->program_count &&
           (strcmp(recording->programs[index].lock.name, bundle.identity.name) != 0 ||
            !digest_equal(recording->programs[index].lock.revision, bundle.identity.revision)))
        index++;
    const Used first_use = {
        .lock = {.name = bundle.identity.name, .revision = bundle.identity.revision}};
    if (index == recording->program_count)
        APPEND(pool, recording->programs, recording->program_count, first_use);
    Used *used = &recording->programs[index];
    size_t count = used->lock.bundle_count;
    APPEND(pool, used->stored_bytes, count, entry_stored_bytes(entry));
    APPEND(pool, used->lock.bundles, used->lock.bundle_count, bundle);
    return STATUS_OK;
}

// Publishes every bundle in the log: one that hit in the local cache may not be shared yet.
static Status publish_used(Recording *recording, const char *key_log) {
    Pool *pool = recording->call->pool;
    Digest *keys;
    size_t offset = 0, count;
    TRY(key_log_read(pool, key_log, &offset, &keys, &count));
    for (size_t i = 0; i < count; i++) {
        Wanted wanted = {.key = keys[i]};
        LOCAL_POOL(scratch);
        Found found;
        bool wrote;
        TRY(lookup(recording->cache, &scratch, &wanted, &found));
        TRY(cache_publish(recording->cache, &scratch, lookup_judge(&found), &found.hit, &wrote));
        TRY(note_bundle(recording, &found.hit.entry));
    }
    return STATUS_OK;
}

static Status report(const Recording *recording, const Used *used) {
    const Invocation *call = recording->call;
    const Lock *lock = &used->lock;
    Json json = result_begin(call);
    json_string(&json, "name", lock->name);
    json_string(&json, "revision", digest_hex(lock->revision).text);
    json_string(&json, "lock", lock->path);
    json_begin_array(&json, "bundles");
    if (!call->json) printf("%s, revision %s\n", lock->name, digest_hex(lock->revision).text);
    for (size_t i = 0; i < lock->bundle_count; i++) {
        const LockedBundle *bundle = &lock->bundles[i];
        json_begin_object(&json, NULL);
        identity_write_json(&json, bundle->key, &bundle->identity);
        json_string(&json, "digest", digest_hex(bundle->content).text);
        json_count(&json, "stored_bytes", used->stored_bytes[i]);
        json_end_object(&json);
        if (!call->json)
            printf("  %s\n", identity_show(call->pool, bundle->key, &bundle->identity,
                                           used->stored_bytes[i]));
    }
    json_end_array(&json);
    played_ranks_write_json(&json, &recording->played);
    if (call->json) return result_print(call, &json);
    printf("%zu bundle%s; the lock file is %s\n", lock->bundle_count, plural(lock->bundle_count),
           lock->path);
    return STATUS_OK;
}

static int by_file(const void *left, const void *right) {
    const Lock *a = left, *b = right;
    int order = strcmp(a->path, b->path);
    if (!order) order = strcmp(a->name, b->name);
    return order ? order : memcmp(&a->revision, &b->revision, sizeof(Digest));
}

static Status write_locks(const Recording *recording) {
    const Invocation *call = recording->call;
    const char *named = option_value(call, "lock");
    const size_t count = recording->program_count;
    if (count == 0)
        return FAILURE(STATUS_INVALID,
                       "%s ran no step; it must call or prepare each step once with each shape, "
                       "and use this command's caches",
                       call->operands[0]);
    // Sort them: ranks load in any order, and the lock file must not depend on that.
    Lock *sorted;
    NEW(call->pool, sorted, count);
    for (size_t i = 0; i < count; i++) {
        Lock *lock = &recording->programs[i].lock;
        const Lock *old;
        NEED(lock->path = named ? named : pool_format(call->pool, "%s.lock", lock->name));
        TRY(stage_old_lock(call->pool, lock->path, &old));
        sorted[i] = *lock;
        NEED(sorted[i].bundles =
                 pool_copy(call->pool, lock->bundles, lock->bundle_count * sizeof *lock->bundles));
        lock_sort(&sorted[i]);
    }
    qsort(sorted, count, sizeof *sorted, by_file);
    for (size_t first = 0, end = 1; end <= count; end++) {
        if (end < count && strcmp(sorted[first].path, sorted[end].path) == 0) continue;
        TRY(lock_write_all(&sorted[first], end - first));
        first = end;
    }
    for (size_t i = 0; i < count; i++) TRY(report(recording, &recording->programs[i]));
    if (!call->json) played_ranks_print(&recording->played);
    return STATUS_OK;
}

static Status run(Invocation *call) {
    Recording recording = {.call = call};
    const Lock *old;
    int64_t ranks = 0;
    const bool plays_all = option_value(call, "every-rank") != NULL;
    TRY(option_integer(call, "ranks", 1, RANKS_MAX, &ranks));
    if (plays_all && !ranks) return FAILURE(STATUS_INVALID, "--every-rank needs --ranks");
    if (option_value(call, "lock"))
        TRY(stage_old_lock(call->pool, option_value(call, "lock"), &old));
    TRY(open_cache(call, &recording.cache));
    TRY(option_sign(call, recording.cache));
    const char *folder = getenv("TMPDIR");
    char *key_log =
        pool_format(call->pool, "%s/megaaot-keys.XXXXXX", folder && folder[0] ? folder : "/tmp");
    NEED(key_log);
    const int descriptor = mkstemp(key_log);
    if (descriptor < 0) return SYSTEM_FAILURE(errno, "cannot create %s", key_log);
    close(descriptor);
    Status status = set_environment(&recording, key_log);
    recording.played =
        (PlayedRanks){call, recording.cache, key_log, run_trainer, .size = (uint32_t)ranks};
    interrupts_defer();
    if (!status)
        status = ranks ? played_ranks_run(&recording.played, plays_all) : run_trainer(call, NULL);
    if (interrupts_have_come()) unlink(key_log);
    interrupts_resume();
    if (!status) status = publish_used(&recording, key_log);
    unlink(key_log);
    return status ? status : write_locks(&recording);
}

const Command record_command = {
    .name = "record",
    .operands = "-- COMMAND...",
    .summary = "Run a trainer, publish the steps that it records, and write their lock files",
    .details = "Options go before the --. The trainer runs to its end, so give it a short run that "
               "calls or\nprepares each step once with each shape.",
    .example = "megaaot record --lock job.lock -- python train.py --steps 1",
    .options =
        (const Option[]){
            {"lock", "FILE", .help = "one lock file for all the steps (else NAME.lock for each)"},
            {"sign", "KEY", .help = "sign with this secret key file, from `megaaot keygen`"},
            {"ranks", "N", .help = "record for a job of N ranks, playing each kind on this GPU"},
            {"every-rank", .help = "play all N, and not just those that are seen to differ"},
            {0}},
    .run = run,
};
