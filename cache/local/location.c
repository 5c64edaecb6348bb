#include "cache/local/location.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/file.h"
#include "cache/io/timed_io.h"
#include "cache/local/files.h"

#define NO_ANSWER "a mount that does not answer"

static const struct {
    uint32_t magic;
    const char *name;
} network_filesystems[] = {
    {0x6969, "NFS"},        {0x0bd00bd0, "Lustre"}, {0x47504653, "GPFS"},  {0x00c36400, "CephFS"},
    {0x19830326, "BeeGFS"}, {0x18031977, "WekaFS"}, {0xaad7aaea, "PanFS"}, {0x20030528, "OrangeFS"},
    {0xff534d42, "SMB"},    {0xfe534d42, "SMB"},    {0x517b, "SMB"},       {0x5346414f, "AFS"},
    {0x6b414653, "AFS"},    {0x01161970, "GFS2"},   {0x7461636f, "OCFS2"}, {FUSE_MAGIC, "FUSE"},
};

// FUSE is taken for remote, except where it is known to serve a container's image or a disk.
static bool is_local_fuse(Pool *pool, const char *path) {
    static const char *const types[] = {" - fuse.fuse-overlayfs ", " - fuse.squashfuse",
                                        " - fuse.fuse2fs ", " - fuseblk "};
    struct stat info;
    Bytes mounts;
    if (stat(path, &info) != 0 || file_read(pool, "/proc/self/mountinfo", 64 << 20, &mounts))
        return false;
    char device[32];
    snprintf(device, sizeof device, " %u:%u ", major(info.st_dev), minor(info.st_dev));
    const char *line = strstr((const char *)mounts.data, device);
    const char *type = line ? strstr(line, " - ") : NULL;
    for (size_t i = 0; type && i < LENGTH(types); i++)
        if (strncmp(type, types[i], strlen(types[i])) == 0) return true;
    return false;
}

// `output` names the network filesystem that the path is on, or would be made on; else it is empty.
static Status identify(TimedIo *io) {
    const char *path = io->path;
    struct statfs filesystem;
    while (statfs(path, &filesystem) != 0) {
        // Going on to the parent would leave the mount, and take it for local disk.
        if (error_is_transient(errno) || errno == ENOTCONN || errno == ETIMEDOUT) {
            io->output = bytes_of_string(NO_ANSWER);
            return STATUS_OK;
        }
        if (strcmp(path, "/") == 0 || strcmp(path, ".") == 0) return STATUS_OK;
        NEED(path = path_directory(&io->pool, path));
    }
    if (filesystem.f_type == FUSE_MAGIC && is_local_fuse(&io->pool, path)) return STATUS_OK;
    for (size_t i = 0; i < LENGTH(network_filesystems); i++)
        if ((uint32_t)filesystem.f_type == network_filesystems[i].magic)
            io->output = bytes_of_string(network_filesystems[i].name);
    return STATUS_OK;
}

static Status network_filesystem(Pool *pool, const char *path, double deadline, const char **name) {
    TimedIo io = {.path = path};
    const Status status = timed_io_run(pool, deadline, identify, &io);
    const bool hangs = status && failure_errno() == ETIMEDOUT;
    *name = hangs ? NO_ANSWER : (const char *)io.output.data;
    return hangs ? STATUS_OK : status;
}

// Takes away other users' access, since bundles are copied here from shared caches that they may
// not be allowed to read.
static bool close_to_others(const char *path, const struct stat *info) {
    return !(info->st_mode & (S_IRWXG | S_IRWXO)) || chmod(path, info->st_mode & S_IRWXU) == 0;
}

// Makes a directory under /tmp or the like, and returns whether it is this user's alone. Anyone
// could have made it first, and what is in it runs on the GPU.
static bool is_private(const char *path, bool make) {
    struct stat info;
    mkdir(path, S_IRWXU);
    return lstat(path, &info) == 0 && S_ISDIR(info.st_mode) && info.st_uid == geteuid() &&
           !(info.st_mode & (S_IWGRP | S_IWOTH)) && path_allows(path, W_OK) &&
           (!make || close_to_others(path, &info));
}

