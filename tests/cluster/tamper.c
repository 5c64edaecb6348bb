// tamper [OPTION]... -- COMMAND...
//
// Runs a command, and fails, holds or kills it at chosen system calls. strace's injection counts
// each thread's calls apart, and the cache starts a thread for every attempt; this counts them all
// together. For x86-64.
//
//   -u DIR      count only file calls on paths below DIR
//   -c a,b      count only file calls of these names
//   -a FILE     count nothing until this file is opened
//   -n N        the first counted call to act on (1)
//   -m M        how many to act on (all)
//   -r R        of those, only every Rth on average
//   -e ERRNO    fail the call; given several times, they take turns
//   -l          make the call, and only report the failure
//   -k          kill the process before the call
//   -x COMMAND  hold the call until this shell command has run
//
// Each call that is acted on is printed to stderr as "tamper: NAME".
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/status.h"

// The arguments that say which file a call is about: a descriptor first, or a path.
enum { BY_DESCRIPTOR = -1 };
static const struct {
    unsigned long number;
    const char *name;
    int path;
} file_calls[] = {
    {SYS_read, "read", BY_DESCRIPTOR},
    {SYS_write, "write", BY_DESCRIPTOR},
    {SYS_fsync, "fsync", BY_DESCRIPTOR},
    {SYS_fstat, "stat", BY_DESCRIPTOR},
    {SYS_fchmod, "chmod", BY_DESCRIPTOR},
    {SYS_fchown, "chown", BY_DESCRIPTOR},
    {SYS_fstatfs, "statfs", BY_DESCRIPTOR},
    {SYS_getdents64, "getdents", BY_DESCRIPTOR},
    {SYS_open, "open", 0},
    {SYS_openat, "open", 1},
    {SYS_stat, "stat", 0},
    {SYS_newfstatat, "stat", 1},
    {SYS_statx, "stat", 1},
    {SYS_statfs, "statfs", 0},
    {SYS_mkdir, "mkdir", 0},
    {SYS_link, "link", 0},
    {SYS_rename, "rename", 0},
    {SYS_renameat2, "rename", 1},
    {SYS_unlink, "unlink", 0},
    {SYS_utimensat, "touch", 1},
};

static struct {
    const char *under, *calls, *after, *command;
    long first, most, rarity;
    int errors[8], error_count;
    bool lies, kills;
} plan = {.first = 1, .most = LONG_MAX, .rarity = 1};

// The failures that are due when calls return.
static struct {
    pid_t thread;
    int error;
} due[1024];

static void path_of(pid_t thread, const struct user_regs_struct *call, int argument,
                    char path[PATH_MAX]) {
    char name[64];
    memset(path, 0, PATH_MAX);
    if (argument != BY_DESCRIPTOR) {
        snprintf(name, sizeof name, "/proc/%d/mem", thread);
        const int memory = open(name, O_RDONLY | O_CLOEXEC);
        if (memory < 0) return;
        const ssize_t got =
            pread(memory, path, PATH_MAX - 1, (off_t)(argument ? call->rsi : call->rdi));
        close(memory);
        if (got > 0 && path[0]) return;
        memset(path, 0, PATH_MAX);
    }
    snprintf(name, sizeof name, "/proc/%d/fd/%d", thread, (int)call->rdi);
    if (readlink(name, path, PATH_MAX - 1) < 0) path[0] = '\0';
}

// NULL if the call doesn't count.
static const char *name_of(pid_t thread, const struct user_regs_struct *call) {
    char path[PATH_MAX];
    if (plan.after && call->orig_rax == SYS_openat) {
        path_of(thread, call, 1, path);
        if (strcmp(path, plan.after) == 0) plan.after = NULL;
    }
    if (plan.after) return NULL;
    for (size_t i = 0; i < LENGTH(file_calls); i++) {
        if (file_calls[i].number != call->orig_rax) continue;
        if (plan.calls && !strstr(plan.calls, file_calls[i].name)) return NULL;
        if (!plan.under) return file_calls[i].name;
        path_of(thread, call, file_calls[i].path, path);
        return strncmp(path, plan.under, strlen(plan.under)) == 0 ? file_calls[i].name : NULL;
    }
    return plan.under || plan.calls ? NULL : "other";
}

