// megaaot doctor. Each check has a process of its own, since opening a library or a directory can
// hang on a dead mount, and a driver can hang or crash.
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "tools/command/cli/command.h"
#include "tools/command/cli/output.h"
#include "tools/command/cli/printable.h"
#include "tools/command/doctor/checks.h"

enum { NAME_WIDTH = 14, VERDICT_WIDTH = 9 };

static const struct {
    const char *name;
    Style style;
} verdicts[] = {
    [VERDICT_OK] = {"ok", STYLE_GOOD},
    [VERDICT_ABSENT] = {"absent", STYLE_BOLD},
    [VERDICT_WARNING] = {"warning", STYLE_DOUBTFUL},
    [VERDICT_FAILED] = {"failed", STYLE_BAD},
};

// In memory that the check's process shares.
typedef struct {
    Finding finding;
    _Atomic bool is_done;
    pid_t process;
} RunningCheck;

static Status start(const Check *check, RunningCheck *running) {
    const pid_t parent = getpid(), child = fork();
    if (child < 0) return SYSTEM_FAILURE(errno, "cannot start a process");
    if (child > 0) {
        running->process = child;
        return STATUS_OK;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    // Close the standard streams, or a check that can't be killed would hold a pipe open for ever.
    const int nowhere = open("/dev/null", O_RDWR);
    for (int i = 0; i <= STDERR_FILENO; i++)
        if (nowhere < 0 || dup2(nowhere, i) < 0) close(i);
    check_run(check, &running->finding);
    running->is_done = true;
    _exit(0);
}

static Finding await(const Check *check, RunningCheck *running, double deadline, double timeout) {
    Finding finding = {.verdict = VERDICT_FAILED};
    int ended = 0;
    pid_t reaped = 0;
    while (!running->is_done && !(reaped = waitpid(running->process, &ended, WNOHANG)) &&
           clock_now() < deadline)
        clock_sleep(0.005);
    if (running->is_done) return running->finding;
    if (reaped) {
        finding_say(&finding, "checking it crashed (%s)",
                    WIFSIGNALED(ended) ? strsignal(WTERMSIG(ended))
                                       : "a library ended the process");
        snprintf(finding.mend, sizeof finding.mend, "%s", check->mend);
        return finding;
    }
    kill(running->process, SIGKILL);
    finding_say(&finding, "%s does not answer within %g s", check->path ? check->path : "it",
                timeout);
    const char *hint = "look for a dead mount in the settings, PATH and LD_LIBRARY_PATH, or else ";
    snprintf(finding.mend, sizeof finding.mend, "%s%s", check->path ? "" : hint, check->mend);
    return finding;
}

static void print_finding(Pool *pool, const Check *check, const Finding *finding) {
    const int indent = NAME_WIDTH + VERDICT_WIDTH, columns = terminal_columns(stdout),
              width = columns ? columns : INT_MAX;
    const char *verdict = verdicts[finding->verdict].name;
    printf("%-*s", NAME_WIDTH, check->name);
    print_styled(stdout, verdicts[finding->verdict].style, verdict);
    printf("%*s", VERDICT_WIDTH - (int)strlen(verdict), "");
    print_wrapped(stdout, indent, width, printable(pool, finding->detail));
    if (!finding->mend[0]) return;
    printf("%*s%-*s", NAME_WIDTH, "", VERDICT_WIDTH, "to mend:");
    print_wrapped(stdout, indent, width, printable(pool, finding->mend));
}

static void write_finding(Json *json, const Check *check, const Finding *finding) {
    json_begin_object(json, NULL);
    json_string(json, "name", check->name);
    json_string(json, "status", verdicts[finding->verdict].name);
    json_string(json, "detail", finding->detail);
    json_string(json, "mend", finding->mend[0] ? finding->mend : NULL);
    json_end_object(json);
}

static Status examine(const Invocation *call, const Check *checks, size_t count,
                      RunningCheck *running) {
    const double timeout = check_timeout(&call->settings);
    const double deadline = clock_now() + timeout;
    for (size_t i = 0; i < count; i++) TRY(start(&checks[i], &running[i]));
    Json json = result_begin(call);
    size_t failed = 0;
    json_begin_array(&json, "checks");
    for (size_t i = 0; i < count; i++) {
        if (!running[i].is_done)
            progress_show((double)i / (double)count, "checking", checks[i].name);
        const Finding finding = await(&checks[i], &running[i], deadline, timeout);
        progress_clear();
        failed += finding.verdict == VERDICT_FAILED;
        write_finding(&json, &checks[i], &finding);
        if (!call->json) print_finding(call->pool, &checks[i], &finding);
    }
    json_end_array(&json);
    TRY(result_print(call, &json));
    return failed ? FAILURE(STATUS_ENVIRONMENT, "%zu check%s failed", failed, plural(failed))
                  : STATUS_OK;
}

static Status run(Invocation *call) {
    Check *checks;
    size_t count;
    TRY(checks_list(call->pool, &call->settings, &checks, &count));
    const size_t size = count * sizeof(RunningCheck);
    RunningCheck *running =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (running == MAP_FAILED) return NO_MEMORY();
    const Status status = examine(call, checks, count, running);
    munmap(running, size);
    return status;
}

const Command doctor_command = {
    .name = "doctor",
    .operands = "",
    .summary = "Check the driver, libraries and caches, and say how to mend each",
    .details =
        "It repairs nothing, and waits no longer than MEGAAOT_TIMEOUT. The exit code is 5 if "
        "a check failed. What is only absent, such as a GPU on a build machine, is no failure.",
    .example = "megaaot doctor --shared /shared/megaaot",
    .run = run,
};
