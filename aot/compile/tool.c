#include "aot/compile/tool.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"

// The first four are the program's descriptors 0 to 3. The last takes the errno of a failed exec.
enum { INPUT, LOG, ERRORS, OUTPUT, FAULT, FILE_COUNT };

static Status make_files(int files[FILE_COUNT], Bytes input) {
    for (int i = 0; i < FILE_COUNT; i++) {
        const int made = i == ERRORS ? dup(files[LOG]) : memfd_create("megaaot", MFD_CLOEXEC);
        // Move it above 0 to 3, so that the child's dup2 calls overwrite none of these files.
        files[i] = made < 0 ? -1 : fcntl(made, F_DUPFD_CLOEXEC, FILE_COUNT);
        const int error = errno;
        if (made >= 0) close(made);
        if (files[i] < 0) return SYSTEM_FAILURE(error, "cannot make a file in memory");
    }
    TRY(file_write_open(files[INPUT], "a file in memory", input));
    lseek(files[INPUT], 0, SEEK_SET);
    return STATUS_OK;
}

static _Noreturn void exec_child(const char *const *words, const int files[FILE_COUNT],
                                 pid_t parent) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    for (int i = 0; i < FAULT; i++) dup2(files[i], i);
    execvp(words[0], (char *const *)words);
    const int error = errno;
    _exit(write(files[FAULT], &error, sizeof error) < 0 ? 2 : 1);
}

static Status read_back(Pool *pool, int file, Bytes *bytes) {
    lseek(file, 0, SEEK_SET);
    return file_read_open(pool, file, "a file in memory", SIZE_MAX, bytes);
}

static Status run_with(Pool *pool, const char *const *words, const int files[FILE_COUNT],
                       ToolRun *run) {
    const pid_t parent = getpid(), child = fork();
    if (child == 0) exec_child(words, files, parent);
    int ended = 0, error = errno;
    while (child > 0 && waitpid(child, &ended, 0) < 0 && errno == EINTR) continue;
    if (child < 0 || pread(files[FAULT], &error, sizeof error, 0) > 0)
        return FAILURE(STATUS_ENVIRONMENT, "cannot run %s (%s)", words[0], strerror(error));
    if (WIFSIGNALED(ended))
        return FAILURE(STATUS_ENVIRONMENT, "%s died of signal %d (%s)", words[0], WTERMSIG(ended),
                       strsignal(WTERMSIG(ended)));
    Bytes log;
    TRY(read_back(pool, files[LOG], &log));
    TRY(read_back(pool, files[OUTPUT], &run->output));
    run->log = (const char *)log.data;
    run->succeeded = WEXITSTATUS(ended) == 0;
    return STATUS_OK;
}

Status tool_run(Pool *pool, const char *const *words, Bytes input, ToolRun *run) {
    int files[FILE_COUNT] = {-1, -1, -1, -1, -1};
    Status status = make_files(files, input);
    if (!status) status = run_with(pool, words, files, run);
    for (int i = 0; i < FILE_COUNT; i++)
        if (files[i] >= 0) close(files[i]);
    return status;
}

Status tool_find(Pool *pool, const char *name, const char **path) {
    *path = name;
    if (strchr(name, '/')) return STATUS_OK;
    const char *given = getenv("PATH");
    char *rest = pool_string(pool, given ? given : "/bin:/usr/bin");
    NEED(rest);
    for (const char *directory; (directory = strsep(&rest, ":"));) {
        NEED(*path = pool_format(pool, "%s/%s", directory[0] ? directory : ".", name));
        if (file_is_regular(*path) && access(*path, X_OK) == 0) return STATUS_OK;
    }
    return FAILURE(STATUS_ENVIRONMENT, "cannot find %s on PATH", name);
}
