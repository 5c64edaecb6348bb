#include "tools/command/guard/requests.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"

// Returns the rest of the text if it has this start, or else NULL.
static const char *after(const char *start, const char *text) {
    return strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : NULL;
}

const char *request_in(const FileCall *call) {
    const bool is_mkdir = call->count && call->targets[0].effect == EFFECT_DIRECTORY;
    return is_mkdir ? after("/proc/megaaot/", call->targets[0].path.text) : NULL;
}

static Status greet(pid_t thread) {
    if (paths_are_shared_with(thread)) return STATUS_OK;
    return FAILURE(
        STATUS_INVALID,
        "`megaaot record --ranks` guards a real job's files by their paths, and this "
        "process has other mounts than the command; run the command inside its container");
}

static Status spoil(Guard *guard, const Threads *threads, bool has_trained) {
    for (size_t i = 0; i < threads->count && !guard->is_spoiled; i++) {
        const pid_t id = threads->items[i].id;
        const bool leads_a_process = syscall(SYS_tgkill, id, id, 0) == 0;
        if (leads_a_process) TRY(judge_open_files(guard, id));
    }
    guard->is_spoiled = guard->was_any_spoiled = true;
    guard->has_trained |= has_trained;
    return STATUS_OK;
}

Status request_answer(Guard *guard, const Threads *threads, Thread *thread, const char *request,
                      int *error) {
    const char *variable = after("set/", request);
    Status status = STATUS_OK;
    *error = 0;
    if (variable)
        status = caches_note_variable(&guard->caches, thread->id, variable);
    else if (strcmp(request, "hello") == 0)
        status = greet(thread->id);
    else if (strcmp(request, "cache") == 0)
        thread->purpose = PURPOSE_CACHE;
    else if (strcmp(request, "script") == 0)
        thread->purpose = PURPOSE_SCRIPT;
    else if (strcmp(request, "spoil") == 0)
        status = spoil(guard, threads, false);
    else if (strcmp(request, "train") == 0)
        status = spoil(guard, threads, true);
    else if (strcmp(request, "spoiled") != 0 || !guard->is_spoiled)
        *error = ENOENT;
    if (status != STATUS_INVALID) return status;
    *error = EACCES;
    LOCAL_POOL(pool);
    const char *path = path_join(&pool, guard->folder, "reason");
    NEED(path);
    return file_write(path, O_CREAT | O_TRUNC, bytes_of_string(failure_message()));
}
