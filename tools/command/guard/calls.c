// Takes the place of each function of libc that changes a file by its path. Each asks the judge,
// and then calls the function that it hides.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/command/guard/judge.h"

#define ALLOWS(directory, path, effect)                                                            \
    judge_allows(__builtin_return_address(0), directory, path, effect)

// Ends a function. The hidden one is looked up only once.
#define PASS_ON(name, ...)                                                                         \
    static void *_Atomic hidden;                                                                   \
    if (!hidden) hidden = dlsym(RTLD_NEXT, #name);                                                 \
    return ((__typeof__(&(name)))hidden)(__VA_ARGS__)

// Defines a function that returns `failed` unless `is_allowed`.
#define GUARDED(type, name, parameters, is_allowed, failed, ...)                                   \
    type name parameters;                                                                          \
    type name parameters {                                                                         \
        if (!(is_allowed)) return failed;                                                          \
        PASS_ON(name, __VA_ARGS__);                                                                \
    }

static bool allows_flags(const void *caller, int directory, const char *path, int flags) {
    const bool writes = flags & O_TRUNC || (flags & O_ACCMODE && !(flags & (O_APPEND | O_EXCL)));
    return !(flags & (O_ACCMODE | O_CREAT | O_TRUNC)) ||
           judge_allows(caller, directory, path, writes ? EFFECT_WRITE : EFFECT_ADD);
}

// As open(2) has them, for a mode of fopen.
static int flags_of(const char *mode) {
    if (mode[0] == 'a' || strchr(mode, 'x')) return O_WRONLY | O_APPEND;
    return mode[0] == 'w' || strchr(mode, '+') ? O_WRONLY : O_RDONLY;
}

#define ALLOWS_FLAGS(directory, path, flags)                                                       \
    allows_flags(__builtin_return_address(0), directory, path, flags)

// A mode follows the flags only if they make a file.
#define OPENING(name, parameters, directory, ...)                                                  \
    int name parameters {                                                                          \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        const bool has_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;                 \
        const mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;                                   \
        va_end(rest);                                                                              \
        if (!ALLOWS_FLAGS(directory, path, flags)) return -1;                                      \
        PASS_ON(name, __VA_ARGS__, flags, mode);                                                   \
    }

// Each has a second name for large files. Fortified code calls those that end in _2.
#define IN_BOTH_SIZES(size)                                                                        \
    OPENING(open##size, (const char *path, int flags, ...), AT_FDCWD, path)                        \
    OPENING(openat##size, (int at, const char *path, int flags, ...), at, at, path)                \
    GUARDED(int, __open##size##_2, (const char *path, int flags),                                  \
            ALLOWS_FLAGS(AT_FDCWD, path, flags), -1, path, flags)                                  \
    GUARDED(int, __openat##size##_2, (int at, const char *path, int flags),                        \
            ALLOWS_FLAGS(at, path, flags), -1, at, path, flags)                                    \
    GUARDED(int, creat##size, (const char *path, mode_t mode),                                     \
            ALLOWS(AT_FDCWD, path, EFFECT_WRITE), -1, path, mode)                                  \
    GUARDED(int, truncate##size, (const char *path, off_t length),                                 \
            ALLOWS(AT_FDCWD, path, EFFECT_WRITE), -1, path, length)                                \
    GUARDED(FILE *, fopen##size, (const char *path, const char *mode),                             \
            ALLOWS_FLAGS(AT_FDCWD, path, flags_of(mode)), NULL, path, mode)                        \
    GUARDED(FILE *, freopen##size, (const char *path, const char *mode, FILE *stream),             \
            ALLOWS_FLAGS(AT_FDCWD, path, flags_of(mode)), NULL, path, mode, stream)

// NOLINTBEGIN(bugprone-reserved-identifier): the names are libc's
IN_BOTH_SIZES()
IN_BOTH_SIZES(64)
// NOLINTEND(bugprone-reserved-identifier)

GUARDED(int, unlink, (const char *path), ALLOWS(AT_FDCWD, path, EFFECT_REMOVE), -1, path)
GUARDED(int, remove, (const char *path), ALLOWS(AT_FDCWD, path, EFFECT_REMOVE), -1, path)
GUARDED(int, unlinkat, (int at, const char *path, int flags), ALLOWS(at, path, EFFECT_REMOVE), -1,
        at, path, flags)

#define ALLOWS_RENAME(from_at, to_at)                                                              \
    (ALLOWS(from_at, from, EFFECT_REMOVE) && ALLOWS(to_at, to, EFFECT_REPLACE))

GUARDED(int, rename, (const char *from, const char *to), ALLOWS_RENAME(AT_FDCWD, AT_FDCWD), -1,
        from, to)
GUARDED(int, renameat, (int from_at, const char *from, int to_at, const char *to),
        ALLOWS_RENAME(from_at, to_at), -1, from_at, from, to_at, to)
GUARDED(int, renameat2, (int from_at, const char *from, int to_at, const char *to, unsigned flags),
        ALLOWS_RENAME(from_at, to_at), -1, from_at, from, to_at, to, flags)

// These lose nothing, but the judge must hear of them.
GUARDED(int, mkdir, (const char *path, mode_t mode), ALLOWS(AT_FDCWD, path, EFFECT_DIRECTORY), -1,
        path, mode)
GUARDED(int, mkdirat, (int at, const char *path, mode_t mode), ALLOWS(at, path, EFFECT_DIRECTORY),
        -1, at, path, mode)
GUARDED(int, link, (const char *from, const char *to), ALLOWS(AT_FDCWD, to, EFFECT_ADD), -1, from,
        to)
GUARDED(int, linkat, (int from_at, const char *from, int to_at, const char *to, int flags),
        ALLOWS(to_at, to, EFFECT_ADD), -1, from_at, from, to_at, to, flags)
GUARDED(int, symlink, (const char *target, const char *path), ALLOWS(AT_FDCWD, path, EFFECT_ADD),
        -1, target, path)
GUARDED(int, symlinkat, (const char *target, int at, const char *path),
        ALLOWS(at, path, EFFECT_ADD), -1, target, at, path)
GUARDED(int, utimensat, (int at, const char *path, const struct timespec times[2], int flags),
        ALLOWS(at, path, EFFECT_ADD), -1, at, path, times, flags)
