#include "aot/compile/workers.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/codec.h"
#include "base/file.h"

enum { TICK_MILLISECONDS = 100 };

// Runs one job at a time, in a new process for each attempt.
typedef struct {
    bool busy;
    size_t job;
    int attempt;
    pid_t pid; // 0 while it waits to start
    int pipe;
    double due; // when to start, or when to give up on the worker
    Text output;
} Worker;

typedef struct {
    Pool *pool;
    WorkerLimits limits;
    const WorkerCalls *calls;
    Worker *workers;
    struct pollfd *polls;
    size_t next, left;
} Run;

// What a worker sends back. Only a whole report counts as success, because exit codes are lost when
// SIGCHLD is ignored.
static void code_report(Codec *codec, uint32_t *status, Bytes *body) {
    codec_u32(codec, status);
    codec_bytes(codec, body);
}

static _Noreturn void work(const Run *run, size_t job, pid_t parent, int pipe) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // With -lineinfo, the directory would be written into the machine code.
    if (getppid() != parent || chdir("/") != 0) _exit(1);
    Pool pool = {0};
    Bytes body = {0}, report;
    uint32_t status = run->calls->run(run->calls->context, job, &pool, &body);
    if (status) body = bytes_of_string(failure_message());
    Codec codec = codec_writer(&pool);
    code_report(&codec, &status, &body);
    _exit(codec_written(&codec, &report) || file_write_open(pipe, "a pipe", report));
}

static Status attempt_failed(Run *run, Worker *worker) {
    const bool is_last = worker->attempt > run->limits.retries;
    run->calls->failed(run->calls->context, worker->job, worker->attempt, is_last);
    worker->due = clock_now() + clock_back_off(worker->attempt, 0.25, 8);
    return is_last ? STATUS_COMPILE : STATUS_OK;
}

static Status start(Run *run, Worker *worker) {
    run->calls->started(run->calls->context, worker->job, ++worker->attempt);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return SYSTEM_FAILURE(errno, "cannot make a pipe to a worker");
    const pid_t parent = getpid(), pid = fork();
    if (pid == 0) work(run, worker->job, parent, ends[1]);
    if (pid < 0) failure_set(errno, "cannot start a worker");
    close(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return attempt_failed(run, worker);
    }
    worker->pid = pid;
    worker->pipe = ends[0];
    worker->due = clock_now() + run->limits.time_limit;
    worker->output = (Text){.pool = run->pool};
    return STATUS_OK;
}

// Returns the wait status.
static int stop(Worker *worker, bool by_force) {
    int status = 0;
    if (by_force) kill(worker->pid, SIGKILL);
    while (waitpid(worker->pid, &status, 0) < 0 && errno == EINTR) continue;
    close(worker->pipe);
    worker->pid = 0;
    return status;
}

static Status read_report(Run *run, Worker *worker) {
    const int ended = stop(worker, false);
    Bytes report, body;
    uint32_t status;
    TRY(text_to_bytes(&worker->output, &report));
    Codec codec = codec_reader(run->pool, report);
    code_report(&codec, &status, &body);
    const bool is_whole = codec_read_all(&codec) == STATUS_OK;
    if (is_whole && status == STATUS_OK) {
        worker->busy = false;
        run->left--;
        return run->calls->finished(run->calls->context, worker->job, worker->attempt, body);
    }
    if (is_whole)
        failure_set(0, "%.*s", (int)body.size, (const char *)body.data);
    else if (WIFSIGNALED(ended))
        failure_set(0, "the compiler died of signal %d (%s)%s", WTERMSIG(ended),
                    strsignal(WTERMSIG(ended)),
                    WTERMSIG(ended) == SIGKILL ? "; if memory ran out, lower -j" : "");
    else
        failure_set(0, "the compiler exited with code %d and no result", WEXITSTATUS(ended));
    return attempt_failed(run, worker);
}

static Status poll_worker(Run *run, Worker *worker, bool is_readable) {
    if (is_readable) {
        char chunk[65536];
        const ssize_t got = read(worker->pipe, chunk, sizeof chunk);
        if (got == 0) return read_report(run, worker);
        if (got < 0 && errno != EINTR) return SYSTEM_FAILURE(errno, "cannot read from a worker");
        if (got > 0) text_write(&worker->output, chunk, (size_t)got);
    } else if (clock_now() > worker->due) {
        stop(worker, true);
        failure_set(
            0,
            "the compiler ran past the time limit of %g s; raise --time-limit if it needs longer",
            run->limits.time_limit);
        return attempt_failed(run, worker);
    }
    return STATUS_OK;
}

static Status run_all(Run *run, size_t job_count) {
    const size_t size = (size_t)run->limits.parallel;
    while (run->left) {
        for (size_t i = 0; i < size; i++) {
            Worker *worker = &run->workers[i];
            if (!worker->busy && run->next < job_count)
                *worker = (Worker){.busy = true, .job = run->next++};
            if (worker->busy && !worker->pid && clock_now() >= worker->due) TRY(start(run, worker));
            run->polls[i] =
                (struct pollfd){.fd = worker->pid ? worker->pipe : -1, .events = POLLIN};
        }
        run->calls->tick(run->calls->context);
        if (poll(run->polls, size, TICK_MILLISECONDS) < 0) {
            if (errno == EINTR) continue;
            return SYSTEM_FAILURE(errno, "cannot wait for the workers");
        }
        for (size_t i = 0; i < size; i++)
            if (run->workers[i].pid)
                TRY(poll_worker(run, &run->workers[i], run->polls[i].revents != 0));
    }
    return STATUS_OK;
}

Status workers_run(Pool *pool, size_t job_count, WorkerLimits limits, const WorkerCalls *calls) {
    if ((size_t)limits.parallel > job_count) limits.parallel = (int)job_count;
    Run run = {.pool = pool, .limits = limits, .calls = calls, .left = job_count};
    NEW(pool, run.workers, (size_t)limits.parallel);
    NEW(pool, run.polls, (size_t)limits.parallel);
    const Status status = run_all(&run, job_count);
    for (int i = 0; i < limits.parallel; i++)
        if (run.workers[i].pid) stop(&run.workers[i], true);
    return status;
}
