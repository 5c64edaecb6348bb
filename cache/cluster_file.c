#include "cache/cluster_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "cache/entry.h"
#include "cache/ownership.h"

enum { NEW_ROOT_MODE = 02775 };

static bool is_absent(int error) { return error == ENOENT; }

static Status absent(const char *path) { return FAILURE(STATUS_MISS, "%s is not there", path); }

// Makes this host ask the server about `path` again. The directories above it are asked about only
// if they seem absent too, so the usual miss costs one more open.
static Status forget(Pool *pool, const char *path) {
    const int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    const char *directory = path_directory(pool, path), *name = path_name(path);
    NEED(directory);
    // Opening a directory revalidates it on NFS, where stat doesn't. Nothing is listed.
    int descriptor = open(directory, flags);
    if (descriptor < 0 && is_absent(errno) && strcmp(directory, path) != 0) {
        TRY(forget(pool, directory));
        descriptor = open(directory, flags);
    }
    struct statfs filesystem;
    const bool is_known = descriptor >= 0 && fstatfs(descriptor, &filesystem) == 0;
    const int error = is_known ? 0 : errno;
    // FUSE forgets a name only when asked to create it. A directory can't be linked, so nothing is.
    if (is_known && filesystem.f_type == FUSE_MAGIC &&
        linkat(descriptor, ".", descriptor, name, 0) == 0)
        unlinkat(descriptor, name, 0);
    if (descriptor >= 0) close(descriptor);
    return error_passes(error) ? SYSTEM_FAILURE(error, "cannot open %s", directory) : STATUS_OK;
}

static Status forget_path(Errand *errand) { return forget(&errand->pool, errand->path); }

static Status open_file(Errand *errand, bool afresh, int *descriptor) {
    // O_NONBLOCK keeps a pipe in the file's place from blocking the open.
    const int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK;
    *descriptor = afresh ? -1 : open(errand->path, flags);
    errand->flag = !afresh && *descriptor < 0 && is_absent(errno);
    if (afresh || errand->flag) {
        TRY(forget_path(errand));
        *descriptor = open(errand->path, flags);
    }
    if (*descriptor >= 0) return STATUS_OK;
    return is_absent(errno) ? absent(errand->path)
                            : SYSTEM_FAILURE(errno, "cannot open %s", errand->path);
}

// A FUSE filesystem that works by path says ENOENT of a file that was deleted while open.
static Status unreadable(const char *path) {
    return SYSTEM_FAILURE(is_absent(errno) ? ESTALE : errno, "cannot read %s", path);
}

// Opening is enough to bring the size and times up to date on NFS, but not on FUSE.
static Status describe(int descriptor, const char *path, bool afresh, struct stat *info) {
    struct statx unused;
    // Some containers forbid statx.
    if (afresh &&
        statx(descriptor, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &unused) &&
        errno != ENOSYS && errno != EPERM)
        return unreadable(path);
    return fstat(descriptor, info) == 0 ? STATUS_OK : unreadable(path);
}

// An errand takes no signals, so EINTR comes from the filesystem. Unlike those of base/file.h, this
// and write_all return it, to be retried with back-off and an event.
static Status read_all(Errand *errand, int descriptor, bool afresh) {
    struct stat info = {0};
    TRY(describe(descriptor, errand->path, afresh, &info));
    if (!S_ISREG(info.st_mode) || (uint64_t)info.st_size > 2 * ENTRY_BYTES_MAX)
        return FAILURE(STATUS_CORRUPT, "it is not a regular file of at most 8 GiB");
    if (afresh) posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    const size_t size = (size_t)info.st_size;
    uint8_t *data = pool_resize(&errand->pool, NULL, size + 1);
    NEED(data);
    size_t done = 0;
    for (ssize_t got = 1; got > 0 && done < size; done += (size_t)got)
        if ((got = read(descriptor, data + done, size - done)) < 0) return unreadable(errand->path);
    data[done] = 0;
    errand->output = (Bytes){data, done};
    return STATUS_OK;
}

static Status write_all(int descriptor, const char *path, Bytes bytes) {
    for (size_t done = 0; done < bytes.size;) {
        const ssize_t wrote = write(descriptor, bytes.data + done, bytes.size - done);
        if (wrote <= 0) return SYSTEM_FAILURE(wrote ? errno : EIO, "cannot write %s", path);
        done += (size_t)wrote;
    }
    return STATUS_OK;
}

static Status read_file(Errand *errand, bool afresh) {
    int descriptor;
    TRY(open_file(errand, afresh, &descriptor));
    const Status status = read_all(errand, descriptor, afresh);
    close(descriptor);
    return status;
}

Status cluster_read(Errand *errand) { return read_file(errand, false); }

