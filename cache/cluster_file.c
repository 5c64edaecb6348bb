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

enum { NEW_ROOT_MODE = 02775 };

static bool is_absent(int error) { return error == ENOENT; }

static Status absent(const char *path) { return FAILURE(STATUS_MISS, "%s is not there", path); }

// Makes this host ask the server about `name` in `directory` again. Returns false if the directory
// itself is absent.
static bool forget_name(const char *directory, const char *name) {
    // Opening a directory revalidates it on NFS, where stat doesn't. Nothing is listed.
    const int descriptor = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) return !is_absent(errno);
    // FUSE forgets a name only when asked to create it. A directory can't be linked, so nothing is.
    struct statfs filesystem;
    if (fstatfs(descriptor, &filesystem) == 0 && filesystem.f_type == FUSE_MAGIC &&
        linkat(descriptor, ".", descriptor, name, 0) == 0)
        unlinkat(descriptor, name, 0);
    close(descriptor);
    return true;
}

// Does that for each step from the root's parent down to the file.
static Status forget_path(Errand *errand) {
    char *path = pool_string(&errand->pool, errand->path);
    NEED(path);
    char *slash = path + strlen(errand->root);
    for (bool present = true; present;) {
        const char kept = *slash;
        *slash = '\0';
        const char *directory = path_directory(&errand->pool, path);
        NEED(directory);
        present = forget_name(directory, path_name(path)) && kept;
        *slash = kept;
        if (present) slash += 1 + strcspn(slash + 1, "/");
    }
    return STATUS_OK;
}

static Status read_file(Errand *errand, bool afresh) {
    // O_NONBLOCK keeps a pipe in the file's place from blocking the open.
    const int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK;
    int descriptor = open(errand->path, flags);
    errand->flag = descriptor < 0 && is_absent(errno);
    if (errand->flag) {
        TRY(forget_path(errand));
        descriptor = open(errand->path, flags);
    }
    if (descriptor < 0)
        return is_absent(errno) ? absent(errand->path)
                                : SYSTEM_FAILURE(errno, "cannot open %s", errand->path);
    if (afresh) posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    const Status status = file_read_open(&errand->pool, descriptor, errand->path,
                                         2 * ENTRY_BYTES_MAX, &errand->output);
    close(descriptor);
    // A FUSE filesystem that works by path says this of a file that was deleted while open.
    if (status == STATUS_ENVIRONMENT && is_absent(failure_errno()))
        return SYSTEM_FAILURE(ESTALE, "cannot read %s", errand->path);
    return status == STATUS_INVALID ? STATUS_CORRUPT : status;
}

Status cluster_read(Errand *errand) { return read_file(errand, false); }

Status cluster_read_afresh(Errand *errand) { return read_file(errand, true); }

const char *cluster_hidden_name(Pool *pool, const char *path, const char *suffix) {
    const char *name = path_name(path);
    return pool_format(pool, "%.*s.%s.%016" PRIx64 "%s", (int)(name - path), path, name,
                       random_bits(), suffix);
}

// Some filesystems have no owners or modes to set, and a user outside the group can't give to it.
static bool inherit(int descriptor, const struct stat *root, bool is_directory) {
    const bool given = fchown(descriptor, (uid_t)-1, root->st_gid) == 0;
    const mode_t mode = root->st_mode | S_IRWXU | S_IRGRP | S_IXGRP;
    return (fchmod(descriptor, mode & (is_directory ? 03777 : 0666)) == 0) & given;
}

static int rename_if_free(const char *from, const char *to) {
    return renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE);
}

// Under a temporary name first, so that it is never seen, or left, with the umask's permissions.
static Status make_directory(Pool *pool, const char *path, const struct stat *root) {
    struct stat info;
    if (stat(path, &info) == 0) return STATUS_OK;
    const char *temporary = cluster_hidden_name(pool, path, TEMPORARY_SUFFIX);
    NEED(temporary);
    if (mkdir(temporary, 0700) != 0) return SYSTEM_FAILURE(errno, "cannot create %s", path);
    const int descriptor = open(temporary, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int error = descriptor < 0 ? errno : 0;
    if (!error) {
        inherit(descriptor, root, true);
        close(descriptor);
        // NFS has only the plain rename, which at worst replaces a rival's empty directory.
        if (rename_if_free(temporary, path) != 0 &&
            (errno == EEXIST || rename(temporary, path) != 0))
            error = errno;
    }
    if (error) rmdir(temporary);
    return error && error != EEXIST && error != ENOTEMPTY
               ? SYSTEM_FAILURE(error, "cannot create %s", path)
               : STATUS_OK;
}

static Status make_parents(Errand *errand, struct stat *root) {
    Pool *pool = &errand->pool;
    if (stat(errand->root, root) != 0) {
        const char *parent = path_directory(pool, errand->root);
        NEED(parent);
        TRY(directory_create(parent));
        TRY(make_directory(pool, errand->root,
                           &(struct stat){.st_mode = NEW_ROOT_MODE, .st_gid = (gid_t)-1}));
        if (stat(errand->root, root) != 0)
            return SYSTEM_FAILURE(errno, "cannot open %s", errand->root);
    }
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
    inherit(descriptor, &root, false);
    Status status = file_write_open(descriptor, errand->path, errand->input);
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
    // NFS can report failure for a link that it made, so look.
    const Status status = cluster_read_afresh(errand);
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
    if (utimensat(AT_FDCWD, errand->path, NULL, 0) == 0) return STATUS_OK;
    return is_absent(errno) ? absent(errand->path)
                            : SYSTEM_FAILURE(errno, "cannot touch %s", errand->path);
}

Status cluster_remove(Errand *errand) {
    if (remove(errand->path) == 0 || is_absent(errno)) return STATUS_OK;
    return SYSTEM_FAILURE(errno, "cannot remove %s", errand->path);
}

static double seconds_of(struct timespec time) {
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

Status cluster_modified(const char *path, double *modified) {
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct statx info;
    const int error = descriptor < 0 || statx(descriptor, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC,
                                              STATX_MTIME, &info) != 0
                          ? errno
                          : 0;
    if (descriptor >= 0) close(descriptor);
    if (descriptor < 0 || error) return SYSTEM_FAILURE(error, "cannot open %s", path);
    *modified = seconds_of((struct timespec){info.stx_mtime.tv_sec, info.stx_mtime.tv_nsec});
    return STATUS_OK;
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
            files[found++] =
                (ClusterFile){names[i], (uint64_t)info.st_size, seconds_of(info.st_mtim),
                              seconds_of(info.st_ctim), S_ISDIR(info.st_mode)};
        else if (!is_absent(errno) && errno != ESTALE)
            return SYSTEM_FAILURE(errno, "cannot open %s", path);
    }
    errand->output = (Bytes){(const uint8_t *)files, found * sizeof *files};
    return STATUS_OK;
}
