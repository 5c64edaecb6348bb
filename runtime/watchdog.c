#include "runtime/watchdog.h"

#include <math.h>
#include <sched.h>

#include "base/clock.h"

#define TICK_SECONDS 0.05
// A caller gives up at its deadline if it can. The thread steps in this much later.
#define OVERDUE_SECONDS 0.5

#define DAMAGE                                                                                     \
    ". What this rank's graphs have written since the ranks last met is not to be trusted: save "  \
    "nothing, and start the job again from a checkpoint"

Status communicator_break(Communicator *communicator) {
    pthread_mutex_lock(&communicator->mutex);
    if (!communicator->is_broken) failure_save(&communicator->failure, STATUS_ENVIRONMENT);
    communicator->is_broken = true;
    pthread_mutex_unlock(&communicator->mutex);
    return failure_restore(&communicator->failure);
}

Status communicator_check(Communicator *communicator) {
    return communicator->is_broken ? failure_restore(&communicator->failure) : STATUS_OK;
}

Status communicator_begin_call(Communicator *communicator, double *deadline) {
    *deadline = clock_now() + communicator->timeout;
    pthread_mutex_lock(&communicator->mutex);
    const Status status = communicator_check(communicator);
    if (!status) communicator->call_deadline = *deadline;
    pthread_mutex_unlock(&communicator->mutex);
    return status;
}

Status communicator_end_call(Communicator *communicator, Status status) {
    pthread_mutex_lock(&communicator->mutex);
    communicator->call_deadline = 0;
    pthread_mutex_unlock(&communicator->mutex);
    return status ? communicator_break(communicator) : communicator_check(communicator);
}

// Numbers wrap around. The slots start as zeros, so numbers up to 0 count as finished.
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

static Status look(const Communicator *self, Progress *progress) {
    uint32_t oldest;
    const bool is_waiting = find_unfinished(self, &oldest);
    if (!is_waiting || !progress->is_waiting || oldest != progress->launch)
        *progress = (Progress){is_waiting, oldest, clock_now()};
    Status status = ask_nccl(self, &self->data);
    if (!status) status = ask_nccl(self, &self->control);
    if (!status && is_waiting && clock_now() - progress->since > self->timeout)
        status = FAILURE(STATUS_ENVIRONMENT,
                         "a launch on rank %d has waited %g s (MEGAAOT_RANK_TIMEOUT) for the other "
                         "ranks. One has died, has stopped launching, or is loading a bundle by "
                         "itself; see that rank's own error",
                         self->rank, self->timeout);
    if (status && is_waiting) failure_append(DAMAGE);
    return status;
}

void watchdog_run(void *communicator) {
    Communicator *self = communicator;
    Progress progress = {0};
    while (!flag_wait(&self->is_closing, clock_now() + TICK_SECONDS)) {
        if (!self->is_broken && look(self, &progress)) communicator_break(self);
        pthread_mutex_lock(&self->mutex);
        const bool is_in_call = self->call_deadline != 0, was_broken = self->is_broken,
                   is_overdue = is_in_call && clock_now() > self->call_deadline + OVERDUE_SECONDS;
        pthread_mutex_unlock(&self->mutex);
        if (is_overdue) {
            failure_set(0,
                        "NCCL on rank %d has waited %g s (MEGAAOT_RANK_TIMEOUT) to connect to "
                        "another rank, which may have died; see that rank's own error",
                        self->rank, self->timeout);
            communicator_break(self);
        }
        if ((is_overdue || (was_broken && !is_in_call)) && communicator_abort(self)) return;
    }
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

Status communicator_watch_launch(Communicator *communicator, CUstream stream) {
    if (communicator->size == 1) return STATUS_OK;
    const uint32_t launch = communicator->launched + 1;
    if (CUDA(&communicator->device.driver, cuStreamWriteValue32, stream,
             (CUdeviceptr)&communicator->finished[launch % LAUNCHES_AHEAD], launch, 0)) {
        failure_append(DAMAGE);
        return communicator_break(communicator);
    }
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