Status cluster_read_afresh(Errand *errand) { return read_file(errand, true); }

const char *cluster_hidden_name(Pool *pool, const char *path, const char *suffix) {
    const char *name = path_name(path);
    return pool_format(pool, "%.*s.%s.%016" PRIx64 "%s", (int)(name - path), path, name,
                       random_bits(), suffix);
}

// Some filesystems have no owners or modes to set, and a user outside the group can't give to it.
// So only a fault that passes is a failure.
static Status inherit(int descriptor, const char *path, const struct stat *root, mode_t mask) {
    const mode_t mode = root->st_mode | S_IRWXU | S_IRGRP | S_IXGRP;
    const bool is_for_another = geteuid() == 0 && root->st_uid != 0;
    if ((fchown(descriptor, (uid_t)-1, root->st_gid) != 0 && error_passes(errno)) ||
        (fchmod(descriptor, mode & mask) != 0 && error_passes(errno)) ||
        (is_for_another && fchown(descriptor, root->st_uid, (gid_t)-1) != 0 && error_passes(errno)))
        return SYSTEM_FAILURE(errno, "cannot set the permissions of %s", path);
    return STATUS_OK;
}

static int rename_if_free(const char *from, const char *to) {
    return renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE);
}

// Under a temporary name first, so that it is never seen, or left, with the umask's permissions.
static Status make_directory(Pool *pool, const char *path, const struct stat *root) {
    struct stat info;
    if (stat(path, &info) == 0) return STATUS_OK;
    if (!is_absent(errno)) return SYSTEM_FAILURE(errno, "cannot open %s", path);
    const char *temporary = cluster_hidden_name(pool, path, TEMPORARY_SUFFIX);
    NEED(temporary);
    if (mkdir(temporary, 0700) != 0) return SYSTEM_FAILURE(errno, "cannot create %s", path);
    const int descriptor = open(temporary, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    Status status = descriptor < 0 ? SYSTEM_FAILURE(errno, "cannot create %s", path)
                                   : inherit(descriptor, path, root, 03777);
    if (descriptor >= 0) close(descriptor);
    if (!status && rename_if_free(temporary, path) == 0) return STATUS_OK;
    // NFS has only the plain rename, which at worst replaces a rival's empty directory.
    if (!status && errno != EEXIST && !error_passes(errno) && rename(temporary, path) == 0)
        return STATUS_OK;
    if (!status && errno != EEXIST && errno != ENOTEMPTY)
        status = SYSTEM_FAILURE(errno, "cannot create %s", path);
    rmdir(temporary);
    return status;
}

// A missing parent gets a new root's permissions too, or the umask could bar the way to it.
static Status make_root(Pool *pool, const char *path, struct stat *info) {
    if (stat(path, info) == 0) return STATUS_OK;
    const int error = errno;
    const char *parent = path_directory(pool, path);
    NEED(parent);
    if (!is_absent(error) || strcmp(parent, path) == 0)
        return SYSTEM_FAILURE(error, "cannot open %s", path);
    TRY(make_root(pool, parent, info));
    TRY(make_directory(pool, path, &(struct stat){.st_mode = NEW_ROOT_MODE, .st_gid = (gid_t)-1}));
    return stat(path, info) == 0 ? STATUS_OK : SYSTEM_FAILURE(errno, "cannot open %s", path);
}

static Status make_parents(Errand *errand, struct stat *root) {
    Pool *pool = &errand->pool;
    TRY(make_root(pool, errand->root, root));
    for (const char *slash = strchr(errand->path + strlen(errand->root) + 1, '/'); slash;
         slash = strchr(slash + 1, '/')) {
        const char *directory = pool_copy(pool, errand->path, (size_t)(slash - errand->path));
        NEED(directory);
        TRY(make_directory(pool, directory, root));
    }
    return STATUS_OK;
}

static Status write_temporary(Errand *errand, const char *temporary) {
    struct stat root;
    TRY(make_parents(errand, &root));
    const int descriptor = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor < 0) return SYSTEM_FAILURE(errno, "cannot write %s", errand->path);
    Status status = inherit(descriptor, errand->path, &root, 0666);
    if (!status) status = write_all(descriptor, errand->path, errand->input);
    // On NFS a full export may fail nothing but the fsync.
    if (!status && fsync(descriptor) != 0)
        status = SYSTEM_FAILURE(errno, "cannot write %s", errand->path);
    if (close(descriptor) != 0 && !status)
        status = SYSTEM_FAILURE(errno, "cannot write %s", errand->path);
    return status;
}

