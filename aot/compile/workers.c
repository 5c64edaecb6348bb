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

// A job stays in its slot through its retries.
typedef struct {
    bool busy;
    size_t job;
    int attempt;
    pid_t pid; // 0 while it waits to start
    int pipe;
    double due; // when to start, or when to give up on the worker
    Text output;
} Slot;

typedef struct {
    Pool *pool;
    WorkerLimits limits;
    const WorkerCalls *calls;
    Slot *slots;
    struct pollfd *polls;
    size_t next, left;
} Crew;

// A report with nothing missing is the only sign of success: exit codes get lost when SIGCHLD is
// ignored.
static void code_report(Codec *codec, uint32_t *status, Bytes *body) {
    codec_u32(codec, status);
    codec_bytes(codec, body);
}

static _Noreturn void work(const Crew *crew, size_t job, pid_t parent, int pipe) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // With -lineinfo, the directory would be written into the machine code.
    if (getppid() != parent || chdir("/") != 0) _exit(1);
    Pool pool = {0};
    Bytes body = {0}, report;
    uint32_t status = crew->calls->run(crew->calls->context, job, &pool, &body);
    if (status) body = bytes_of_string(failure_message());
    Codec codec = codec_writer(&pool);
    code_report(&codec, &status, &body);
    _exit(codec_written(&codec, &report) || file_write_open(pipe, "a pipe", report));
}

static Status attempt_failed(Crew *crew, Slot *slot) {
    const bool is_last = slot->attempt > crew->limits.retries;
    crew->calls->failed(crew->calls->context, slot->job, slot->attempt, is_last);
    slot->due = clock_now() + clock_back_off(slot->attempt, 0.25, 8);
    return is_last ? STATUS_COMPILE : STATUS_OK;
}

static Status start(Crew *crew, Slot *slot) {
    crew->calls->started(crew->calls->context, slot->job, ++slot->attempt);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return SYSTEM_FAILURE(errno, "cannot make a pipe to a worker");
    const pid_t parent = getpid(), pid = fork();
    if (pid == 0) work(crew, slot->job, parent, ends[1]);
    if (pid < 0) failure_set(errno, "cannot start a worker");
    close(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return attempt_failed(crew, slot);
    }
    slot->pid = pid;
    slot->pipe = ends[0];
    slot->due = clock_now() + crew->limits.time_limit;
    slot->output = (Text){.pool = crew->pool};
    return STATUS_OK;
}

// Returns the wait status.
static int stop(Slot *slot, bool by_force) {
    int status = 0;
    if (by_force) kill(slot->pid, SIGKILL);
    while (waitpid(slot->pid, &status, 0) < 0 && errno == EINTR) continue;
    close(slot->pipe);
    slot->pid = 0;
    return status;
}

static Status conclude(Crew *crew, Slot *slot) {
    const int ended = stop(slot, false);
    Bytes report, body;
    uint32_t status;
    TRY(text_to_bytes(&slot->output, &report));
    Codec codec = codec_reader(crew->pool, report);
    code_report(&codec, &status, &body);
    const bool is_whole = codec_read_all(&codec) == STATUS_OK;
    if (is_whole && status == STATUS_OK) {
        slot->busy = false;
        crew->left--;
        return crew->calls->finished(crew->calls->context, slot->job, slot->attempt, body);
    }
    if (is_whole)
        failure_set(0, "%.*s", (int)body.size, (const char *)body.data);
    else if (WIFSIGNALED(ended))
        failure_set(0, "the compiler died of signal %d (%s)%s", WTERMSIG(ended),
                    strsignal(WTERMSIG(ended)),
                    WTERMSIG(ended) == SIGKILL ? "; if memory ran out, lower -j" : "");
    else
        failure_set(0, "the compiler exited with code %d and no result", WEXITSTATUS(ended));
    return attempt_failed(crew, slot);
}

static Status attend(Crew *crew, Slot *slot, bool is_readable) {
    if (is_readable) {
        char chunk[65536];
        const ssize_t got = read(slot->pipe, chunk, sizeof chunk);
        if (got == 0) return conclude(crew, slot);
        if (got < 0 && errno != EINTR) return SYSTEM_FAILURE(errno, "cannot read from a worker");
        if (got > 0) text_write(&slot->output, chunk, (size_t)got);
    } else if (clock_now() > slot->due) {
        stop(slot, true);
        failure_set(
            0,
            "the compiler ran past the time limit of %g s; raise --time-limit if it needs longer",
            crew->limits.time_limit);
        return attempt_failed(crew, slot);
    }
    return STATUS_OK;
}

static Status run_all(Crew *crew, size_t job_count) {
    const size_t size = (size_t)crew->limits.parallel;
    while (crew->left) {
        for (size_t i = 0; i < size; i++) {
            Slot *slot = &crew->slots[i];
            if (!slot->busy && crew->next < job_count)
                *slot = (Slot){.busy = true, .job = crew->next++};
            if (slot->busy && !slot->pid && clock_now() >= slot->due) TRY(start(crew, slot));
            crew->polls[i] = (struct pollfd){.fd = slot->pid ? slot->pipe : -1, .events = POLLIN};
        }
        crew->calls->tick(crew->calls->context);
        if (poll(crew->polls, size, TICK_MILLISECONDS) < 0) {
            if (errno == EINTR) continue;
            return SYSTEM_FAILURE(errno, "cannot wait for the workers");
        }
        for (size_t i = 0; i < size; i++)
            if (crew->slots[i].pid) TRY(attend(crew, &crew->slots[i], crew->polls[i].revents != 0));
    }
    return STATUS_OK;
}

Status workers_run(Pool *pool, size_t job_count, WorkerLimits limits, const WorkerCalls *calls) {
    if ((size_t)limits.parallel > job_count) limits.parallel = (int)job_count;
    Crew crew = {.pool = pool, .limits = limits, .calls = calls, .left = job_count};
    NEW(pool, crew.slots, (size_t)limits.parallel);
    NEW(pool, crew.polls, (size_t)limits.parallel);
    const Status status = run_all(&crew, job_count);
    for (int i = 0; i < limits.parallel; i++)
        if (crew.slots[i].pid) stop(&crew.slots[i], true);
    return status;
}
