#include "cache/errand.h"

#include <errno.h>
#include <stdlib.h>

#include "base/thread.h"

typedef struct {
    Errand errand;
    Pool arguments;
    ErrandWork *work;
    SavedFailure result;
    Flag done;
    _Atomic int holders;
} Job;

static void let_go(Job *job) {
    if (--job->holders > 0) return;
    pool_free(&job->errand.pool);
    pool_free(&job->arguments);
    flag_destroy(&job->done);
    free(job);
}

static void *run_job(void *argument) {
    Job *job = argument;
    failure_save(&job->result, job->work(&job->errand));
    flag_raise(&job->done);
    let_go(job);
    return NULL;
}

static Status start(Job *job, const Errand *errand, pthread_t *thread) {
    job->errand = (Errand){.input.size = errand->input.size, .flag = errand->flag};
    NEED(job->errand.root = pool_string(&job->arguments, errand->root ? errand->root : ""));
    NEED(job->errand.path = pool_string(&job->arguments, errand->path));
    NEED(job->errand.input.data =
             pool_copy(&job->arguments, errand->input.data, errand->input.size));
    job->holders = 2;
    const Status status = thread_start(thread, run_job, job);
    if (status) job->holders = 1;
    return status;
}

static Status finish(Pool *pool, double deadline, Job *job, pthread_t thread, Errand *errand) {
    if (!thread_finish(thread, &job->done, deadline)) {
        failure_set(ETIMEDOUT, "%s does not answer", errand->path);
        failure_append("; check the mount, or raise MEGAAOT_TIMEOUT");
        return STATUS_ENVIRONMENT;
    }
    TRY(failure_restore(&job->result));
    pool_absorb(pool, &job->errand.pool);
    errand->output = job->errand.output;
    errand->flag = job->errand.flag;
    return STATUS_OK;
}

Status errand_run(Pool *pool, double deadline, ErrandWork *work, Errand *errand) {
    Job *job = calloc(1, sizeof *job);
    NEED(job);
    job->work = work;
    job->holders = 1;
    flag_init(&job->done);
    pthread_t thread;
    Status status = start(job, errand, &thread);
    if (!status) status = finish(pool, deadline, job, thread, errand);
    let_go(job);
    return status;
}

Status errand_retry(Pool *pool, Retry retry, ErrandWork *work, Errand *errand) {
    Status status;
    do status = errand_run(pool, retry.deadline, work, errand);
    while (retry_again(&retry, status));
    return status;
}
