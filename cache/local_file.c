#include "cache/local_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static bool give_to_owner(int descriptor, const char *directory) {
    struct stat info;
    return stat(directory, &info) == 0 && fchown(descriptor, info.st_uid, info.st_gid) == 0;
}

int local_file_open(const char *directory, const char *name, int flags) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", directory, name) >= (int)sizeof path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    flags |= O_CLOEXEC;
    int descriptor = open(path, flags);
    if (descriptor >= 0 || errno != ENOENT) return descriptor;
    descriptor = open(path, flags | O_CREAT | O_EXCL, 0666);
    if (descriptor < 0) return errno == EEXIST ? open(path, flags) : -1;
    // Some filesystems have no owners to set, and the file is of use all the same.
    if (geteuid() == 0) give_to_owner(descriptor, directory);
    return descriptor;
}
