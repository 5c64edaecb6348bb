#include "cache/shared/shared.h"

#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"
#include "cache/lmdb/sealed.h"

// Far longer than any publish takes, and than any hosts' clocks differ.
enum { LEFTOVER_AGE = 6 * 3600 };

Status directory_run(const Directory *directory, Pool *pool, const char *operation, TimedWork *work,
                     TimedIo *io) {
    NEED(io->path);
    io->root = directory->root;
    Retry retry = {directory->events, operation, directory->deadline, 0};
    Status status;
    do status = timed_io_run(pool, directory->deadline, work, io);
    while (retry_again(&retry, status));
    return status;
}

Status directory_files(const Directory *directory, Pool *pool, const char *path, bool names_only,
                       const ClusterFile **files, size_t *count) {
    TimedIo io = {.path = path, .flag = names_only};
    TRY(directory_run(directory, pool, "list", cluster_list, &io));
    *files = (const ClusterFile *)io.output.data;
    *count = io.output.size / sizeof(ClusterFile);
    return STATUS_OK;
}

const char *shared_path(Pool *pool, const char *root, const char *name, Digest key) {
    return pool_format(pool, "%s/v%d/%s/%s.mdb", root, FORMAT_VERSION, name, digest_hex(key).text);
}

static Status read_entry(const Directory *directory, Pool *pool, TimedWork *how, const char *name,
                         Digest key, const Trust *trust, Entry *entry) {
    LOCAL_POOL(scratch);
    TimedIo io = {.path = shared_path(&scratch, directory->root, name, key)};
    TRY(directory_run(directory, &scratch, "read", how, &io));
    if (io.flag) {
        failure_set(0, "a stale negative lookup hid %s", io.path);
        events_retry(directory->events, "read", 1, RETRIES_MAX);
    }
    return sealed_read(pool, io.output, key, trust, entry);
}

Status shared_get_afresh(const Directory *directory, Pool *pool, const char *name, Digest key,
                         const Trust *trust, Entry *entry) {
    return read_entry(directory, pool, cluster_read_afresh, name, key, trust, entry);
}

Status shared_get(const Directory *directory, Pool *pool, const char *name, Digest key,
                  const Trust *trust, Entry *entry) {
    const Status status = read_entry(directory, pool, cluster_read, name, key, trust, entry);
    // This host may have kept the pages or the size of a file that has since been replaced.
    return status == STATUS_CORRUPT ? shared_get_afresh(directory, pool, name, key, trust, entry)
                                    : status;
}

Status shared_programs(const Directory *directory, Pool *pool, const char ***names, size_t *count) {
    const ClusterFile *files;
    size_t file_count;
    TRY(directory_files(directory, pool,
                        pool_format(pool, "%s/v%d", directory->root, FORMAT_VERSION), false, &files,
                        &file_count));
    *names = NULL;
    *count = 0;
    for (size_t i = 0; i < file_count; i++)
        if ((files[i].is_directory || files[i].error) &&
            program_name_check(files[i].name) == STATUS_OK)
            APPEND(pool, *names, *count, files[i].name);
    return STATUS_OK;
}

bool shared_split_key(const char *name, Digest *key, const char **rest) {
    DigestHex hex = {""};
    memcpy(hex.text, name, strnlen(name, sizeof hex.text - 1));
    *rest = name + strlen(hex.text);
    return digest_parse(hex.text, key) && strcmp(hex.text, digest_hex(*key).text) == 0;
}

// Whether it is .NAME.RANDOM and the suffix.
static bool is_hidden(const char *name, const char *suffix) {
    const size_t length = strlen(name), tail = 17 + strlen(suffix);
    if (name[0] != '.' || length <= tail + 1) return false;
    const char *end = name + length - tail;
    return end[0] == '.' && strspn(end + 1, "0123456789abcdef") == 16 &&
           strcmp(end + 17, suffix) == 0;
}

static bool is_lease(const char *name) {
    Digest key;
    const char *rest;
    if (!shared_split_key(name, &key, &rest) || strncmp(rest, ".lease.", strlen(".lease.")) != 0)
        return false;
    rest += strlen(".lease.");
    return rest[0] && rest[strspn(rest, "0123456789")] == '\0';
}

bool shared_is_withdrawn(const char *name, Digest *key) {
    const char *rest;
    return is_hidden(name, WITHDRAWN_SUFFIX) && shared_split_key(name + 1, key, &rest) &&
           strncmp(rest, ".mdb.", 5) == 0 && strlen(rest) == 5 + 16 + strlen(WITHDRAWN_SUFFIX);
}

// Only names that megaaot gives are ever removed. A time far in the future counts as an old one,
// or the file would stay for ever. If its writer lives after all, that only has to try again.
static Status note_leftover(Pool *pool, const char *path, const ClusterFile *file,
                            Leftovers *leftovers) {
    if (file->error) return STATUS_OK;
    const bool is_abandoned = (is_hidden(file->name, TEMPORARY_SUFFIX) || is_lease(file->name)) &&
                              fabs(clock_wall() - file->modified) >= LEFTOVER_AGE;
    if (!is_abandoned && !shared_is_withdrawn(file->name, &(Digest){{0}})) return STATUS_OK;
    NEED(path = path_join(pool, path, file->name));
    APPEND(pool, leftovers->paths, leftovers->count, path);
    return STATUS_OK;
}

Status shared_list_program(const Directory *directory, Pool *pool, const char *name,
                           Listing *listing, Leftovers *leftovers, Skipped *skipped) {
    const char *path = pool_format(pool, "%s/v%d/%s", directory->root, FORMAT_VERSION, name), *rest;
    const ClusterFile *files;
    size_t count;
    TRY(directory_files(directory, pool, path, !leftovers, &files, &count));
    for (size_t i = 0; i < count; i++) {
        const ClusterFile *file = &files[i];
        ListedEntry item = {.name = name,
                            .time = file->modified,
                            .changed = file->changed,
                            .stored_bytes = file->size};
        const bool is_bundle = shared_split_key(file->name, &item.key, &rest) &&
                               strcmp(rest, ".mdb") == 0 && !file->is_directory;
        if (is_bundle && file->error)
            TRY(skipped_note(skipped,
                             SYSTEM_FAILURE(file->error, "cannot open %s/%s", path, file->name)));
        else if (is_bundle)
            APPEND(pool, listing->items, listing->count, item);
        else if (leftovers)
            TRY(note_leftover(pool, path, file, leftovers));
    }
    return STATUS_OK;
}

Status shared_find_leftovers(const Directory *directory, Pool *pool, const char *path,
                             Leftovers *leftovers) {
    const ClusterFile *files;
    size_t count;
    TRY(directory_files(directory, pool, path, false, &files, &count));
    for (size_t i = 0; i < count; i++) TRY(note_leftover(pool, path, &files[i], leftovers));
    return STATUS_OK;
}
