// Finds the file that a call means, and tells whether it belongs to a cache.
#pragma once

#include <limits.h>
#include <stdbool.h>

#pragma GCC visibility push(hidden)

typedef struct {
    char text[PATH_MAX];
} Path;

// The command's folder, in which this library lies. It is empty if that couldn't be found.
extern Path command_folder;

// Returns whether it fits.
bool path_concatenate(Path *path, const char *first, const char *second, const char *third);
// Gives the whole path, with no link in it but for its last part, unless that is followed too.
// `directory` is as for openat. Returns false for a place that the guard leaves alone: a device, a
// descriptor, the command's folder, or one that doesn't exist, so that the call will fail by
// itself.
bool path_resolve(int directory, const char *path, bool follows, Path *whole);
// `caller` is an address in the code that uses the path.
bool path_is_for_a_cache(const Path *path, const void *caller);

#pragma GCC visibility pop
