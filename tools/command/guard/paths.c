#include "tools/command/guard/paths.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tools/command/guard/folder.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

Path command_folder;

// megaaot and NVIDIA's libraries write only to caches of their own. These begin their files' names.
static const char *const CACHING_CALLERS[] = {"megaaot", "libmegaaot", "libcuda.", "libnv"};
// The caches that compilers and downloaders write from native code or from other processes. Each is
// a variable and a path from its value.
static const char *const CACHES[][2] = {
    {"TORCHINDUCTOR_CACHE_DIR", ""},
    {"TRITON_CACHE_DIR", ""},
    {"TRITON_HOME", "/.triton"},
    {"HOME", "/.triton"},
    {"TORCH_EXTENSIONS_DIR", ""},
    {"XDG_CACHE_HOME", "/torch_extensions"},
    {"HOME", "/.cache/torch_extensions"},
    {"XDG_CACHE_HOME", "/torch/kernels"},
    {"HOME", "/.cache/torch/kernels"},
    {"HF_HUB_CACHE", ""},
    {"HF_HOME", "/hub"},
    {"HF_HOME", "/xet"},
    {"XDG_CACHE_HOME", "/huggingface"},
    {"HOME", "/.cache/huggingface"},
};

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_within(const char *path, const char *directory) {
    const size_t length = strcmp(directory, "/") == 0 ? 0 : strlen(directory);
    return starts_with(path, directory) && (path[length] == '/' || !path[length]);
}

__attribute__((constructor)) static void find_command_folder(void) {
    Dl_info self;
    Path library;
    if (!dladdr(&command_folder, &self) || !realpath(self.dli_fname, library.text)) return;
    *strrchr(library.text, '/') = 0;
    command_folder = library;
}

bool path_concatenate(Path *path, const char *first, const char *second, const char *third) {
    return snprintf(path->text, PATH_MAX, "%s%s%s", first, second, third) < PATH_MAX;
}

static bool is_left_alone(const char *path) {
    return (is_within(path, "/dev") && !is_within(path, "/dev/shm")) || is_within(path, "/proc") ||
           is_within(path, "/sys") || is_within(path, command_folder.text);
}

static bool resolve(Path *given, bool follows, Path *whole) {
    Path parent;
    if (follows && realpath(given->text, whole->text)) return true;
    for (size_t end = strlen(given->text); given->text[end - 1] == '/';) given->text[--end] = 0;
    char *name = strrchr(given->text, '/');
    *name++ = 0;
    return realpath(given->text, parent.text) && path_concatenate(whole, parent.text, "/", name);
}

bool path_resolve(int directory, const char *path, bool follows, Path *whole) {
    Path given;
    char base[40] = "./";
    // This comes first, since /dev/stderr may lead to the job's own log.
    if (!command_folder.text[0] || !path || !path[0] || is_left_alone(path)) return false;
    if (directory != AT_FDCWD) snprintf(base, sizeof base, "/proc/self/fd/%d/", directory);
    return path_concatenate(&given, path[0] == '/' ? "/." : base, path, "") &&
           resolve(&given, follows, whole) && !is_left_alone(whole->text);
}

// A cache's variable may name a directory that holds much else, such as the job's own.
static bool is_broad(const Path *cache) {
    Path link, other;
    const char *home = getenv("HOME");
    return is_within(command_folder.text, cache->text) ||
           (home && realpath(home, other.text) && is_within(other.text, cache->text)) ||
           (path_concatenate(&link, command_folder.text, "/", GUARD_START) &&
            realpath(link.text, other.text) && is_within(other.text, cache->text));
}

bool path_is_for_a_cache(const Path *path, const void *caller) {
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
        if (value && value[0] && path_concatenate(&named, value, CACHES[i][1], "") &&
            realpath(named.text, cache.text) && is_within(path->text, cache.text) &&
            !is_broad(&cache))
            return true;
    }
    return false;
}
