// Making the local tier's directory and its files. What root makes goes to the owner of the
// directory above it, who could otherwise no longer write there after an administrator's visit.
#ifndef CACHE_LOCAL_FILE_H
#define CACHE_LOCAL_FILE_H

#include <sys/types.h>

#include "base/status.h"

// Opens the file `name`, and makes it if it is absent. Returns -1 and sets errno, as open does.
int local_file_open(const char *directory, const char *name, int flags);

// Makes the directory with `mode` if it is absent, and those above it with the umask's.
Status local_directory_create(const char *path, mode_t mode);

#endif
