#include "tools/command/guard/judge.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "tools/command/guard/set_aside.h"

// A file is marked as the command's own, and as opened for writing and not for a cache.
enum { OWN = 1, OPENED = 2 };

static Digest identity_of(const struct stat *file) {
    const uint64_t numbers[] = {file->st_dev, file->st_ino};
    return digest_of((Bytes){(const uint8_t *)numbers, sizeof numbers});
}

static size_t marks_of(const Guard *guard, const struct stat *file) {
    const size_t *marks = digest_map_find(&guard->marks, identity_of(file));
    return marks ? *marks : 0;
}

// A directory is the real job's if anything in it is, or if it can't be listed.
static bool is_real_jobs(const Guard *guard, const char *path) {
    LOCAL_POOL(pool);
    struct stat file;
    const char **names;
    size_t count;
    if (lstat(path, &file) != 0) return false;
    if (!S_ISDIR(file.st_mode))
        return (S_ISREG(file.st_mode) || S_ISLNK(file.st_mode)) && !(marks_of(guard, &file) & OWN);
    if (directory_list(&pool, path, &names, &count)) return true;
    for (size_t i = 0; i < count; i++) {
        const char *inner = path_join(&pool, path, names[i]);
        if (!inner || is_real_jobs(guard, inner)) return true;
    }
    return false;
}

static bool is_write(Effect effect) { return effect == EFFECT_EDIT || effect == EFFECT_REWRITE; }

static bool is_open(Effect effect) { return is_write(effect) || effect == EFFECT_ADD; }

static bool takes_name(Effect effect) {
    return effect == EFFECT_REMOVE || effect == EFFECT_REPLACE;
}

static bool would_harm(const Guard *guard, const Change *change) {
    const bool has_contents = !S_ISDIR(change->before.st_mode) && change->before.st_size;
    return change->existed &&
           (takes_name(change->effect) || (is_write(change->effect) && has_contents)) &&
           is_real_jobs(guard, change->path.text);
}

// Devices and descriptors, such as /dev/stderr, which may lead to the job's own log.
static bool is_left_alone(const char *path) {
    return !path[0] || (path_is_within(path, "/dev") && !path_is_within(path, "/dev/shm")) ||
           path_is_within(path, "/proc") || path_is_within(path, "/sys");
}

static bool refuse(const char *how, const char *path) {
    fprintf(stderr,
            "megaaot: under `megaaot record --ranks` the script doesn't train as the job does, so "
            "%s %s\n",
            how, path);
    return false;
}

static bool allows(const Guard *guard, pid_t thread, const CalledPath *target, Purpose purpose,
                   Change *change) {
    *change = (Change){0};
    if (is_left_alone(target->path.text)) return true;
    if (!paths_are_shared_with(thread) ||
        !path_resolve(thread, target->directory, target->path.text, is_open(target->effect),
                      &change->path))
        return !guard->was_any_spoiled ||
               refuse("it may change only files that the command can find; run the command inside "
                      "the script's container. It would change",
                      target->path.text);
    if (is_left_alone(change->path.text)) return true;
    const CacheKind kind = caches_kind_at(&guard->caches, &change->path);
    change->effect = target->effect;
    change->existed = lstat(change->path.text, &change->before) == 0;
    change->is_for_a_cache =
        purpose == PURPOSE_CACHE || kind || caches_lie_within(&guard->caches, &change->path);
    const bool may_replace = purpose ? purpose == PURPOSE_CACHE : kind == CACHE_OF_BUILDS;
    return !guard->was_any_spoiled || may_replace || !would_harm(guard, change) ||
           refuse("give it an empty directory for its output. It would change", change->path.text);
}

bool judge_allows(const Guard *guard, pid_t thread, const FileCall *call, Purpose purpose,
                  Change *change) {
    change->effect = EFFECT_NONE;
    for (size_t i = 0; i < call->count; i++)
        if (!allows(guard, thread, &call->targets[i], purpose, change)) return false;
    return true;
}