static Status link_into_place(Errand *errand, const char *temporary) {
    errand->flag = true;
    if (link(temporary, errand->path) == 0) return STATUS_OK;
    const int error = errno;
    if ((error == EPERM || error == ENOTSUP || error == ENOSYS) &&
        rename_if_free(temporary, errand->path) == 0)
        return STATUS_OK;
    // NFS can report failure for a link that it made, so look. The same bytes may also be an old
    // file's, which has to be as young as ours would have been.
    Status status = cluster_touch(errand);
    if (!status) status = cluster_read_afresh(errand);
    if (status == STATUS_MISS)
        return SYSTEM_FAILURE(error == EEXIST ? ESTALE : error, "cannot publish %s", errand->path);
    TRY(status);
    errand->flag = bytes_equal(errand->output, errand->input);
    return STATUS_OK;
}

static Status sync_name(Errand *errand) {
    const char *directory = path_directory(&errand->pool, errand->path);
    NEED(directory);
    const int descriptor = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    const int error = descriptor < 0 || fsync(descriptor) != 0 ? errno : 0;
    if (descriptor >= 0) close(descriptor);
    // Not every filesystem can sync a directory.
    return error && error != EINVAL && error != ENOTSUP && error != ENOSYS
               ? SYSTEM_FAILURE(error, "cannot sync %s", directory)
               : STATUS_OK;
}

static Status publish(Errand *errand, bool replace) {
    const char *temporary = cluster_hidden_name(&errand->pool, errand->path, TEMPORARY_SUFFIX);
    NEED(temporary);
    Status status = write_temporary(errand, temporary);
    if (!status && !replace) status = link_into_place(errand, temporary);
    if (!status && replace && rename(temporary, errand->path) != 0)
        status = SYSTEM_FAILURE(errno, "cannot replace %s", errand->path);
    // If this fails, a collector removes it.
    unlink(temporary);
    if (!status) status = sync_name(errand);
    // A directory or the temporary file went from under us, or this host thinks so. That passes.
    if (status == STATUS_ENVIRONMENT && is_absent(failure_errno())) {
        TRY(forget_path(errand));
        return SYSTEM_FAILURE(ESTALE, "cannot publish %s", errand->path);
    }
    return status;
}

Status cluster_publish(Errand *errand) { return publish(errand, false); }

Status cluster_replace(Errand *errand) { return publish(errand, true); }

Status cluster_touch(Errand *errand) {
    TRY(forget_path(errand));
    if (utimensat(AT_FDCWD, errand->path, NULL, 0) == 0) return STATUS_OK;
    if (errno == EROFS || errno == EACCES || errno == EPERM) return STATUS_OK;
    return is_absent(errno) ? absent(errand->path)
                            : SYSTEM_FAILURE(errno, "cannot touch %s", errand->path);
}

Status cluster_remove(Errand *errand) {
    if (remove(errand->path) == 0 || is_absent(errno)) return STATUS_OK;
    return SYSTEM_FAILURE(errno, "cannot remove %s", errand->path);
}

Status cluster_check_ownership(Errand *errand) { return ownership_check_named(errand->path); }

static double seconds_of(struct timespec time) {
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static ClusterFile file_of(const char *name, const struct stat *info) {
    return (ClusterFile){.name = name,
                         .size = (uint64_t)info->st_size,
                         .modified = seconds_of(info->st_mtim),
                         .changed = seconds_of(info->st_ctim),
                         .owner = info->st_uid,
                         .is_directory = S_ISDIR(info->st_mode)};
}

Status cluster_describe(Errand *errand) {
    ClusterFile *file;
    NEW(&errand->pool, file, 1);
    errand->output = (Bytes){(const uint8_t *)file, sizeof *file};
    int descriptor;
    TRY(open_file(errand, true, &descriptor));
    struct stat info = {0};
    const Status status = describe(descriptor, errand->path, true, &info);
    close(descriptor);
    if (!status) *file = file_of(NULL, &info);
    return status;
}

Status cluster_list(Errand *errand) {
    Pool *pool = &errand->pool;
    const char **names;
    size_t count, found = 0;
    TRY(forget_path(errand));
    TRY(directory_list(pool, errand->path, &names, &count));
    ClusterFile *files;
    NEW(pool, files, count);
    for (size_t i = 0; i < count; i++) {
        const char *path = path_join(pool, errand->path, names[i]);
        NEED(path);
        struct stat info = {0};
        if (errand->flag || stat(path, &info) == 0)
            files[found++] = file_of(names[i], &info);
        else if (errno == EACCES || errno == ELOOP || errno == ENOTDIR)
            files[found++] = (ClusterFile){.name = names[i], .error = errno};
        else if (!is_absent(errno) && errno != ESTALE)
            return SYSTEM_FAILURE(errno, "cannot open %s", path);
    }
    errand->output = (Bytes){(const uint8_t *)files, found * sizeof *files};
    return STATUS_OK;
}
