#include "runtime/communicator.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "runtime/confirm.h"
#include "runtime/exchange.h"
#include "runtime/watchdog.h"

static void let_go(Communicator *self) {
    if (--self->holders > 0) return;
    Helper *helpers[] = {&self->joiner, &self->watchdog, &self->data.ending, &self->control.ending};
    for (size_t i = 0; i < LENGTH(helpers); i++) flag_destroy(&helpers[i]->done);
    for (size_t i = 0; i < RANK_GROUPS_MAX; i++) flag_destroy(&self->groups[i].channel.ending.done);
    flag_destroy(&self->is_closing);
    pthread_mutex_destroy(&self->mutex);
    free(self);
}

static void *run_helper(void *argument) {
    Helper *helper = argument;
    helper->run(helper->argument);
    flag_raise(&helper->done);
    let_go(helper->owner);
    return NULL;
}

static void helper_init(Helper *helper, Communicator *owner, void (*run)(void *), void *argument) {
    *helper = (Helper){.owner = owner, .run = run, .argument = argument};
    flag_init(&helper->done);
}

static Status helper_start(Helper *helper) {
    if (helper->is_started) return STATUS_OK;
    helper->owner->holders++;
    const Status status = thread_start(&helper->thread, run_helper, helper);
    if (status) helper->owner->holders--;
    helper->is_started = !status;
    return status;
}

// Returns whether it is done. One that isn't is left to itself.
static bool helper_finish(Helper *helper, double seconds) {
    return helper->is_started &&
           thread_finish(helper->thread, &helper->done, clock_now() + seconds);
}

// The variable overrides what megaaot asks for. NCCL's first call may set it, from nccl.conf.
static Status check_not_blocking(void) {
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (!blocking || strtol(blocking, NULL, 0) != 1) return STATUS_OK;
    return FAILURE(STATUS_ENVIRONMENT,
                   "with NCCL_COMM_BLOCKING=1, NCCL could wait for a dead rank for ever; unset it");
}

static Status join(Communicator *self, const NcclId *id, int thread_blocks, NcclComm *made) {
    const int result =
        nccl_start_joining(&self->nccl, id, self->rank, self->size, thread_blocks, made);
    return communicator_await_call(self, *made, result, "ncclCommInitRankConfig", INFINITY);
}

static Status join_through(Communicator *self, NcclComm existing, int thread_blocks,
                           NcclComm *made) {
    NcclId id = {0};
    if (self->rank == 0) TRY(NCCL(&self->nccl, ncclGetUniqueId, &id));
    TRY(exchange_id(self, existing, &id));
    return join(self, &id, thread_blocks, made);
}

// Makes the two NCCL communicators. Both are non-blocking, because NCCL allows an abort only while
// no thread is inside it. Both come from ids of their own: one that was split from another would
// share the other's abort flag if that has `splitShare`, so aborting either would end the kernels
// of both. Whatever `data` and `control` are set to must be ended, even after a failure.
static Status join_ranks(Communicator *self, NcclComm *data, NcclComm *control) {
    TRY(CUDA(&self->device.driver, cuCtxSetCurrent, self->device.context));
    TRY(self->parent ? join_through(self, self->parent, NCCL_DEFAULT, data)
                     : join(self, &self->id, NCCL_DEFAULT, data));
    TRY(check_not_blocking());
    // One thread block is enough for messages, and NCCL sets buffers aside for each.
    return join_through(self, *data, 1, control);
}

// This has a thread, because a trainer's blocking communicator waits for a missing rank for ever.
static void run_joiner(void *argument) {
    Communicator *self = argument;
    NcclComm data = NULL, control = NULL;
    const Status status = join_ranks(self, &data, &control);
    pthread_mutex_lock(&self->mutex);
    const bool is_late = self->is_broken;
    if (!is_late) {
        self->data.comm = data;
        self->control.comm = control;
    }
    pthread_mutex_unlock(&self->mutex);
    if (status) communicator_break(self);
    if (is_late && control) self->nccl.ncclCommAbort(control);
    if (is_late && data) self->nccl.ncclCommAbort(data);
}

static void end_channel(void *argument) {
    const Channel *channel = argument;
    const Communicator *self = channel->ending.owner;
    if (!channel->comm) return;
    self->device.driver.cuCtxSetCurrent(self->device.context);
    (self->is_broken ? self->nccl.ncclCommAbort : self->nccl.ncclCommDestroy)(channel->comm);
}

// Starts to abort all of NCCL's communicators, and returns whether that has begun. Each has a
// thread, because aborting one waits for the GPU, which another may be holding up.
static bool start_abort(Communicator *self) {
    bool has_begun = true;
    Channel *channel;
    for (size_t i = 0; (channel = communicator_channel(self, i)); i++)
        has_begun &= helper_start(&channel->ending) == STATUS_OK;
    return has_begun;
}

static void run_watchdog(void *self) {
    while (watchdog_wait(self) && !start_abort(self)) continue;
}

