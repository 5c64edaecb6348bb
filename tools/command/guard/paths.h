// Finds the file that another process means by a path.
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#include "base/status.h"

typedef struct {
    char text[PATH_MAX];
} Path;

// Returns whether it fits.
bool path_format(Path *path, const char *format, ...) PRINTF_LIKE(2);
bool path_is_within(const char *path, const char *directory);
// Gives the whole path, with no link in it but for its last part, unless that is followed too.
// Parts that don't exist are kept as they are. `directory` is one of the thread's, as for openat.
bool path_resolve(pid_t thread, int directory, const char *path, bool follows, Path *whole);
// Whether paths mean the same to the thread as to this process. In a container they may not.
bool paths_are_shared_with(pid_t thread);
