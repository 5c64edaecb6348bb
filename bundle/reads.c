#include "bundle/reads.h"

Reads reads_of(const Identity *identity, const Plan *plan) {
    Reads reads = {0};
    if (!identity_reads(identity, &reads.digests)) return (Reads){0};
    const char *list = plan_note(plan, READS_LIST_NOTE),
               *values = plan_note(plan, READS_VALUES_NOTE);
    reads.list = list ? list : "";
    reads.values = values ? values : "";
    return reads;
}

Status reads_check(const Bundle *bundle) {
    const Reads reads = reads_of(&bundle->identity, &bundle->plan);
    if (!reads.list) return STATUS_OK;
    if (digest_equal(digest_of(bytes_of_string(reads.list)), reads.digests.list) &&
        digest_equal(digest_of(bytes_of_string(reads.values)), reads.digests.values))
        return STATUS_OK;
    return FAILURE(STATUS_CORRUPT, "its read list or its values are not the ones in its key");
}
