#include "cache/database.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "cache/ownership.h"
#include "cache/retry.h"

enum { MAP_HEADROOM = 4 << 20 };
// File times move in ticks, of up to this many seconds, so a stray write can leave them as they are
// unless they are further than that from now.
enum { FILE_TIME_TICK = 2 };
// Raise it when a check is added, so that files which were stamped without it are checked again.
enum { CHECKS = 1 };

// The lock and the open database.
typedef struct {
    const Database *database;
    bool writing;
    int directory, gate;
    MDB_env *env;
} Access;

// The data file as it was when it was last known to be sound and megaaot's. It is kept in the gate
// file, and saves checking every page at every opening.
typedef struct {
    uint64_t inode, size;
    struct timespec modified, changed;
    uint64_t checks; // which were made
} Stamp;

static Stamp stamp_of(const struct stat *info) {
    return (Stamp){info->st_ino, (uint64_t)info->st_size, info->st_mtim, info->st_ctim, CHECKS};
}

static bool is_stamped(const Access *access, const struct stat *info) {
    const Stamp now = stamp_of(info);
    uint8_t stored[sizeof now];
    return pread(access->gate, stored, sizeof stored, 0) == sizeof stored &&
           bytes_equal((Bytes){stored, sizeof stored}, (Bytes){(const uint8_t *)&now, sizeof now});
}

// Without a stamp the next opening is slower, and no worse, so callers ignore the result.
static bool write_stamp(const Access *access, Stamp stamp) {
    return pwrite(access->gate, &stamp, sizeof stamp, 0) == sizeof stamp;
}

static void stamp_if_settled(const Access *access, const struct stat *info) {
    if (fabs(clock_wall() - (double)info->st_mtim.tv_sec) > FILE_TIME_TICK)
        write_stamp(access, stamp_of(info));
}

// Needs the write lock. Backdating the file lets it be stamped at once.
static void stamp_afresh(const Access *access) {
    const char *path = access->database->path;
    const struct timespec times[2] = {{.tv_nsec = UTIME_OMIT},
                                      {.tv_sec = (time_t)clock_wall() - FILE_TIME_TICK - 1}};
    struct stat info;
    utimensat(AT_FDCWD, path, times, 0);
    if (stat(path, &info) == 0) stamp_if_settled(access, &info);
}

static Status check_pages(const Access *access, size_t size) {
    const char *path = access->database->path;
    if (size == 0) return ownership_check(access->directory, path, (Bytes){0});
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return SYSTEM_FAILURE(errno, "cannot open %s", path);
    void *map = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0);
    const Status status = map == MAP_FAILED
                              ? SYSTEM_FAILURE(errno, "cannot map %s", path)
                              : ownership_check(access->directory, path, (Bytes){map, size});
    if (map != MAP_FAILED) munmap(map, size);
    close(descriptor);
    return status;
}

static Status check_file(const Access *access, bool trust_stamp) {
    const char *path = access->database->path;
    struct stat info;
    if (stat(path, &info) != 0)
        return errno == ENOENT ? lmdb_status(MDB_NOTFOUND)
                               : SYSTEM_FAILURE(errno, "cannot open %s", path);
    const bool is_regular = S_ISREG(info.st_mode);
    if (is_regular && trust_stamp && is_stamped(access, &info)) return STATUS_OK;
    const Status status = check_pages(access, is_regular ? (size_t)info.st_size : 0);
    if (status == STATUS_CORRUPT && !is_regular)
        return FAILURE(STATUS_CORRUPT, "%s is not a regular file", path);
    if (status == STATUS_CORRUPT) failure_prefix("%s is damaged: ", path);
    if (status == STATUS_OK) stamp_if_settled(access, &info);
    if (status == STATUS_CORRUPT) write_stamp(access, (Stamp){0});
    return status;
}

// A gate is a sign that the directory is megaaot's, so none is made beside another's database.
static Status check_before_gate(const Access *access) {
    const Database *database = access->database;
    if (faccessat(access->directory, GATE, F_OK, 0) == 0) return STATUS_OK;
    TRY(lock_before(access->directory, LOCK_SH, database->deadline, database->directory));
    const Status status = check_file(access, false);
    flock(access->directory, LOCK_UN);
    return status == STATUS_ENVIRONMENT ? status : STATUS_OK;
}

