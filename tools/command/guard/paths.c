#include "tools/command/guard/paths.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool path_format(Path *path, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(path->text, PATH_MAX, format, arguments);
    va_end(arguments);
    return length < PATH_MAX;
}

bool path_is_within(const char *path, const char *directory) {
    const size_t length = strcmp(directory, "/") == 0 ? 0 : strlen(directory);
    return strncmp(path, directory, length) == 0 && (path[length] == '/' || !path[length]);
}

// `given` is absolute, and is changed.
static bool resolve(char *given, bool follows, Path *whole) {
    if (!given[0]) return path_format(whole, "/");
    if (follows && realpath(given, whole->text)) return true;
    char *name = strrchr(given, '/');
    *name++ = 0;
    if (!resolve(given, name[0] || follows, whole)) return false;
    if (!name[0]) return true;
    const size_t length = whole->text[1] ? strlen(whole->text) : 0;
    return (size_t)snprintf(whole->text + length, PATH_MAX - length, "/%s", name) <
           PATH_MAX - length;
}

bool path_resolve(pid_t thread, int directory, const char *path, bool follows, Path *whole) {
    Path given;
    const bool fits = path[0] == '/' ? path_format(&given, "%s", path)
                      : directory == AT_FDCWD
                          ? path_format(&given, "/proc/%d/cwd/%s", thread, path)
                          : path_format(&given, "/proc/%d/fd/%d/%s", thread, directory, path);
    return fits && resolve(given.text, follows, whole);
}

static bool is_same_in_proc(pid_t thread, const char *name) {
    Path ours, theirs, our_target = {0}, their_target = {0};
    return path_format(&ours, "/proc/self/%s", name) &&
           path_format(&theirs, "/proc/%d/%s", thread, name) &&
           readlink(ours.text, our_target.text, PATH_MAX - 1) ==
               readlink(theirs.text, their_target.text, PATH_MAX - 1) &&
           strcmp(our_target.text, their_target.text) == 0;
}

bool paths_are_shared_with(pid_t thread) {
    return is_same_in_proc(thread, "root") && is_same_in_proc(thread, "ns/mnt");
}
