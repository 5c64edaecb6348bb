#include "cache/io/timed_io.h"

#include <errno.h>
#include <stdlib.h>

#include "base/thread.h"

typedef struct {
    TimedIo io;
    Pool arguments;
    TimedWork *work;
    SavedFailure result;
    Flag done;
    _Atomic int holders;
} Job;

static void release_reference(Job *job) {
    if (--job->holders > 0) return;
    pool_free(&job->io.pool);
    pool_free(&job->arguments);
    flag_destroy(&job->done);
    free(job);
}

static void *run_job(void *argument) {
    Job *job = argument;
    failure_save(&job->result, job->work(&job->io));
    flag_raise(&job->done);
    release_reference(job);
    return NULL;
}

static Status start(Job *job, const TimedIo *io, pthread_t *thread) {
    job->io = (TimedIo){.input.size = io->input.size, .flag = io->flag};
    NEED(job->io.root = pool_string(&job->arguments, io->root ? io->root : ""));
    NEED(job->io.path = pool_string(&job->arguments, io->path));
    NEED(job->io.input.data = pool_copy(&job->arguments, io->input.data, io->input.size));
    job->holders = 2;
    const Status status = thread_start(thread, run_job, job);
    if (status) job->holders = 1;
    return status;
}

static Status finish(Pool *pool, double deadline, Job *job, pthread_t thread, TimedIo *io) {
    if (!thread_finish(thread, &job->done, deadline)) {
        failure_set(ETIMEDOUT, "%s does not answer", io->path);
        failure_append("; check the mount, or raise MEGAAOT_TIMEOUT");
        return STATUS_ENVIRONMENT;
    }
    TRY(failure_restore(&job->result));
    pool_absorb(pool, &job->io.pool);
    io->output = job->io.output;
    io->flag = job->io.flag;
    return STATUS_OK;
}

Status timed_io_run(Pool *pool, double deadline, TimedWork *work, TimedIo *io) {
    Job *job = calloc(1, sizeof *job);
    NEED(job);
    job->work = work;
    job->holders = 1;
    flag_init(&job->done);
    pthread_t thread;
    Status status = start(job, io, &thread);
    if (!status) status = finish(pool, deadline, job, thread, io);
    release_reference(job);
    return status;
}
