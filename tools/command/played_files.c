#include "tools/command/played_files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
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
    // Files' times come from a coarse clock, and the trainer's must be later than the guard's.
    clock_sleep(0.02);
    const char *all = others && others[0] ? pool_format(pool, "%s:%s", others, library) : library;
    return all && setenv("LD_PRELOAD", all, 1) == 0 ? STATUS_OK : NO_MEMORY();
}

Status played_files_begin_rank(Pool *pool, const char *folder) {
    const char *path = path_join(pool, folder, GUARD_SPOILED);
    NEED(path);
    return unlink(path) == 0 || errno == ENOENT ? STATUS_OK
                                                : SYSTEM_FAILURE(errno, "cannot remove %s", path);
}

// The outermost of the directories that holds the file, or else the file. Each was made after
// those that hold it.
static const char *outermost(const char *file, const char *const *directories, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const size_t length = strlen(directories[i]);
        if (strncmp(file, directories[i], length) == 0 && file[length] == '/')
            return directories[i];
    }
    return file;
}

// The name changes at both ends, since a script may look for its checkpoints by either.
static Status hide(Pool *pool, const char *path, const char *tag) {
    const char *directory = path_directory(pool, path);
    NEED(directory);
    const char *hidden = pool_format(pool, "%s/.%s.played%s", directory, path_name(path), tag);
    NEED(hidden);
    if (rename(path, hidden) == 0)
        fprintf(stderr, "megaaot: a rank with no peers wrote %s, so it is now %s\n", path,
                path_name(hidden));
    else if (errno != ENOENT && errno != ENOTDIR)
        return SYSTEM_FAILURE(errno,
                              "a rank with no peers wrote %s, so remove it before a job resumes "
                              "from it; it cannot be renamed",
                              path);
    return STATUS_OK;
}

Status played_files_set_aside(Pool *pool, const char *folder) {
    const char *list = path_join(pool, folder, GUARD_MADE), **directories = NULL;
    size_t count = 0;
    Bytes made;
    NEED(list);
    if (!file_is_regular(list)) return STATUS_OK;
    TRY(file_read(pool, list, SIZE_MAX, &made));
    Status status = STATUS_OK;
    const char *start = (const char *)made.data;
    for (const char *entry = start; entry < start + made.size; entry += strlen(entry) + 1) {
        const char *path = entry + 1;
        if (entry[0] == GUARD_MADE_DIRECTORY) {
            APPEND(pool, directories, count, path);
            continue;
        }
        // The folder's name ends in a dot and random letters.
        const Status own = hide(pool, outermost(path, directories, count), strrchr(folder, '.'));
        if (own) status = own;
    }
    // Those that are left hold only caches, or are empty, as a checkpoint that wasn't saved is.
    while (count) rmdir(directories[--count]);
    return status;
}
