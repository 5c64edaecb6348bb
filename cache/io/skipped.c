#include "cache/io/skipped.h"

#include <errno.h>
#include <string.h>

enum { CAUSES_MAX = 20 };

Status skipped_note(Skipped *skipped, Status status) {
    if (!status || !skipped || failure_errno() == ETIMEDOUT || failure_errno() == ENOMEM)
        return status;
    for (size_t i = 0; i < skipped->count; i++)
        if (strcmp(skipped->causes[i], failure_message()) == 0) return STATUS_OK;
    skipped->has_more = skipped->count == CAUSES_MAX;
    if (skipped->has_more) return STATUS_OK;
    const char *cause = pool_string(skipped->pool, failure_message());
    NEED(cause);
    APPEND(skipped->pool, skipped->causes, skipped->count, cause);
    if (!skipped->status) skipped->status = status;
    return STATUS_OK;
}

Status skipped_result(const Skipped *skipped) {
    if (skipped->count == 0) return STATUS_OK;
    failure_set(0, "%s", skipped->causes[0]);
    if (skipped->count > 1)
        failure_append(" (and %s%zu more)", skipped->has_more ? "over " : "", skipped->count - 1);
    return skipped->status;
}