// TMPDIR is left out: schedulers give each job its own, and a cache has to outlast the job.
static Status choose_local_disk(Pool *pool, bool make, const char **directory) {
    static const char *const parents[] = {"/var/tmp", "/tmp", "/dev/shm"};
    for (size_t i = 0; i < LENGTH(parents); i++) {
        TimedIo io = {.path = parents[i]};
        const Status status = identify(&io);
        pool_free(&io.pool);
        TRY(status);
        NEED(*directory = pool_format(pool, "%s/megaaot-%u", parents[i], geteuid()));
        if (!io.output.data && is_private(*directory, make)) return STATUS_OK;
    }
    return FAILURE(
        STATUS_ENVIRONMENT,
        "there is no place for the local cache; set MEGAAOT_CACHE to a directory on local disk");
}

// Whether the nearest directory above `path` that exists can be written.
static bool could_make(Pool *pool, const char *path) {
    while (path && !path_allows(path, F_OK) && errno == ENOENT && strcmp(path, "/") != 0)
        path = path_directory(pool, path);
    return path && file_is_directory(path) && path_allows(path, W_OK | X_OK);
}

// Whether a default directory, which is on local disk, can hold this user's cache. If it is only
// read-only and has a database, as in an image, it is put in `image`.
static bool can_use_default(Pool *pool, const char *path, bool make, const char **image) {
    struct stat info;
    if (stat(path, &info) != 0) {
        if (!make) return could_make(pool, path);
        if (local_directory_create(path, S_IRWXU) || stat(path, &info) != 0) return false;
    }
    const uid_t user = geteuid();
    if (!S_ISDIR(info.st_mode) || (user != 0 && info.st_uid != user && info.st_uid != 0))
        return false;
    if (!path_allows(path, W_OK | X_OK)) {
        const char *database = path_join(pool, path, "data.mdb");
        if (!*image && database && path_allows(database, R_OK)) *image = path;
        return false;
    }
    // Root may tidy a user's cache. Some filesystems have no modes to set.
    if (make && info.st_uid == user) close_to_others(path, &info);
    return user == 0 || info.st_uid == user;
}

static Status check_named(Pool *pool, const char *named, double deadline) {
    const char *network;
    TRY(network_filesystem(pool, named, deadline, &network));
    if (!network) return STATUS_OK;
    return FAILURE(
        STATUS_ENVIRONMENT,
        "the local cache %s is on a network filesystem (%s), where a live database is "
        "unsafe; put it on local disk, and share bundles with --shared or MEGAAOT_SHARED",
        named, network);
}

Status location_choose(Pool *pool, const Settings *settings, double deadline, bool make,
                       const char **directory, const char **moved, const char **image) {
    static const struct {
        const char *variable, *below;
    } defaults[] = {{"XDG_CACHE_HOME", "megaaot"}, {"HOME", ".cache/megaaot"}};
    const char *named = settings_get(settings, SETTING_CACHE);
    *moved = *image = NULL;
    if (named) {
        NEED(*directory = pool_string(pool, named));
        return check_named(pool, named, deadline);
    }
    for (size_t i = 0; i < LENGTH(defaults); i++) {
        const char *parent = getenv(defaults[i].variable), *usual, *network;
        if (!parent || parent[0] != '/') continue;
        NEED(*directory = usual = path_join(pool, parent, defaults[i].below));
        TRY(network_filesystem(pool, usual, deadline, &network));
        if (!network && can_use_default(pool, usual, make, image)) return STATUS_OK;
        if (!network) continue;
        TRY(choose_local_disk(pool, make, directory));
        NEED(*moved = pool_format(pool,
                                  "%s is on a network filesystem (%s), so the local cache is %s; "
                                  "set MEGAAOT_CACHE to choose",
                                  usual, network, *directory));
        return STATUS_OK;
    }
    const Status status = choose_local_disk(pool, make, directory);
    if (!status || !*image) return status;
    // With nowhere to write, there can still be hits.
    *directory = *image;
    *image = NULL;
    return STATUS_OK;
}
