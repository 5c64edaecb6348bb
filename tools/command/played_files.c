#include "tools/command/played_files.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "tools/command/guard/folder.h"
#include "tools/command/guard/image.h"

Status played_files_guard(Pool *pool, const char *folder) {
    const char *library = path_join(pool, folder, GUARD_LIBRARY), *others = getenv("LD_PRELOAD");
    NEED(library);
    if (strpbrk(library, " :"))
        return FAILURE(STATUS_ENVIRONMENT,
                       "cannot preload %s; set TMPDIR to a path with no space or colon", library);
    TRY(file_write(library, O_CREAT | O_EXCL, (Bytes){guard_image, guard_image_bytes}));
    char here[PATH_MAX];
    const char *start = path_join(pool, folder, GUARD_START);
    NEED(start);
    if (!getcwd(here, sizeof here) || symlink(here, start) != 0)
        return SYSTEM_FAILURE(errno, "cannot create %s", start);
    const char *all = others && others[0] ? pool_format(pool, "%s:%s", others, library) : library;
    return all && setenv("LD_PRELOAD", all, 1) == 0 ? STATUS_OK : NO_MEMORY();
}

// Returns the outermost of these directories that holds the file, or else the file. They are in the
// order in which they were made, so that is the first.
static const char *outermost(const char *file, const char *const *directories, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const size_t length = strlen(directories[i]);
        if (strncmp(file, directories[i], length) == 0 && file[length] == '/')
            return directories[i];
    }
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
        if (entry[0] == GUARD_MADE_DIRECTORY) {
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

Status played_files_end_rank(Pool *pool, const char *folder) {
    const char *spoiled = path_join(pool, folder, GUARD_SPOILED),
               *once_spoiled = path_join(pool, folder, GUARD_ONCE_SPOILED),
               *trained = path_join(pool, folder, GUARD_TRAINED);
    NEED(spoiled && once_spoiled && trained);
    if ((rename(spoiled, once_spoiled) != 0 && errno != ENOENT) ||
        (unlink(trained) != 0 && errno != ENOENT))
        return SYSTEM_FAILURE(errno, "cannot change %s", folder);
    return set_aside(pool, folder, GUARD_MADE_LATE);
}

Status played_files_end(Pool *pool, const char *folder) {
    return set_aside(pool, folder, GUARD_MADE_EARLY);
}
