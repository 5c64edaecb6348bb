#include "tools/command/guard/judge.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/command/guard/folder.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define OPEN_DIRECTORIES_MAX 16

typedef struct {
    char text[PATH_MAX];
} Path;

static Path folder;
static struct timespec started;

// megaaot and NVIDIA's libraries write only to caches of their own. These begin their files' names.
static const char *const CACHING_CALLERS[] = {"megaaot", "libmegaaot", "libcuda.", "libnv"};
// The caches of compilers and of downloads, each as a variable and a path from its value.
static const char *const CACHES[][2] = {
    {"TORCHINDUCTOR_CACHE_DIR", ""},
    {"TRITON_CACHE_DIR", ""},
    {"TRITON_HOME", "/.triton"},
    {"HOME", "/.triton"},
    {"TORCH_EXTENSIONS_DIR", ""},
    {"XDG_CACHE_HOME", "/torch_extensions"},
    {"HOME", "/.cache/torch_extensions"},
    {"HOME", "/.cache/torch/kernels"},
    {"HF_HUB_CACHE", ""},
    {"HF_HOME", "/hub"},
    {"HOME", "/.cache/huggingface/hub"},
};

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_within(const char *path, const char *directory) {
    const size_t length = strlen(directory);
    return starts_with(path, directory) && (path[length] == '/' || !path[length]);
}

// Returns whether it fits.
static bool join(Path *path, const char *first, const char *second, const char *third) {
    return snprintf(path->text, PATH_MAX, "%s%s%s", first, second, third) < PATH_MAX;
}

__attribute__((constructor)) static void find_folder(void) {
    Dl_info self;
    struct stat found;
    if (!dladdr(&folder, &self) || stat(self.dli_fname, &found) != 0 ||
        !realpath(self.dli_fname, folder.text))
        return;
    *strrchr(folder.text, '/') = 0;
    started = found.st_mtim;
}

static bool folder_has(const char *name) {
    Path path;
    return join(&path, folder.text, "/", name) && access(path.text, F_OK) == 0;
}

