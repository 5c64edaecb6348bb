#include "bundle/reads.h"

#include <string.h>

// The last of that name, as megaaot_bundle_note gives, or "".
static const char *note_text(const Plan *plan, const char *name) {
    for (size_t i = plan->note_count; i-- > 0;)
        if (strcmp(plan->notes[i].name, name) == 0) return plan->notes[i].text;
    return "";
}

Reads reads_of(const Identity *identity, const Plan *plan) {
    Reads reads = {0};
    if (!identity_reads(identity, &reads.digests)) return (Reads){0};
    reads.list = note_text(plan, READS_LIST_NOTE);
    reads.values = note_text(plan, READS_VALUES_NOTE);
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
