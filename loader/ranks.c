// The public calls on communicators.
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/launcher.h"
#include "loader/load.h"
#include "loader/vote.h"
#include "runtime/watchdog.h"

_Static_assert(sizeof(megaaot_id) == sizeof(NcclId), "an id is NCCL's");

megaaot_status megaaot_launcher(int *rank, int *size, int *local_rank) {
    JobPlace place;
    const Status status = launcher_place(&place);
    if (status) return (megaaot_status)status;
    if (rank) *rank = place.rank;
    if (size) *size = place.size;
    if (local_rank) *local_rank = place.local_rank;
    return MEGAAOT_OK;
}

static Status make_id(NcclId *id) {
    Nccl nccl;
    TRY(nccl_open(&nccl, false));
    return NCCL(&nccl, ncclGetUniqueId, id);
}

megaaot_status megaaot_make_id(megaaot_id *id) {
    return id ? (megaaot_status)make_id((NcclId *)id) : NULL_ARGUMENT();
}

static Status check_seconds(double seconds) {
    // Much more would overflow a deadline.
    if (seconds >= 0 && seconds <= 1e9) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "a timeout can't be %g; give seconds, up to 1e9, or 0 for the default", seconds);
}

static Status choose_timeout(double *timeout) {
    TRY(check_seconds(*timeout));
    return *timeout > 0 ? STATUS_OK
                        : settings_seconds(&(Settings){0}, SETTING_RANK_TIMEOUT, timeout);
}

// Fills in what the caller left to the settings and to the launcher.
static Status choose_defaults(int *rank, int *size, double *timeout) {
    TRY(choose_timeout(timeout));
    if (*rank != MEGAAOT_FROM_LAUNCHER && *size != MEGAAOT_FROM_LAUNCHER) return STATUS_OK;
    JobPlace place;
    TRY(launcher_place(&place));
    if (*rank == MEGAAOT_FROM_LAUNCHER) *rank = place.rank;
    if (*size == MEGAAOT_FROM_LAUNCHER) *size = place.size;
    return STATUS_OK;
}

megaaot_status megaaot_communicator_from_id(const megaaot_id *id, int rank, int size,
                                            double timeout, megaaot_communicator **communicator) {
    if (!communicator) return NULL_ARGUMENT();
    *communicator = NULL;
    Status status = choose_defaults(&rank, &size, &timeout);
    if (!status)
        status = communicator_from_id((const NcclId *)id, rank, size, timeout, communicator);
    return (megaaot_status)status;
}

static Status read_id(const char *path, NcclId *id) {
    LOCAL_POOL(pool);
    const char *directory = path_directory(&pool, path), **names;
    size_t count;
    Bytes bytes;
    NEED(directory);
    // NFS remembers that a file was missing until its directory is read again.
    TRY(directory_list(&pool, directory, &names, &count));
    if (!file_is_regular(path)) return STATUS_MISS;
    TRY(file_read(&pool, path, 4096, &bytes));
    if (bytes.size != sizeof *id)
        return FAILURE(STATUS_INVALID, "%s holds something other than an id; name a new file",
                       path);
    memcpy(id, bytes.data, sizeof *id);
    return STATUS_OK;
}

static Status await_id(const char *path, double timeout, NcclId *id) {
    const double deadline = clock_now() + timeout;
    for (int attempt = 1;; attempt++) {
        const Status status = read_id(path, id);
        if (status != STATUS_MISS) return status;
        if (clock_now() > deadline)
            return FAILURE(STATUS_ENVIRONMENT,
                           "rank 0 has not written %s within %g s; check that it was started, and "
                           "that all ranks see this directory, or raise MEGAAOT_RANK_TIMEOUT",
                           path, timeout);
        clock_sleep(clock_back_off(attempt, 0.005, 0.5));
    }
}

// Writes a new id to the file. An old file is refused: other ranks may have read it already.
static Status publish_id(const char *path, NcclId *id) {
    if (access(path, F_OK) == 0)
        return FAILURE(STATUS_INVALID,
                       "%s is there already, perhaps from a job that was killed; remove it, or "
                       "name a new file for each job",
                       path);
    TRY(make_id(id));
    return file_replace(path, (Bytes){(const uint8_t *)id, sizeof *id});
}

static Status from_file(const char *path, int rank, int size, double timeout, Communicator **made) {
    TRY(choose_defaults(&rank, &size, &timeout));
    if (size <= 1 || rank < 0 || rank >= size)
        return communicator_from_id(NULL, rank, size, timeout, made);
    NcclId id;
    TRY(rank == 0 ? publish_id(path, &id) : await_id(path, timeout, &id));
    const Status status = communicator_from_id(&id, rank, size, timeout, made);
    if (rank == 0) unlink(path);
    return status;
}

megaaot_status megaaot_communicator_from_file(const char *path, int rank, int size, double timeout,
                                              megaaot_communicator **communicator) {
    if (communicator) *communicator = NULL;
    if (!path || !communicator) return NULL_ARGUMENT();
    return (megaaot_status)from_file(path, rank, size, timeout, communicator);
}

megaaot_status megaaot_communicator_from_nccl(struct ncclComm *comm, double timeout,
                                              megaaot_communicator **communicator) {
    if (communicator) *communicator = NULL;
    if (!comm || !communicator) return NULL_ARGUMENT();
    const Status status = choose_timeout(&timeout);
    return (megaaot_status)(status ? status : communicator_from_nccl(comm, timeout, communicator));
}

megaaot_status megaaot_communicator_stand_in(int rank, int size,
                                             megaaot_communicator **communicator) {
    return communicator ? (megaaot_status)communicator_stand_in(rank, size, communicator)
                        : NULL_ARGUMENT();
}

void megaaot_communicator_free(megaaot_communicator *communicator) {
    communicator_release(communicator);
}

megaaot_status megaaot_communicator_check(megaaot_communicator *communicator) {
    return communicator ? (megaaot_status)communicator_check(communicator) : NULL_ARGUMENT();
}

megaaot_status megaaot_meet(megaaot_communicator *communicator, const char *failure,
                            double timeout) {
    if (!communicator) return NULL_ARGUMENT();
    const Communicators one = {.items = {{.communicator = communicator}}, .count = 1};
    Vote vote = {.communicators = &one};
    vote_note(&vote, check_seconds(timeout));
    if (!vote.failure.status) vote.patience = timeout;
    if (failure) vote_note(&vote, FAILURE(STATUS_ENVIRONMENT, "%s", failure));
    vote_round(&vote, ROUND_MEETING);
    return (megaaot_status)vote_result(&vote);
}

int megaaot_should_record(const megaaot_communicator *communicator) {
    return communicator && communicator->should_record;
}
