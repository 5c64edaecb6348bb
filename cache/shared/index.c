#include "cache/shared/index.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

// These three return NULL when memory runs out.
static const char *index_path(Pool *pool, const char *root, const char *name) {
    return pool_format(pool, "%s/v%d/%s/reads", root, FORMAT_VERSION, name);
}

static const char *coarse_path(Pool *pool, const char *root, const char *name, Digest coarse) {
    return path_join(pool, index_path(pool, root, name), digest_hex(coarse).text);
}

static const char *marker_name(Pool *pool, IndexItem item) {
    return pool_format(pool, "%s.%s", digest_hex(item.list).text, digest_hex(item.key).text);
}

static bool parse_marker(const char *name, IndexItem *item) {
    const char *rest;
    return shared_split_key(name, &item->list, &rest) && rest[0] == '.' &&
           shared_split_key(rest + 1, &item->key, &rest) && !rest[0];
}

// A file that has taken a directory's place holds nothing.
static Status list_files(const Directory *directory, Pool *pool, const char *path, bool names_only,
                         const ClusterFile **files, size_t *count) {
    *count = 0;
    const Status status = directory_files(directory, pool, path, names_only, files, count);
    return status == STATUS_ENVIRONMENT && failure_errno() == ENOTDIR ? STATUS_OK : status;
}

static Status list_markers(const Directory *directory, Pool *pool, const char *path,
                           bool names_only, Index *index) {
    const ClusterFile *files;
    size_t count;
    *index = (Index){0};
    TRY(list_files(directory, pool, path, names_only, &files, &count));
    for (size_t i = 0; i < count; i++) {
        IndexItem item = {.time = files[i].modified};
        if (parse_marker(files[i].name, &item)) APPEND(pool, index->items, index->count, item);
    }
    return STATUS_OK;
}

Status shared_index_read(const Directory *directory, Pool *pool, const char *name, Digest coarse,
                         Index *index) {
    const char *path = coarse_path(pool, directory->root, name, coarse);
    TRY(list_markers(directory, pool, path, true, index));
    // Times cost a call for each file, so they are read only to choose between lists. The names
    // are sorted, so the first and the last show whether there are several.
    if (index->count == 0 ||
        digest_equal(index->items[0].list, index->items[index->count - 1].list))
        return STATUS_OK;
    TRY(list_markers(directory, pool, path, false, index));
    index_sort(index);
    return STATUS_OK;
}

// Renewing comes first, because that also succeeds on a read-only mount.
static Status write_marker(const Directory *directory, Pool *pool, const char *path) {
    const Status status =
        directory_run(directory, pool, "renew", cluster_touch, &(TimedIo){.path = path});
    if (status != STATUS_MISS) return status;
    return directory_run(directory, pool, "publish", cluster_publish, &(TimedIo){.path = path});
}

Status shared_index_add(const Directory *directory, Pool *pool, const Entry *entry) {
    Digest coarse;
    IndexItem item;
    const Status status = index_place(pool, entry, &coarse, &item);
    if (status) return status == STATUS_MISS ? STATUS_OK : status;
    const char *parent = coarse_path(pool, directory->root, entry->identity.name, coarse);
    return write_marker(directory, pool, path_join(pool, parent, marker_name(pool, item)));
}

// The sweep of one program's index.
typedef struct {
    Directory directory;
    double timeout;
    Pool *pool;
    const char *name;
    const DigestMap *kept;
    Skipped *skipped;
} Sweep;

static const Directory *with_new_deadline(Sweep *sweep) {
    sweep->directory.deadline = clock_now() + sweep->timeout;
    return &sweep->directory;
}

static Status run(Sweep *sweep, TimedWork *work, const char *path) {
    return directory_run(with_new_deadline(sweep), sweep->pool, "collect", work,
                         &(TimedIo){.path = path});
}

// A directory that stays, as one with markers does, harms nothing.
static Status remove_if_empty(TimedIo *io) {
    rmdir(io->path);
    return STATUS_OK;
}

static Status sweep_marker(Sweep *sweep, const char *parent, IndexItem item) {
    Pool *pool = sweep->pool;
    const char *bundle = shared_path(pool, sweep->directory.root, sweep->name, item.key),
               *marker = path_join(pool, parent, marker_name(pool, item));
    Status status = run(sweep, cluster_describe, bundle);
    if (status != STATUS_MISS) return status;
    TRY(run(sweep, cluster_remove, marker));
    status = run(sweep, cluster_describe, bundle);
    return status == STATUS_MISS ? STATUS_OK : write_marker(with_new_deadline(sweep), pool, marker);
}

static Status sweep_leftovers(Sweep *sweep, const char *path) {
    Leftovers leftovers = {0};
    TRY(shared_find_leftovers(with_new_deadline(sweep), sweep->pool, path, &leftovers));
    for (size_t i = 0; i < leftovers.count; i++)
        TRY(skipped_note(sweep->skipped, run(sweep, cluster_remove, leftovers.paths[i])));
    return STATUS_OK;
}

static Status sweep_coarse_key(Sweep *sweep, const char *path) {
    Index index;
    bool any_kept = false;
    TRY(list_markers(with_new_deadline(sweep), sweep->pool, path, true, &index));
    for (size_t i = 0; i < index.count; i++) {
        const bool is_kept = digest_map_find(sweep->kept, index.items[i].key);
        if (!is_kept) TRY(skipped_note(sweep->skipped, sweep_marker(sweep, path, index.items[i])));
        any_kept |= is_kept;
    }
    TRY(sweep_leftovers(sweep, path));
    return any_kept ? STATUS_OK : run(sweep, remove_if_empty, path);
}

Status shared_index_sweep(Directory directory, double timeout, Pool *pool, const char *name,
                          const DigestMap *kept, Skipped *skipped) {
    Sweep sweep = {directory, timeout, pool, name, kept, skipped};
    const char *path = index_path(pool, directory.root, name), *rest;
    const ClusterFile *files;
    size_t count;
    TRY(skipped_note(skipped,
                     list_files(with_new_deadline(&sweep), pool, path, false, &files, &count)));
    for (size_t i = 0; i < count; i++)
        if (files[i].is_directory && shared_split_key(files[i].name, &(Digest){{0}}, &rest) &&
            !rest[0])
            TRY(skipped_note(skipped,
                             sweep_coarse_key(&sweep, path_join(pool, path, files[i].name))));
    return count ? skipped_note(skipped, sweep_leftovers(&sweep, path)) : STATUS_OK;
}