static bool is_empty_directory(const Path *path) {
    LOCAL_POOL(pool);
    struct stat file;
    const char **names;
    size_t count;
    return lstat(path->text, &file) == 0 && S_ISDIR(file.st_mode) &&
           !directory_list(&pool, path->text, &names, &count) && !count;
}

Status judge_conclude(Guard *guard, const Change *change) {
    const Effect effect = change->effect;
    struct stat file;
    // The real job's next file may be given the inode of one that is gone.
    if (change->existed && takes_name(effect) && change->before.st_nlink == 1)
        TRY(digest_map_put(&guard->marks, identity_of(&change->before), 0));
    if (lstat(change->path.text, &file) != 0) return STATUS_OK;
    size_t marks = marks_of(guard, &file);
    if (effect == EFFECT_REWRITE || (is_open(effect) && !change->existed)) marks |= OWN;
    if (is_open(effect) && !change->is_for_a_cache) marks |= OPENED;
    TRY(digest_map_put(&guard->marks, identity_of(&file), marks));
    // Adding to a file that was there, such as a log, doesn't make it a spoiled rank's.
    const bool is_made = !change->existed || effect == EFFECT_REPLACE ||
                         (is_write(effect) && S_ISREG(file.st_mode) && marks & OWN);
    if (!is_made || change->is_for_a_cache || !guard->is_spoiled) return STATUS_OK;
    // An empty directory may be renamed into place too, as the shared cache's are.
    return set_aside_list(guard->folder, guard->has_trained,
                          effect == EFFECT_DIRECTORY || is_empty_directory(&change->path),
                          change->path.text);
}

static Status judge_writable(const Guard *guard, const char *name) {
    struct stat file;
    Path path;
    if (!realpath(name, path.text) || stat(path.text, &file) != 0) return STATUS_OK;
    const size_t marks = marks_of(guard, &file);
    if (!(marks & OPENED) || !S_ISREG(file.st_mode)) return STATUS_OK;
    if (marks & OWN) return set_aside_list(guard->folder, false, false, path.text);
    if (!file.st_size) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "the script has %s open for writing, and under `megaaot record --ranks` it "
                   "doesn't train as the job does; open that file only for reading, or give the "
                   "script an empty directory for its output",
                   path.text);
}

// Returns the text of one of a process's files in /proc. It is empty if that has gone meanwhile.
static char *read_about(Pool *pool, pid_t process, const char *name, const char *number) {
    Path path;
    Bytes text;
    const bool is_read = path_format(&path, "/proc/%d/%s%s", process, name, number) &&
                         !file_read(pool, path.text, SIZE_MAX, &text);
    return is_read ? (char *)text.data : pool_string(pool, "");
}

Status judge_open_files(Guard *guard, pid_t process) {
    LOCAL_POOL(pool);
    const char *descriptors = pool_format(&pool, "/proc/%d/fd", process), **numbers;
    size_t count;
    NEED(descriptors);
    if (directory_list(&pool, descriptors, &numbers, &count)) count = 0;
    for (size_t i = 0; i < count; i++) {
        const char *about = read_about(&pool, process, "fdinfo/", numbers[i]),
                   *link = path_join(&pool, descriptors, numbers[i]);
        NEED(about && link);
        const char *field = strstr(about, "flags:");
        const long flags = field ? strtol(field + strlen("flags:"), NULL, 8) : 0;
        // The standard streams are the job's log.
        if (strtol(numbers[i], NULL, 10) > STDERR_FILENO && flags & O_ACCMODE &&
            !(flags & O_APPEND))
            TRY(judge_writable(guard, link));
    }
    char *maps = read_about(&pool, process, "maps", "");
    NEED(maps);
    while (maps) {
        const char *line = strsep(&maps, "\n"), *path = strchr(line, '/');
        if (path && strstr(line, " rw-s ")) TRY(judge_writable(guard, path));
    }
    return STATUS_OK;
}