static Status create(double timeout, Communicator **made) {
    Communicator *self = *made = calloc(1, sizeof *self);
    NEED(self);
    self->size = self->seen.size = self->users = self->holders = 1;
    self->timeout = timeout;
    pthread_mutex_init(&self->mutex, NULL);
    flag_init(&self->is_closing);
    helper_init(&self->joiner, self, run_joiner, self);
    helper_init(&self->watchdog, self, run_watchdog, self);
    helper_init(&self->data.ending, self, end_channel, &self->data);
    helper_init(&self->control.ending, self, end_channel, &self->control);
    for (GroupChannel *one = self->groups; one < self->groups + RANK_GROUPS_MAX; one++)
        helper_init(&one->channel.ending, self, end_channel, &one->channel);
    return STATUS_OK;
}

static Status connect_ranks(Communicator *self, int rank, int size) {
    self->rank = self->seen.rank = rank;
    self->size = self->seen.size = size;
    TRY(exchange_allocate(self));
    TRY(confirm_allocate(self));
    TRY(helper_start(&self->joiner));
    if (!helper_finish(&self->joiner, self->timeout)) {
        failure_set(0,
                    "not all of the %d ranks joined within %g s; check that each was started, with "
                    "this id and size, and can reach the others, or raise MEGAAOT_RANK_TIMEOUT",
                    size, self->timeout);
        return communicator_break(self);
    }
    TRY(communicator_check(self));
    TRY(helper_start(&self->watchdog));
    TRY(confirm_capture(self));
    return exchange_connect(self);
}

static Status conclude(Status status, Communicator **made) {
    if (!status) return STATUS_OK;
    if (*made) communicator_break(*made);
    communicator_release(*made);
    *made = NULL;
    return FAILURE(status, "cannot make the communicator: %s", failure_message());
}

static Status check_rank(int rank, int size) {
    if (size >= 1 && size <= RANKS_MAX && rank >= 0 && rank < size) return STATUS_OK;
    return FAILURE(STATUS_INVALID, "there is no rank %d of %d; ranks count from 0", rank, size);
}

static Status open_id(Communicator *self, const NcclId *id, int rank, int size) {
    TRY(check_rank(rank, size));
    if (size == 1) return STATUS_OK;
    if (!id) return FAILURE(STATUS_INVALID, "several ranks need an id; see megaaot_make_id");
    self->id = *id;
    TRY(device_open(&self->device));
    TRY(nccl_open(&self->nccl, false));
    return connect_ranks(self, rank, size);
}

Status communicator_from_id(const NcclId *id, int rank, int size, double timeout,
                            Communicator **made) {
    const Status status = create(timeout, made);
    return conclude(status ? status : open_id(*made, id, rank, size), made);
}

static Status open_parent(Communicator *self, NcclComm parent) {
    int rank = 0, size = 0, ordinal = 0;
    TRY(nccl_open(&self->nccl, true));
    TRY(NCCL(&self->nccl, ncclCommCount, parent, &size));
    if (size == 1) return STATUS_OK;
    TRY(NCCL(&self->nccl, ncclCommUserRank, parent, &rank));
    TRY(NCCL(&self->nccl, ncclCommCuDevice, parent, &ordinal));
    TRY(device_open(&self->device));
    if (ordinal != self->device.ordinal)
        return FAILURE(STATUS_INVALID, "NCCL's is on GPU %d, and the current context is on GPU %d",
                       ordinal, self->device.ordinal);
    self->parent = parent;
    return connect_ranks(self, rank, size);
}

Status communicator_from_nccl(NcclComm parent, double timeout, Communicator **made) {
    const Status status = create(timeout, made);
    return conclude(status ? status : open_parent(*made, parent), made);
}

Status communicator_stand_in(int rank, int size, Communicator **made) {
    *made = NULL;
    TRY(check_rank(rank, size));
    TRY(create(0, made));
    (*made)->stands_in = true;
    (*made)->seen.rank = rank;
    (*made)->seen.size = size;
    return STATUS_OK;
}

void communicator_retain(Communicator *communicator) { communicator->users++; }

// Destroying may wait for peers, so it is left to threads, as aborting is. Returns whether NCCL
// has let go of everything.
static bool end_nccl(Communicator *self) {
    const double patience =
        communicator_has_failed_launch(self) ? WIND_DOWN_FAILED_SECONDS : WIND_DOWN_SECONDS;
    if (self->joiner.is_started && !flag_wait(&self->joiner.done, clock_now() + patience))
        return false;
    if (self->is_broken) start_abort(self);
    bool have_ended = true;
    Channel *channel;
    for (size_t i = 0; (channel = communicator_channel(self, i)); i++) {
        helper_start(&channel->ending);
        have_ended &= helper_finish(&channel->ending, have_ended ? patience : 0);
    }
    return have_ended;
}

static void dismantle(Communicator *self) {
    bool pushed;
    flag_raise(&self->is_closing);
    helper_finish(&self->watchdog, WIND_DOWN_SECONDS);
    communicator_check(self); // which notices a launch that has only just failed
    device_enter(&self->device, &pushed);
    confirm_destroy_graph(self);
    const bool has_ended = end_nccl(self);
    // Freeing waits for the GPU, where a kernel that NCCL could not end may still run.
    if (!self->is_broken || (has_ended && exchange_is_idle(self))) {
        confirm_free(self);
        exchange_free(self);
    }
    device_leave(&self->device, pushed);
}

void communicator_release(Communicator *communicator) {
    if (!communicator || --communicator->users > 0) return;
    SavedFailure saved;
    failure_save(&saved, STATUS_INVALID);
    if (communicator->size > 1) dismantle(communicator);
    let_go(communicator);
    failure_restore(&saved);
}
