#include "aot/manifest/unroll/unrolled.h"

enum { UNROLLED_MAX = 1 << 25 };

Status unrolled_grow(Unrolled *program, Place place, size_t count) {
    program->size += count;
    if (program->size <= UNROLLED_MAX) return STATUS_OK;
    return MISTAKE(place,
                   "written out, a program can have at most %d steps, arguments and values "
                   "together; repeat less, or split it",
                   UNROLLED_MAX);
}

Status routine_explain(const char *within, Status status) {
    if (status == STATUS_INVALID && within) failure_append(" (in %s)", within);
    return status;
}

Status step_explain(const Step *step, Status status) {
    return routine_explain(step->within, status);
}