// Everyone passes the gate on the way to the lock, and a writer holds it shut while it waits.
// Otherwise readers that overlap would keep it out for ever.
static Status take_lock(Access *access) {
    const Database *database = access->database;
    if (access->writing) TRY(directory_create(database->directory));
    access->directory = open(database->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (access->directory < 0 && errno == ENOENT && !access->writing)
        return lmdb_status(MDB_NOTFOUND);
    if (access->directory < 0) return SYSTEM_FAILURE(errno, "cannot open %s", database->directory);
    if (access->writing) TRY(check_before_gate(access));
    access->gate =
        openat(access->directory, GATE, O_RDWR | O_CLOEXEC | (access->writing ? O_CREAT : 0), 0666);
    if (access->gate < 0 && access->writing)
        return SYSTEM_FAILURE(errno, "cannot write in %s", database->directory);
    if (access->gate < 0) access->gate = openat(access->directory, GATE, O_RDONLY | O_CLOEXEC);
    const int operation = access->writing ? LOCK_EX : LOCK_SH;
    if (access->gate >= 0)
        TRY(lock_before(access->gate, operation, database->deadline, database->directory));
    TRY(lock_before(access->directory, operation, database->deadline, database->directory));
    if (access->gate >= 0 && !access->writing) flock(access->gate, LOCK_UN);
    return STATUS_OK;
}

static void close_env(Access *access) {
    if (access->env) mdb_env_close(access->env);
    access->env = NULL;
}

static void release(Access *access) {
    close_env(access);
    unlock_and_close(access->directory);
    unlock_and_close(access->gate);
}

// Needs the write lock. Afterwards the file is sound, or there is none (STATUS_MISS).
static Status set_aside_if_damaged(const Access *access) {
    const Database *database = access->database;
    const Status status = check_file(access, true);
    if (status != STATUS_CORRUPT) return status;
    char aside[PATH_MAX + 16];
    snprintf(aside, sizeof aside, "%s.damaged", database->path);
    remove(aside);
    if (rename(database->path, aside) != 0) {
        failure_append("; remove it");
        return STATUS_CORRUPT;
    }
    failure_append("; it is now %s, and the local cache starts afresh", aside);
    events_fault(database->events, database->path);
    return lmdb_status(MDB_NOTFOUND);
}

static Status open_env(Access *access, uint64_t map_size) {
    TRY(lmdb_status(mdb_env_create(&access->env)));
    TRY(lmdb_status(mdb_env_set_mapsize(access->env, map_size)));
    const unsigned flags = MDB_NOLOCK | MDB_NOSUBDIR | (access->writing ? 0 : MDB_RDONLY);
    return lmdb_status(mdb_env_open(access->env, access->database->path, flags, 0666));
}

static Status transact(Access *access, uint64_t map_size, Transaction *transaction, void *context) {
    MDB_txn *txn;
    TRY(open_env(access, map_size));
    TRY(lmdb_begin(access->env, access->writing ? 0 : MDB_RDONLY, &txn));
    const Status status = transaction(txn, context);
    if (status || !access->writing) {
        mdb_txn_abort(txn);
        return status;
    }
    return lmdb_status(mdb_txn_commit(txn));
}

// Gives back the room that a failed write took, which may have been all that the disk had.
static Status cut_unused_tail(Access *access) {
    const Database *database = access->database;
    TRY(open_env(access, 1));
    MDB_envinfo used;
    MDB_stat pages;
    mdb_env_info(access->env, &used);
    mdb_env_stat(access->env, &pages);
    const uint64_t size = (used.me_last_pgno + 1) * pages.ms_psize;
    if (database_size(database) > size && truncate(database->path, (off_t)size) != 0)
        return lmdb_status(errno);
    return STATUS_OK;
}

// LMDB reports a write that a full disk cut short as EIO.
static Status name_full_disk(const Database *database, Status status) {
    struct statvfs disk;
    const int error = status == STATUS_ENVIRONMENT ? failure_errno() : 0;
    if (error == ENOSPC || (error == EIO && statvfs(database->directory, &disk) == 0 &&
                            disk.f_bavail * disk.f_frsize < 1 << 20))
        return SYSTEM_FAILURE(ENOSPC, "cannot write %s", database->path);
    if (status == STATUS_ENVIRONMENT) failure_prefix("cannot write %s: ", database->path);
    return status;
}

static Status write_locked(Access *access, Transaction *transaction, void *context) {
    const Database *database = access->database;
    TRY(take_lock(access));
    Status status = set_aside_if_damaged(access);
    if (status && status != STATUS_MISS) return status;
    const bool is_new = status == STATUS_MISS;
    uint64_t headroom = MAP_HEADROOM;
    do {
        status = transact(access, database_size(database) + headroom, transaction, context);
        close_env(access);
        headroom *= 8;
    } while (status == STATUS_ENVIRONMENT && failure_errno() == EFBIG &&
             headroom < 64 * ENTRY_BYTES_MAX);
    SavedFailure result;
    failure_save(&result, name_full_disk(database, status));
    if (!status)
        stamp_afresh(access);
    else if (is_new)
        unlink(database->path);
    else
        cut_unused_tail(access);
    return failure_restore(&result);
}

Status database_write(const Database *database, Transaction *transaction, void *context) {
    Retry retry = {
        .events = database->events, .operation = "write local", .deadline = database->deadline};
    Status status;
    do {
        Access access = {database, true, -1, -1, NULL};
        status = write_locked(&access, transaction, context);
        release(&access);
    } while (retry_again(&retry, status));
    return status;
}

// Returns the damage that is current if the directory can't be written.
static Status mend(const Database *database) {
    SavedFailure damage;
    failure_append("; it can't be set aside from here, so remove it or choose another directory");
    failure_save(&damage, STATUS_CORRUPT);
    Access access = {database, true, -1, -1, NULL};
    const Status status =
        take_lock(&access) ? failure_restore(&damage) : set_aside_if_damaged(&access);
    release(&access);
    return status;
}

// One of the two ways to read.
typedef struct {
    bool is_look;
    Transaction *transaction;
    Look *look;
    void *context;
} Reading;

static Status look_at_file(const Access *access, Reading reading, bool *damaged) {
    const char *path = access->database->path;
    TreeReader tree = {.descriptor = open(path, O_RDONLY | O_CLOEXEC)};
    if (tree.descriptor < 0) return SYSTEM_FAILURE(errno, "cannot open %s", path);
    tree.file.size = database_size(access->database);
    Status status = tree_open(&tree);
    if (!status) status = reading.look(&tree, reading.context);
    close(tree.descriptor);
    if (status == STATUS_ENVIRONMENT) failure_prefix("%s: ", path);
    // The stamp may be wrong, and LMDB must not be let loose on the strength of it.
    if (status == STATUS_CORRUPT && tree.is_damaged)
        *damaged = check_file(access, false) == STATUS_CORRUPT;
    return status;
}

static Status read_once(const Database *database, Reading reading, bool *damaged) {
    Access access = {database, false, -1, -1, NULL};
    Status status = take_lock(&access);
    if (!status) status = check_file(&access, true);
    *damaged = status == STATUS_CORRUPT;
    // LMDB raises the map's size to what the file holds.
    if (!status)
        status = reading.is_look ? look_at_file(&access, reading, damaged)
                                 : transact(&access, 1, reading.transaction, reading.context);
    release(&access);
    return status;
}

static Status read_and_mend(const Database *database, Reading reading) {
    Retry retry = {
        .events = database->events, .operation = "read local", .deadline = database->deadline};
    Status status;
    do {
        bool damaged;
        status = read_once(database, reading, &damaged);
        if (damaged) status = mend(database);
        // Someone else has already replaced it.
        if (damaged && !status) status = read_once(database, reading, &damaged);
    } while (retry_again(&retry, status));
    return status;
}

Status database_read(const Database *database, Transaction *transaction, void *context) {
    return read_and_mend(database, (Reading){.transaction = transaction, .context = context});
}

Status database_look(const Database *database, Look *look, void *context) {
    return read_and_mend(database, (Reading){.is_look = true, .look = look, .context = context});
}

static Status compact_locked(Access *access) {
    const char *path = access->database->path;
    TRY(take_lock(access));
    TRY(set_aside_if_damaged(access));
    TRY(open_env(access, 1));
    char copy[PATH_MAX + 16];
    snprintf(copy, sizeof copy, "%s.compact", path);
    const int descriptor = open(copy, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (descriptor < 0) return SYSTEM_FAILURE(errno, "cannot create %s", copy);
    struct stat info;
    if (stat(path, &info) == 0) fchmod(descriptor, info.st_mode & 0777);
    Status status = lmdb_status(mdb_env_copyfd2(access->env, descriptor, MDB_CP_COMPACT));
    if (!status && (fsync(descriptor) != 0 || rename(copy, path) != 0)) status = lmdb_status(errno);
    close(descriptor);
    if (status) {
        unlink(copy);
        failure_prefix("cannot compact %s: ", path);
    }
    TRY(status);
    TRY(check_file(access, false));
    stamp_afresh(access);
    return STATUS_OK;
}

Status database_compact(const Database *database) {
    Access access = {database, true, -1, -1, NULL};
    const Status status = compact_locked(&access);
    release(&access);
    return status == STATUS_MISS ? STATUS_OK : status;
}

Status database_verify(const Database *database) {
    Access access = {database, false, -1, -1, NULL};
    Status status = take_lock(&access);
    if (!status) status = check_file(&access, false);
    release(&access);
    return status == STATUS_MISS ? STATUS_OK : status;
}

uint64_t database_size(const Database *database) {
    struct stat info;
    return stat(database->path, &info) == 0 ? (uint64_t)info.st_size : 0;
}
