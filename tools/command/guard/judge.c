#include "tools/command/guard/judge.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/command/guard/folder.h"

#define OPEN_DIRECTORIES_MAX 16

static _Thread_local bool expects_a_cache;

static bool folder_has(const char *name) {
    Path path;
    return path_concatenate(&path, command_folder.text, "/", name) && access(path.text, F_OK) == 0;
}

// It goes around libc, whose `open` would come back to the judge.
static void add_to_folder(const char *name, const void *data, size_t size) {
    Path path;
    if (!path_concatenate(&path, command_folder.text, "/", name)) return;
    const int file = (int)syscall(SYS_openat, AT_FDCWD, path.text,
                                  O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (file < 0 || write(file, data, size) != (ssize_t)size) perror(path.text);
    if (file >= 0) close(file);
}

// A file is marked as the command's own, or as opened for writing and not for a cache.
#define OWN "own"
#define OPENED "opened"

// A mark is an empty file in the folder. This gives its name.
static const char *mark_of(const char *kind, const struct stat *found, char name[static NAME_MAX]) {
    snprintf(name, NAME_MAX, "%s-%lu-%lu", kind, found->st_dev, found->st_ino);
    return name;
}

// It is a callback of nftw.
static int is_real_jobs(const char *path, const struct stat *found, int kind, struct FTW *place) {
    (void)path, (void)place;
    char mark[NAME_MAX];
    return kind != FTW_NS && (S_ISREG(found->st_mode) || S_ISLNK(found->st_mode)) &&
           !folder_has(mark_of(OWN, found, mark));
}

static bool is_write(Effect effect) { return effect == EFFECT_EDIT || effect == EFFECT_REWRITE; }

static bool follows_link(Effect effect) { return is_write(effect) || effect == EFFECT_ADD; }

// A later rank is held to this from its start, since it may see what an earlier one has made.
static bool would_harm(const Path *path, Effect effect) {
    struct stat found;
    if (!is_write(effect) && effect != EFFECT_REMOVE && effect != EFFECT_REPLACE) return false;
    if (!folder_has(GUARD_SPOILED) && !folder_has(GUARD_ONCE_SPOILED)) return false;
    if (lstat(path->text, &found) != 0) return false;
    if (is_write(effect) && (S_ISDIR(found.st_mode) || !found.st_size)) return false;
    // A directory is the real job's if anything in it is.
    return nftw(path->text, is_real_jobs, OPEN_DIRECTORIES_MAX, FTW_PHYS) > 0;
}

bool megaaot_guard_would_harm(int directory, const char *path, Effect effect) {
    Path whole;
    return path_resolve(directory, path, follows_link(effect), &whole) &&
           would_harm(&whole, effect);
}

void megaaot_guard_expect(bool is_for_a_cache) { expects_a_cache = is_for_a_cache; }

bool judge_allows(const void *caller, int directory, const char *path, Effect effect,
                  Change *change) {
    const int error = errno;
    struct stat found;
    bool is_refused = false;
    change->effect = EFFECT_NONE;
    if (effect && path_resolve(directory, path, follows_link(effect), &change->path)) {
        change->effect = effect;
        change->existed = lstat(change->path.text, &found) == 0;
        change->is_for_a_cache = expects_a_cache || path_is_for_a_cache(&change->path, caller);
        is_refused = !change->is_for_a_cache && would_harm(&change->path, effect);
    }
    if (is_refused)
        dprintf(STDERR_FILENO,
                "megaaot: under `megaaot record --ranks` the script doesn't train as the job does, "
                "so give it an empty directory for its output. It would change %s\n",
                change->path.text);
    errno = is_refused ? EACCES : error;
    return !is_refused;
}

static void list(const Change *change) {
    char entry[1 + PATH_MAX];
    entry[0] = change->effect == EFFECT_DIRECTORY ? GUARD_MADE_DIRECTORY : GUARD_MADE_FILE;
    const char *end = stpcpy(entry + 1, change->path.text);
    add_to_folder(folder_has(GUARD_TRAINED) ? GUARD_MADE_LATE : GUARD_MADE_EARLY, entry,
                  (size_t)(end + 1 - entry));
}

static void note(const Change *change) {
    const Effect effect = change->effect;
    struct stat found;
    char mark[NAME_MAX];
    if (lstat(change->path.text, &found) != 0) return;
    if (effect == EFFECT_REWRITE || (!change->existed && follows_link(effect)))
        add_to_folder(mark_of(OWN, &found, mark), "", 0);
    if (follows_link(effect) && !change->is_for_a_cache)
        add_to_folder(mark_of(OPENED, &found, mark), "", 0);
    // Adding to a file that was there, such as a log, doesn't make it a spoiled rank's.
    const bool is_made =
        !change->existed || effect == EFFECT_REPLACE ||
        (is_write(effect) && S_ISREG(found.st_mode) && folder_has(mark_of(OWN, &found, mark)));
    if (is_made && !change->is_for_a_cache && folder_has(GUARD_SPOILED)) list(change);
}

bool megaaot_guard_may_stay_open(int descriptor) {
    const int flags = fcntl(descriptor, F_GETFL);
    Change change = {.effect = EFFECT_EDIT};
    struct stat found;
    char link[40], mark[NAME_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (flags < 0 || !(flags & O_ACCMODE) || flags & O_APPEND || fstat(descriptor, &found) != 0 ||
        !folder_has(mark_of(OPENED, &found, mark)) || !realpath(link, change.path.text))
        return true;
    if (!folder_has(mark_of(OWN, &found, mark))) return !found.st_size;
    list(&change);
    return true;
}

void judge_conclude(const Change *change, bool has_succeeded) {
    const int error = errno;
    expects_a_cache = false;
    if (has_succeeded && change->effect) note(change);
    errno = error;
}