static void run_command(void) {
    const pid_t shell = fork();
    if (shell == 0) {
        execl("/bin/sh", "sh", "-c", plan.command, (char *)NULL);
        _exit(127);
    }
    int status;
    if (shell < 0 || waitpid(shell, &status, 0) < 0 || status != 0) exit(125);
}

static void on_call(pid_t thread) {
    static long counted, acted;
    struct user_regs_struct call;
    if (ptrace(PTRACE_GETREGS, thread, NULL, &call) != 0) return;
    size_t vacant = 0;
    for (size_t i = 0; i < LENGTH(due); i++) {
        if (due[i].thread == 0) vacant = i;
        if (due[i].thread != thread) continue;
        call.rax = (unsigned long)-due[i].error;
        due[i].thread = 0;
        ptrace(PTRACE_SETREGS, thread, NULL, &call);
        return;
    }
    const char *name = (long)call.rax == -ENOSYS ? name_of(thread, &call) : NULL;
    if (!name || ++counted < plan.first || acted == plan.most || random() % plan.rarity) return;
    fprintf(stderr, "tamper: %s\n", name);
    acted++;
    if (plan.command) run_command();
    if (plan.kills) kill(thread, SIGKILL);
    if (plan.error_count == 0) return;
    due[vacant].thread = thread;
    due[vacant].error = plan.errors[acted % plan.error_count];
    call.orig_rax = (unsigned long)-1;
    if (!plan.lies) ptrace(PTRACE_SETREGS, thread, NULL, &call);
}

static int follow(pid_t child) {
    int status;
    if (waitpid(child, &status, 0) < 0 || !WIFSTOPPED(status)) return 126;
    ptrace(PTRACE_SETOPTIONS, child, NULL,
           PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_EXITKILL);
    ptrace(PTRACE_SYSCALL, child, NULL, 0L);
    for (pid_t thread; (thread = waitpid(-1, &status, __WALL)) > 0;) {
        if (thread == child && !WIFSTOPPED(status))
            return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        if (!WIFSTOPPED(status)) continue;
        const long cause = WSTOPSIG(status);
        if (cause == (SIGTRAP | 0x80)) on_call(thread);
        const bool is_ours = (cause & 0x7f) == SIGTRAP || cause == SIGSTOP;
        ptrace(PTRACE_SYSCALL, thread, NULL, is_ours ? 0 : cause);
    }
    return 126;
}

int main(int count, char **arguments) {
    for (int option; (option = getopt(count, arguments, "+a:u:c:n:m:r:e:lkx:")) != -1;) {
        const long number = optarg ? strtol(optarg, NULL, 10) : 0;
        switch (option) {
        case 'a': plan.after = optarg; break;
        case 'u': plan.under = optarg; break;
        case 'c': plan.calls = optarg; break;
        case 'n': plan.first = number; break;
        case 'm': plan.most = number; break;
        case 'r': plan.rarity = number > 0 ? number : 1; break;
        case 'e': plan.errors[plan.error_count++ % LENGTH(plan.errors)] = (int)number; break;
        case 'l': plan.lies = true; break;
        case 'k': plan.kills = true; break;
        case 'x': plan.command = optarg; break;
        default: return 126;
        }
    }
    if (optind == count || plan.error_count > (int)LENGTH(plan.errors)) return 126;
    const pid_t child = fork();
    if (child) return child < 0 ? 126 : follow(child);
    if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0) execvp(arguments[optind], arguments + optind);
    perror("tamper");
    _exit(126);
}
