#include "runtime/join.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/exchange.h"
#include "runtime/watchdog.h"

enum { NCCL_DEFAULT = INT_MIN };

// The variable overrides what megaaot asks for. NCCL's first call may set it, from nccl.conf.
static Status check_not_blocking(void) {
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (!blocking || strtol(blocking, NULL, 0) != 1) return STATUS_OK;
    return FAILURE(STATUS_ENVIRONMENT,
                   "with NCCL_COMM_BLOCKING=1, NCCL could wait for a dead rank for ever; unset it");
}

static Status join(Communicator *self, const NcclId *id, int thread_blocks, NcclComm *made) {
    NcclConfig config = {.size = sizeof config,
                         .magic = 0xcafebeef,
                         .version = 21700,
                         .blocking = 0,
                         .cluster_size = NCCL_DEFAULT,
                         .least_blocks = thread_blocks,
                         .most_blocks = thread_blocks};
    const int result =
        self->nccl.ncclCommInitRankConfig(made, self->size, *id, self->rank, &config);
    return communicator_await_call(self, *made, result, "ncclCommInitRankConfig", INFINITY);
}

static Status join_through(Communicator *self, NcclComm existing, int thread_blocks,
                           NcclComm *made) {
    NcclId id = {0};
    if (self->rank == 0) TRY(NCCL(&self->nccl, ncclGetUniqueId, &id));
    TRY(exchange_id(self, existing, &id));
    return join(self, &id, thread_blocks, made);
}

Status join_ranks(Communicator *communicator, NcclComm *data, NcclComm *control) {
    TRY(CUDA(&communicator->device.driver, cuCtxSetCurrent, communicator->device.context));
    TRY(communicator->parent ? join_through(communicator, communicator->parent, NCCL_DEFAULT, data)
                             : join(communicator, &communicator->id, NCCL_DEFAULT, data));
    TRY(check_not_blocking());
    // One thread block is enough for messages, and NCCL sets buffers aside for each.
    return join_through(communicator, *data, 1, control);
}