// It goes around libc, whose `open` would come back to the guard.
static void add_to_folder(const char *name, const void *data, size_t size) {
    Path path;
    if (!join(&path, folder.text, "/", name)) return;
    const int file = (int)syscall(SYS_openat, AT_FDCWD, path.text,
                                  O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (file < 0 || write(file, data, size) != (ssize_t)size) perror(path.text);
    if (file >= 0) close(file);
}

// An old file that a rank has added to has a new time, and stays old through a mark by this name.
static const char *mark_of(const struct stat *found, char name[static NAME_MAX]) {
    snprintf(name, NAME_MAX, "old-%lu-%lu", found->st_dev, found->st_ino);
    return name;
}

// It is a callback of nftw.
static int is_old_file(const char *path, const struct stat *found, int kind, struct FTW *place) {
    (void)path, (void)place;
    char mark[NAME_MAX];
    if (kind == FTW_NS || !(S_ISREG(found->st_mode) || S_ISLNK(found->st_mode))) return false;
    const struct timespec written = found->st_mtim;
    const bool is_early = written.tv_sec != started.tv_sec ? written.tv_sec < started.tv_sec
                                                           : written.tv_nsec <= started.tv_nsec;
    return is_early || folder_has(mark_of(found, mark));
}

// Gives the whole path, with no link in it unless the effect is on that link. Returns false if
// there is no such place, so that the call will fail by itself.
static bool resolve(int directory, const char *path, Effect effect, Path *whole) {
    Path given, parent;
    char base[40] = "./";
    if (!path || !path[0]) return false;
    if (directory != AT_FDCWD) snprintf(base, sizeof base, "/proc/self/fd/%d/", directory);
    if (!join(&given, path[0] == '/' ? "/." : base, path, "")) return false;
    if (effect <= EFFECT_WRITE && realpath(given.text, whole->text)) return true;
    for (size_t end = strlen(given.text); given.text[end - 1] == '/';) given.text[--end] = 0;
    char *name = strrchr(given.text, '/');
    *name++ = 0;
    return realpath(given.text, parent.text) && join(whole, parent.text, "/", name);
}

static bool would_harm(const Path *path, Effect effect) {
    struct stat found;
    char mark[NAME_MAX];
    // A directory is old if anything in it is.
    if (effect == EFFECT_DIRECTORY || lstat(path->text, &found) != 0 ||
        (S_ISDIR(found.st_mode) && effect <= EFFECT_WRITE) ||
        nftw(path->text, is_old_file, OPEN_DIRECTORIES_MAX, FTW_PHYS) <= 0)
        return false;
    if (effect != EFFECT_ADD && (effect != EFFECT_WRITE || found.st_size))
        return folder_has(GUARD_SPOILED);
    add_to_folder(mark_of(&found, mark), "", 0);
    return false;
}

bool megaaot_guard_would_harm(int directory, const char *path, Effect effect) {
    Path whole;
    return resolve(directory, path, effect, &whole) && would_harm(&whole, effect);
}

static bool is_for_a_cache(const void *caller, const Path *path) {
    // Python writes bytecode under a name that goes on after the ".pyc".
    const char *name = basename(path->text), *suffix = strrchr(name, '.');
    if (strstr(name, ".pyc") || (suffix && strcmp(suffix, ".lock") == 0)) return true;
    Dl_info code;
    if (dladdr(caller, &code))
        for (size_t i = 0; i < LENGTH(CACHING_CALLERS); i++)
            if (starts_with(basename(code.dli_fname), CACHING_CALLERS[i])) return true;
    for (size_t i = 0; i < LENGTH(CACHES); i++) {
        const char *value = getenv(CACHES[i][0]);
        Path named, cache;
        if (value && value[0] && join(&named, value, CACHES[i][1], "") &&
            realpath(named.text, cache.text) && is_within(path->text, cache.text))
            return true;
    }
    return false;
}

// Adding to a file that is there doesn't make it a spoiled rank's, and neither does using a device.
static void list_if_made(const Path *path, Effect effect) {
    struct stat found;
    const bool exists = lstat(path->text, &found) == 0;
    const bool is_rewritten = exists && effect == EFFECT_WRITE && S_ISREG(found.st_mode) &&
                              !is_old_file(path->text, &found, FTW_F, NULL);
    if (effect == EFFECT_REMOVE || (exists && effect != EFFECT_REPLACE && !is_rewritten)) return;
    char entry[1 + PATH_MAX] = {effect == EFFECT_DIRECTORY ? GUARD_MADE_DIRECTORY
                                                           : GUARD_MADE_FILE};
    const char *end = stpcpy(entry + 1, path->text);
    add_to_folder(GUARD_MADE, entry, (size_t)(end + 1 - entry));
}

static bool is_refused(const void *caller, int directory, const char *path, Effect effect) {
    Path whole;
    if (!resolve(directory, path, effect, &whole) || is_within(whole.text, folder.text) ||
        is_within(whole.text, "/proc") || is_within(whole.text, "/sys") ||
        is_for_a_cache(caller, &whole))
        return false;
    if (would_harm(&whole, effect)) {
        dprintf(STDERR_FILENO,
                "megaaot: under `megaaot record --ranks` the script doesn't train as the job does, "
                "so give it an empty directory for its output. It would change %s\n",
                whole.text);
        return true;
    }
    if (folder_has(GUARD_SPOILED)) list_if_made(&whole, effect);
    return false;
}

bool judge_allows(const void *caller, int directory, const char *path, Effect effect) {
    const int before = errno;
    const bool is_allowed = !folder.text[0] || !is_refused(caller, directory, path, effect);
    errno = is_allowed ? before : EACCES;
    return is_allowed;
}
