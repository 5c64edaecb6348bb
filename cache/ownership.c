#include "cache/ownership.h"

#include <fcntl.h>
#include <unistd.h>

#include "cache/pages.h"
#include "cache/schema.h"

typedef struct {
    bool is_own_directory;
    bool has_counters;            // which every write of megaaot's stores
    bool has_rows, has_short_key; // the counters' is short, even if damage has changed its byte
    bool has_other_keys, has_named_databases;
} Evidence;

static bool weigh_row(Bytes key, bool is_database, void *context) {
    Evidence *evidence = context;
    const bool is_counters = key.size == 1 && key.data[0] == ROW_COUNTERS;
    // Only sizes count: damage can change a key's bytes and leave the file sound.
    const bool is_digests = key.size == 1 + sizeof(Digest) || key.size == 1 + 2 * sizeof(Digest);
    evidence->has_rows = true;
    evidence->has_short_key |= key.size == 1;
    evidence->has_counters |= is_counters;
    evidence->has_other_keys |= key.size != 1 && !is_digests;
    evidence->has_named_databases |= is_database;
    // A data set can be huge, so the walk ends as soon as the rest can't matter.
    return evidence->is_own_directory || !evidence->has_other_keys;
}

// Other users of LMDB make a lock file, and megaaot never does.
static bool is_own_directory(int directory) {
    return faccessat(directory, GATE, F_OK, 0) == 0 &&
           faccessat(directory, "lock.mdb", F_OK, 0) != 0;
}

Status ownership_check(int directory, const char *path, Bytes file) {
    Evidence found = {.is_own_directory = is_own_directory(directory)};
    const Status status = pages_survey(file, weigh_row, &found);
    if (status && status != STATUS_CORRUPT) return status;
    const bool keys_fit = !found.has_other_keys && (found.has_short_key || !found.has_rows);
    // In a damaged file any key may seem another's, so there the directory has the last word.
    const bool is_vouched_for = found.is_own_directory && (status || keys_fit);
    const bool has_own_rows = found.has_counters && !found.has_other_keys;
    if (!found.has_named_databases && (is_vouched_for || has_own_rows)) return status;
    return FAILURE(STATUS_ENVIRONMENT,
                   "%s doesn't look like megaaot's database, so it is left as it is; set "
                   "MEGAAOT_CACHE or --cache to another directory",
                   path);
}
