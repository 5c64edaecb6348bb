// Takes the place of each function of libc that changes a file by its path. Each asks the judge,
// calls the function that it hides, and tells the judge the outcome.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/command/guard/judge.h"

#ifndef RENAME_NOREPLACE
#define RENAME_NOREPLACE 1
#endif

#define ALLOWS(directory, path, effect)                                                            \
    judge_allows(__builtin_return_address(0), directory, path, effect, &change)

// Calls the hidden function, which is looked up only once, and declares its `result`.
#define PASS_ON(type, name, ...)                                                                   \
    static void *_Atomic hidden;                                                                   \
    if (!hidden) hidden = dlsym(RTLD_NEXT, #name);                                                 \
    type result = ((__typeof__(&(name)))hidden)(__VA_ARGS__)

#define BODY(type, name, is_allowed, failed, ...)                                                  \
    Change change;                                                                                 \
    if (!(is_allowed)) return failed;                                                              \
    PASS_ON(type, name, __VA_ARGS__);                                                              \
    judge_conclude(&change, result != (failed));                                                   \
    return result

// Defines a function that returns `failed` unless `is_allowed`.
#define GUARDED(type, name, parameters, is_allowed, failed, ...)                                   \
    type name parameters;                                                                          \
    type name parameters { BODY(type, name, is_allowed, failed, __VA_ARGS__); }

static Effect effect_of_flags(int flags) {
    if (flags & O_TRUNC && !(flags & O_EXCL)) return EFFECT_REWRITE;
    if (flags & O_ACCMODE && !(flags & (O_APPEND | O_EXCL))) return EFFECT_EDIT;
    return flags & (O_ACCMODE | O_CREAT) ? EFFECT_ADD : EFFECT_NONE;
}

static Effect effect_of_mode(const char *mode) {
    if (mode[0] == 'a' || strchr(mode, 'x')) return EFFECT_ADD;
    return mode[0] == 'w' ? EFFECT_REWRITE : strchr(mode, '+') ? EFFECT_EDIT : EFFECT_NONE;
}

// A mode follows the flags only if they make a file.
#define OPENING(name, parameters, directory, ...)                                                  \
    int name parameters {                                                                          \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        const bool has_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;                 \
        const mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;                                   \
        va_end(rest);                                                                              \
        BODY(int, name, ALLOWS(directory, path, effect_of_flags(flags)), -1, __VA_ARGS__, flags,   \
             mode);                                                                                \
    }

// For a function that chooses a new file's name, which is known only afterwards.
#define NAMING(name, parameters, ...)                                                              \
    int name parameters {                                                                          \
        Change change;                                                                             \
        PASS_ON(int, name, __VA_ARGS__);                                                           \
        ALLOWS(AT_FDCWD, path, EFFECT_ADD);                                                        \
        change.existed = false;                                                                    \
        judge_conclude(&change, result != -1);                                                     \
        return result;                                                                             \
    }

// Each has a second name for large files. Fortified code calls those that end in _2.
#define IN_BOTH_SIZES(size)                                                                        \
    OPENING(open##size, (const char *path, int flags, ...), AT_FDCWD, path)                        \
    OPENING(openat##size, (int at, const char *path, int flags, ...), at, at, path)                \
    GUARDED(int, __open##size##_2, (const char *path, int flags),                                  \
            ALLOWS(AT_FDCWD, path, effect_of_flags(flags)), -1, path, flags)                       \
    GUARDED(int, __openat##size##_2, (int at, const char *path, int flags),                        \
            ALLOWS(at, path, effect_of_flags(flags)), -1, at, path, flags)                         \
    GUARDED(int, creat##size, (const char *path, mode_t mode),                                     \
            ALLOWS(AT_FDCWD, path, EFFECT_REWRITE), -1, path, mode)                                \
    GUARDED(int, truncate##size, (const char *path, off_t length),                                 \
            ALLOWS(AT_FDCWD, path, EFFECT_EDIT), -1, path, length)                                 \
    GUARDED(FILE *, fopen##size, (const char *path, const char *mode),                             \
            ALLOWS(AT_FDCWD, path, effect_of_mode(mode)), NULL, path, mode)                        \
    GUARDED(FILE *, freopen##size, (const char *path, const char *mode, FILE *stream),             \
            ALLOWS(AT_FDCWD, path, effect_of_mode(mode)), NULL, path, mode, stream)                \
    NAMING(mkstemp##size, (char *path), path)                                                      \
    NAMING(mkostemp##size, (char *path, int flags), path, flags)                                   \
    NAMING(mkstemps##size, (char *path, int suffix), path, suffix)                                 \
    NAMING(mkostemps##size, (char *path, int suffix, int flags), path, suffix, flags)

// NOLINTBEGIN(bugprone-reserved-identifier): the names are libc's
IN_BOTH_SIZES()
IN_BOTH_SIZES(64)
// NOLINTEND(bugprone-reserved-identifier)

GUARDED(int, unlink, (const char *path), ALLOWS(AT_FDCWD, path, EFFECT_REMOVE), -1, path)
GUARDED(int, remove, (const char *path), ALLOWS(AT_FDCWD, path, EFFECT_REMOVE), -1, path)
GUARDED(int, unlinkat, (int at, const char *path, int flags), ALLOWS(at, path, EFFECT_REMOVE), -1,
        at, path, flags)

#define ALLOWS_RENAME(from_at, to_at, effect)                                                      \
    (ALLOWS(from_at, from, EFFECT_REMOVE) && ALLOWS(to_at, to, effect))

GUARDED(int, rename, (const char *from, const char *to),
        ALLOWS_RENAME(AT_FDCWD, AT_FDCWD, EFFECT_REPLACE), -1, from, to)
GUARDED(int, renameat, (int from_at, const char *from, int to_at, const char *to),
        ALLOWS_RENAME(from_at, to_at, EFFECT_REPLACE), -1, from_at, from, to_at, to)
GUARDED(int, renameat2, (int from_at, const char *from, int to_at, const char *to, unsigned flags),
        ALLOWS_RENAME(from_at, to_at, (flags & RENAME_NOREPLACE) ? EFFECT_NAME : EFFECT_REPLACE),
        -1, from_at, from, to_at, to, flags)

// These lose nothing, but the judge must hear of them.
GUARDED(int, mkdir, (const char *path, mode_t mode), ALLOWS(AT_FDCWD, path, EFFECT_DIRECTORY), -1,
        path, mode)
GUARDED(int, mkdirat, (int at, const char *path, mode_t mode), ALLOWS(at, path, EFFECT_DIRECTORY),
        -1, at, path, mode)
GUARDED(int, link, (const char *from, const char *to), ALLOWS(AT_FDCWD, to, EFFECT_NAME), -1, from,
        to)
GUARDED(int, linkat, (int from_at, const char *from, int to_at, const char *to, int flags),
        ALLOWS(to_at, to, EFFECT_NAME), -1, from_at, from, to_at, to, flags)
GUARDED(int, symlink, (const char *target, const char *path), ALLOWS(AT_FDCWD, path, EFFECT_ADD),
        -1, target, path)
GUARDED(int, symlinkat, (const char *target, int at, const char *path),
        ALLOWS(at, path, EFFECT_ADD), -1, target, at, path)
