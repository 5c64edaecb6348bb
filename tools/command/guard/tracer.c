#include "tools/command/guard/tracer.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "tools/command/guard/requests.h"

// What the trainer leaves running has this long to end by itself, as a resource tracker does.
#define GRACE_SECONDS 2.0
#define POLL_SECONDS 0.002
#define OPTIONS                                                                                    \
    (PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEFORK |     \
     PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE | PTRACE_O_EXITKILL)
#define END_OF_CALL (SIGTRAP | 0x80)

typedef struct {
    Guard *guard;
    const Trainer *trainer;
    Pool *pool;
    Threads threads;
    pid_t child;     // until it has ended
    double deadline; // after which all are killed
} Tracer;

static Thread *find(const Threads *threads, pid_t id) {
    for (size_t i = 0; i < threads->count; i++)
        if (threads->items[i].id == id) return &threads->items[i];
    return NULL;
}

static void forget(Threads *threads, pid_t id) {
    for (size_t i = 0; i < threads->count; i++)
        if (threads->items[i].id == id) threads->items[i] = threads->items[--threads->count];
}

// Has the thread's call return this errno, or 0, without being made.
static void skip_call(pid_t thread, struct user_regs_struct *registers, int error) {
    registers->orig_rax = (unsigned long long)-1;
    registers->rax = (unsigned long long)-error;
    ptrace(PTRACE_SETREGS, thread, 0L, registers);
}

static Status begin_call(Tracer *tracer, Thread *thread) {
    struct user_regs_struct registers;
    FileCall call;
    // It may have been killed since it stopped.
    if (ptrace(PTRACE_GETREGS, thread->id, 0L, &registers) != 0) return STATUS_OK;
    const Purpose purpose = thread->purpose;
    thread->purpose = PURPOSE_UNKNOWN;
    int error = EFAULT;
    if (!call_read(thread->id, &registers, &call)) {
        if (!tracer->guard->was_any_spoiled) return STATUS_OK;
    } else if (request_in(&call)) {
        TRY(request_answer(tracer->guard, &tracer->threads, thread, request_in(&call), &error));
    } else {
        if (judge_allows(tracer->guard, thread->id, &call, purpose, &thread->change))
            return STATUS_OK;
        error = EACCES;
    }
    thread->change.effect = EFFECT_NONE;
    skip_call(thread->id, &registers, error);
    return STATUS_OK;
}

static Status end_call(Tracer *tracer, Thread *thread) {
    struct user_regs_struct registers;
    if (ptrace(PTRACE_GETREGS, thread->id, 0L, &registers) != 0) return STATUS_OK;
    // Linux before 4.8 first stops once more at the call's start.
    if ((long)registers.rax == -ENOSYS) return STATUS_OK;
    if ((long)registers.rax >= 0) TRY(judge_conclude(tracer->guard, &thread->change));
    thread->change.effect = EFFECT_NONE;
    return STATUS_OK;
}

static Status begin_program(Tracer *tracer, pid_t id) {
    // A thread that calls exec takes its process's ID.
    unsigned long former;
    if (ptrace(PTRACE_GETEVENTMSG, id, 0L, &former) == 0) forget(&tracer->threads, (pid_t)former);
    forget(&tracer->threads, id);
    if (id == tracer->child) tracer->trainer->on_child(id);
    return caches_note_environment(&tracer->guard->caches, id);
}

// Deals with the reason for which a thread has stopped, and lets it go on.
static Status serve(Tracer *tracer, pid_t id, int stop) {
    const int event = stop >> 16, number = WSTOPSIG(stop);
    Threads *threads = &tracer->threads;
    if (event == PTRACE_EVENT_EXEC) TRY(begin_program(tracer, id));
    if (!find(threads, id))
        APPEND(tracer->pool, threads->items, threads->count, (Thread){.id = id});
    Thread *thread = find(threads, id);
    if (event == PTRACE_EVENT_SECCOMP) TRY(begin_call(tracer, thread));
    if (number == END_OF_CALL) TRY(end_call(tracer, thread));
    const bool is_suspended = event == PTRACE_EVENT_STOP && number != SIGTRAP;
    const long passed_on = event || number == END_OF_CALL ? 0 : number;
    if (is_suspended)
        ptrace(PTRACE_LISTEN, id, 0L, 0L);
    else
        ptrace(thread->change.effect ? PTRACE_SYSCALL : PTRACE_CONT, id, 0L, passed_on);
    return STATUS_OK;
}

