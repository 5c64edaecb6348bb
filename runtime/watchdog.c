#include "runtime/watchdog.h"

#include <math.h>
#include <sched.h>

#include "base/clock.h"

#define TICK_SECONDS 0.05
// How long an abort gets to stop the thread with which NCCL carries out a call.
#define CANCEL_SECONDS 1.0

#define DAMAGE                                                                                     \
    ". The launch is lost, and CUDA fails every wait and copy that follows it with a device-side " \
    "assert; start the job again from a checkpoint"

bool communicator_has_failed_launch(const Communicator *communicator) {
    const ConfirmFlags *flags = communicator->confirmation.flags;
    return flags && flags->has_failed;
}

Status communicator_break(Communicator *communicator) {
    // Any other failure is then only a consequence.
    if (communicator_has_failed_launch(communicator))
        failure_set(0,
                    "rank %d could not confirm a launch with the others. One has given up, or has "
                    "launched something else; see that rank's own error" DAMAGE,
                    communicator->rank);
    HOLD_MUTEX(&communicator->mutex);
    if (!communicator->is_broken) {
        failure_save(&communicator->failure, STATUS_ENVIRONMENT);
        // The GPU has to know before anything is aborted.
        if (communicator->confirmation.flags) communicator->confirmation.flags->is_broken = 1;
        communicator->is_broken = true;
    }
    return failure_restore(&communicator->failure);
}

Status communicator_check(Communicator *communicator) {
    if (communicator->is_broken) return failure_restore(&communicator->failure);
    return communicator_has_failed_launch(communicator) ? communicator_break(communicator)
                                                        : STATUS_OK;
}

Status communicator_lose_launch(Communicator *communicator) {
    failure_append(". What the launch has written is not to be trusted; start the job again from "
                   "a checkpoint");
    return communicator_break(communicator);
}

Status communicator_begin_call(Communicator *communicator) {
    HOLD_MUTEX(&communicator->mutex);
    communicator->is_in_call = !communicator->is_broken;
    return communicator->is_in_call ? STATUS_OK : failure_restore(&communicator->failure);
}

Status communicator_await_call(Communicator *communicator, NcclComm comm, int result,
                               const char *function, double seconds) {
    for (const double start = clock_now(); result == NCCL_IN_PROGRESS;) {
        TRY(communicator_check(communicator));
        if (clock_now() - start > seconds)
            return FAILURE(STATUS_ENVIRONMENT,
                           "NCCL on rank %d has waited %g s (MEGAAOT_RANK_TIMEOUT) to connect to "
                           "another rank, which may have died; see that rank's own error",
                           communicator->rank, seconds);
        poll_pause(start);
        TRY(NCCL(&communicator->nccl, ncclCommGetAsyncError, comm, &result));
    }
    return nccl_status(&communicator->nccl, result, function);
}

Status communicator_end_call(Communicator *communicator, Channel *channel, int result,
                             const char *function) {
    const Status status = communicator_await_call(communicator, channel->comm, result, function,
                                                  communicator->timeout);
    if (status) communicator_break(communicator);
    pthread_mutex_lock(&communicator->mutex);
    communicator->is_in_call = false;
    pthread_mutex_unlock(&communicator->mutex);
    // NCCL's thread may still hold the stream, which the caller is about to destroy.
    if (status && result == NCCL_IN_PROGRESS)
        flag_wait(&channel->ending.done, clock_now() + CANCEL_SECONDS);
    return communicator_check(communicator);
}

// Numbers wrap around. `finished` starts as zeros, so numbers up to 0 count as finished.
static bool has_finished(const Communicator *self, uint32_t launch) {
    return (int32_t)(self->finished[launch % LAUNCHES_AHEAD] - launch) >= 0;
}

static bool find_unfinished(const Communicator *self, uint32_t *oldest) {
    const uint32_t launched = self->launched;
    for (*oldest = launched - LAUNCHES_AHEAD + 1; *oldest != launched + 1; ++*oldest)
        if (!has_finished(self, *oldest)) return true;
    return false;
}

