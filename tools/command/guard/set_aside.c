#include "tools/command/guard/set_aside.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "tools/command/guard/paths.h"

// The lists' names. Each entry is one of the letters below, a whole path, and a zero.
#define MADE_EARLY "made-early"
#define MADE_LATE "made-late"
enum { MADE_DIRECTORY = 'd', MADE_FILE = 'f' };

Status set_aside_list(const char *folder, bool is_late, bool is_directory, const char *path) {
    LOCAL_POOL(pool);
    const char *list = path_join(&pool, folder, is_late ? MADE_LATE : MADE_EARLY),
               *entry = pool_format(&pool, "%c%s", is_directory ? MADE_DIRECTORY : MADE_FILE, path);
    NEED(list && entry);
    return file_write(list, O_CREAT | O_APPEND, (Bytes){(const uint8_t *)entry, strlen(entry) + 1});
}

// Returns the outermost of these directories that holds the file, or else the file. They are in the
// order in which they were made, so that is the first.
static const char *outermost(const char *file, const char *const *directories, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (path_is_within(file, directories[i])) return directories[i];
    return file;
}

// The name changes at both ends, since a script may look for its checkpoints by either.
static Status hide(Pool *pool, const char *path) {
    const char *directory = path_directory(pool, path), *hidden;
    NEED(directory);
    unsigned number = 0;
    do NEED(hidden = pool_format(pool, "%s/.%s.played%u", directory, path_name(path), ++number));
    while (lstat(hidden, &(struct stat){0}) == 0);
    if (rename(path, hidden) != 0)
        return SYSTEM_FAILURE(errno,
                              "a rank with no peers wrote %s, so remove it before a job resumes "
                              "from it; it cannot be renamed",
                              path);
    fprintf(stderr, "megaaot: a rank with no peers wrote %s, so it is now %s\n", path,
            path_name(hidden));
    return STATUS_OK;
}

static Status set_aside(Pool *pool, const char *folder, const char *list_name) {
    const char *list = path_join(pool, folder, list_name), **directories = NULL;
    size_t count = 0;
    Bytes made;
    NEED(list);
    if (!file_is_regular(list)) return STATUS_OK;
    TRY(file_read(pool, list, SIZE_MAX, &made));
    unlink(list);
    Status status = STATUS_OK;
    const char *start = (const char *)made.data;
    for (const char *entry = start; entry < start + made.size; entry += strlen(entry) + 1) {
        const char *path = entry + 1;
        if (entry[0] == MADE_DIRECTORY) {
            APPEND(pool, directories, count, path);
            continue;
        }
        if (lstat(path, &(struct stat){0}) != 0) continue;
        const Status own = hide(pool, outermost(path, directories, count));
        if (own) status = own;
    }
    // Those that are left hold only caches, or are empty, as a checkpoint that wasn't saved is.
    while (count) rmdir(directories[--count]);
    return status;
}

Status set_aside_late(const char *folder) {
    LOCAL_POOL(pool);
    return set_aside(&pool, folder, MADE_LATE);
}

Status set_aside_all(const char *folder) {
    LOCAL_POOL(pool);
    const SavedFailure late = failure_saved(set_aside(&pool, folder, MADE_LATE));
    TRY(set_aside(&pool, folder, MADE_EARLY));
    return failure_restore(&late);
}
