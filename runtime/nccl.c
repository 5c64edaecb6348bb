#include "runtime/nccl.h"

#include <dlfcn.h>

#define SYMBOL(function) LIBRARY_SYMBOL(Nccl, function)
#define LIBRARY "libnccl.so.2"

static Status find_library(bool must_be_loaded, void **handle) {
    *handle = RTLD_DEFAULT;
    if (dlsym(RTLD_DEFAULT, "ncclCommInitRankConfig")) return STATUS_OK;
    // Python loads PyTorch's copy without making its symbols global.
    *handle = dlopen(LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    if (*handle) return STATUS_OK;
    if (must_be_loaded)
        return FAILURE(STATUS_INVALID,
                       "the NCCL that made this communicator can't be found in the process; link "
                       "it as " LIBRARY ", or make the communicator from an id");
    if (library_open(LIBRARY, handle))
        return FAILURE(STATUS_ENVIRONMENT,
                       "several ranks need NCCL, and it isn't here (%s); install it, or add its "
                       "directory to LD_LIBRARY_PATH",
                       failure_message());
    return STATUS_OK;
}

Status nccl_open(Nccl *nccl, bool must_be_loaded) {
    static const LibrarySymbol symbols[] = {NCCL_FUNCTIONS(SYMBOL)};
    void *handle;
    TRY(find_library(must_be_loaded, &handle));
    const Status status = library_bind(handle, "NCCL", symbols, LENGTH(symbols), nccl);
    if (status) failure_append("; upgrade it to release 2.18 or later");
    return status;
}

int nccl_start_joining(const Nccl *nccl, const NcclId *id, int rank, int size, int thread_blocks,
                       NcclComm *made) {
    NcclConfig config = {.size = sizeof config,
                         .magic = 0xcafebeef,
                         .version = 21700,
                         .blocking = 0,
                         .cluster_size = NCCL_DEFAULT,
                         .least_blocks = thread_blocks,
                         .most_blocks = thread_blocks};
    return nccl->ncclCommInitRankConfig(made, size, *id, rank, &config);
}

Status nccl_status(const Nccl *nccl, int result, const char *function) {
    if (result == NCCL_SUCCESS) return STATUS_OK;
    const char *detail = nccl->ncclGetLastError(NULL);
    failure_set(0, "%s failed (%s)", function, nccl->ncclGetErrorString(result));
    if (detail && detail[0]) failure_append(": %s", detail);
    return STATUS_ENVIRONMENT;
}