// Serves the threads until all have ended. After a failure of its own it kills them.
static Status follow(Tracer *tracer, int *ended) {
    SavedFailure outcome = {0};
    for (int stop;;) {
        const bool is_late = clock_now() >= tracer->deadline;
        for (size_t i = 0; is_late && i < tracer->threads.count; i++)
            kill(tracer->threads.items[i].id, SIGKILL);
        const pid_t id = waitpid(-1, &stop, __WALL | (tracer->child ? 0 : WNOHANG));
        // With no known thread left, it still waits until the deadline, since a new one may not
        // have stopped yet. Children that remain after that are not the trainer's.
        if (id < 0 || (!id && is_late && !tracer->threads.count)) return failure_restore(&outcome);
        if (!id) {
            clock_sleep(POLL_SECONDS);
        } else if (!WIFSTOPPED(stop)) {
            forget(&tracer->threads, id);
            if (id != tracer->child) continue;
            tracer->trainer->on_child(tracer->child = 0);
            tracer->deadline = fmin(tracer->deadline, clock_now() + GRACE_SECONDS);
            *ended = stop;
        } else if (outcome.status || (outcome = failure_saved(serve(tracer, id, stop))).status) {
            kill(id, SIGKILL);
            tracer->deadline = 0;
        }
    }
}

// What the forked child sends back if it can't install the filter or start the trainer.
typedef struct {
    bool has_filter;
    int error;
} StartFailure;

// Runs in the forked child. It waits for a byte that says that it is traced, installs the filter,
// and starts the trainer.
static _Noreturn void start(const Trainer *trainer, int link) {
    char go;
    if (read(link, &go, 1) != 1) _exit(1);
    StartFailure failure = {calls_install_filter(), 0};
    if (failure.has_filter &&
        (!trainer->prints_to_stderr || dup2(STDERR_FILENO, STDOUT_FILENO) >= 0))
        execvp(trainer->words[0], trainer->words);
    failure.error = errno;
    send(link, &failure, sizeof failure, MSG_NOSIGNAL);
    _exit(1);
}

static Status cannot_trace(int error) {
    failure_set(error, "cannot trace the trainer, which keeps it from a real job's files");
    failure_append("; --ranks needs ptrace and seccomp, so run it under no debugger or strace, and "
                   "with kernel.yama.ptrace_scope at most 1 or with CAP_SYS_PTRACE");
    return STATUS_ENVIRONMENT;
}

Status tracer_run(Guard *guard, const Trainer *trainer, int *ended) {
    LOCAL_POOL(pool);
    int link[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, link) != 0)
        return SYSTEM_FAILURE(errno, "cannot run %s", trainer->words[0]);
    LOCAL_DESCRIPTOR(ours, link[0]);
    LOCAL_DESCRIPTOR(theirs, link[1]);
    Tracer tracer = {guard, trainer, &pool, .child = fork(), .deadline = INFINITY};
    if (tracer.child < 0) return SYSTEM_FAILURE(errno, "cannot run %s", trainer->words[0]);
    if (!tracer.child) {
        close(ours);
        start(trainer, theirs);
    }
    if (ptrace(PTRACE_SEIZE, tracer.child, 0L, (long)OPTIONS) != 0 || write(ours, "", 1) != 1) {
        const int error = errno;
        kill(tracer.child, SIGKILL);
        waitpid(tracer.child, NULL, 0);
        return cannot_trace(error);
    }
    guard->is_spoiled = guard->has_trained = false;
    TRY(follow(&tracer, ended));
    StartFailure failure;
    if (recv(ours, &failure, sizeof failure, MSG_DONTWAIT) != sizeof failure) return STATUS_OK;
    if (!failure.has_filter) return cannot_trace(failure.error);
    return (failure_set(failure.error, "cannot run %s", trainer->words[0]), STATUS_INVALID);
}
