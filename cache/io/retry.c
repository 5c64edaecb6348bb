#include "cache/io/retry.h"

#include <errno.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/clock.h"

bool error_is_transient(int error) {
    return error == ESTALE || error == EIO || error == EINTR || error == EAGAIN;
}

bool retry_again(Retry *retry, Status status) {
    if (status != STATUS_ENVIRONMENT || !error_is_transient(failure_errno())) return false;
    const double delay = clock_back_off(++retry->attempt, 0.005, 1);
    if (retry->attempt > RETRIES_MAX || clock_now() + delay >= retry->deadline) {
        failure_append(" (tried %d time%s)", retry->attempt, retry->attempt == 1 ? "" : "s");
        return false;
    }
    events_retry(retry->events, retry->operation, retry->attempt, RETRIES_MAX);
    clock_sleep(delay);
    return true;
}

Status lock_by_deadline(int descriptor, int operation, double deadline, const char *path) {
    for (int attempt = 1; flock(descriptor, operation | LOCK_NB) != 0; attempt++) {
        if (errno != EWOULDBLOCK && errno != EINTR)
            return SYSTEM_FAILURE(errno, "cannot lock %s", path);
        if (clock_now() >= deadline) {
            failure_set(ETIMEDOUT, "cannot lock %s", path);
            failure_append(
                "; look for a stopped process that uses this cache, or raise MEGAAOT_TIMEOUT");
            return STATUS_ENVIRONMENT;
        }
        clock_sleep(clock_back_off(attempt, 100e-6, 5e-3));
    }
    return STATUS_OK;
}

void unlock_and_close(int descriptor) {
    if (descriptor < 0) return;
    flock(descriptor, LOCK_UN);
    close(descriptor);
}