static Status ask_nccl(const Communicator *self, const Channel *channel) {
    int result = NCCL_SUCCESS;
    TRY(NCCL(&self->nccl, ncclCommGetAsyncError, channel->comm, &result));
    if (result == NCCL_IN_PROGRESS || !nccl_status(&self->nccl, result, "a collective"))
        return STATUS_OK;
    failure_prefix("rank %d has lost touch with another, which may have died; see that rank's "
                   "own error. NCCL says that ",
                   self->rank);
    return STATUS_ENVIRONMENT;
}

typedef struct {
    bool is_waiting;
    uint32_t launch; // the oldest that is unfinished
    double since;
} Progress;

// A thread that is in a call does its own polling.
static Status ask_nccl_if_free(Communicator *self) {
    HOLD_MUTEX(&self->mutex);
    if (self->is_in_call) return STATUS_OK;
    const Channel *channel;
    for (size_t i = 0; (channel = communicator_channel(self, i)); i++) TRY(ask_nccl(self, channel));
    return STATUS_OK;
}

static Status look(Communicator *self, Progress *progress) {
    uint32_t oldest;
    const bool is_waiting = find_unfinished(self, &oldest);
    if (!is_waiting || !progress->is_waiting || oldest != progress->launch)
        *progress = (Progress){is_waiting, oldest, clock_now()};
    Status status = ask_nccl_if_free(self);
    if (!status && is_waiting && clock_now() - progress->since > self->timeout)
        status = FAILURE(STATUS_ENVIRONMENT,
                         "a launch on rank %d has waited %g s (MEGAAOT_RANK_TIMEOUT) for the other "
                         "ranks. One has died, has stopped launching, or is loading a bundle by "
                         "itself; see that rank's own error",
                         self->rank, self->timeout);
    if (status && is_waiting) failure_append(DAMAGE);
    return status;
}

bool watchdog_wait(Communicator *self) {
    Progress progress = {0};
    while (!flag_wait(&self->is_closing, clock_now() + TICK_SECONDS)) {
        if (!communicator_check(self) && look(self, &progress)) communicator_break(self);
        // No call begins once it is broken.
        HOLD_MUTEX(&self->mutex);
        if (self->is_broken && !self->is_in_call) return true;
    }
    return false;
}

void poll_pause(double start) {
    const double waited = clock_now() - start;
    if (waited < 1e-3)
        sched_yield();
    else
        clock_sleep(fmin(waited / 20, 0.01));
}

// A kernel's fault ends the context, and no launch is ever reported finished.
static Status check_context(const Communicator *self) {
    const CUresult result = self->device.driver.cuStreamQuery(self->stream);
    return result == CUDA_ERROR_NOT_READY
               ? STATUS_OK
               : driver_status(&self->device.driver, result, "work on the GPU");
}

static Status await_launch(Communicator *self, uint32_t launch) {
    for (double start = 0; !self->is_broken && !has_finished(self, launch); poll_pause(start)) {
        if (start == 0) start = clock_now();
        if (check_context(self)) return communicator_break(self);
    }
    return communicator_check(self);
}

Status communicator_make_room(Communicator *communicator) {
    if (communicator->size == 1) return STATUS_OK;
    return await_launch(communicator, communicator->launched + 1 - LAUNCHES_AHEAD);
}

Status communicator_track_launch(Communicator *communicator, CUstream stream) {
    if (communicator->size == 1) return STATUS_OK;
    const uint32_t launch = communicator->launched + 1;
    if (CUDA(&communicator->device.driver, cuStreamWriteValue32, stream,
             (CUdeviceptr)&communicator->finished[launch % LAUNCHES_AHEAD], launch, 0))
        return communicator_lose_launch(communicator);
    communicator->launched = launch;
    return STATUS_OK;
}

Status communicator_drain(Communicator *communicator) {
    for (uint32_t oldest; communicator->size > 1 && find_unfinished(communicator, &oldest);)
        TRY(await_launch(communicator, oldest));
    return communicator_check(communicator);
}

bool communicator_settle(Communicator *communicator) {
    if (communicator_drain(communicator) == STATUS_OK) return true;
    const double start = clock_now();
    for (uint32_t oldest; find_unfinished(communicator, &oldest) && !check_context(communicator);
         poll_pause(start))
        if (clock_now() - start > WIND_DOWN_SECONDS) return false;
    return true;
}
