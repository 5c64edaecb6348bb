#include "cache/usage.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

enum { JOURNAL_FOLD_BYTES = 256 << 10, JOURNAL_BYTES_MAX = 64 << 20 };

const char *const outcome_names[OUTCOME_COUNT] = {
    "local_hits", "shared_hits", "misses", "refused", "stored", "evicted", "compile_hits"};

typedef struct {
    uint64_t outcome, microseconds;
    Digest key;
} Line;

static void journal_path(const char *directory, char path[PATH_MAX]) {
    snprintf(path, PATH_MAX, "%s/uses", directory);
}

bool usage_note(const char *directory, Outcome outcome, Digest key) {
    char path[PATH_MAX];
    journal_path(directory, path);
    const int descriptor = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (descriptor < 0) return false;
    const Line line = {outcome, (uint64_t)(clock_wall() * 1e6), key};
    const bool is_long = write(descriptor, &line, sizeof line) == sizeof line &&
                         lseek(descriptor, 0, SEEK_CUR) > JOURNAL_FOLD_BYTES;
    close(descriptor);
    return is_long;
}

Status usage_read(Pool *pool, const char *directory, bool take, Usage *usage) {
    if (usage->is_read) return STATUS_OK;
    usage->is_read = true;
    usage->times.pool = pool;
    char path[PATH_MAX];
    journal_path(directory, path);
    Bytes journal;
    if (file_read(pool, path, JOURNAL_BYTES_MAX, &journal)) journal.size = 0;
    if (take) unlink(path);
    for (size_t at = 0; at + sizeof(Line) <= journal.size; at += sizeof(Line)) {
        Line line;
        memcpy(&line, journal.data + at, sizeof line);
        if (line.outcome >= OUTCOME_COUNT) continue;
        usage->counts[line.outcome]++;
        if (line.outcome != OUTCOME_LOCAL_HIT && line.outcome != OUTCOME_COMPILE_HIT) continue;
        if (!digest_map_find(&usage->times, line.key))
            APPEND(pool, usage->keys, usage->key_count, line.key);
        TRY(digest_map_put(&usage->times, line.key, line.microseconds));
    }
    return STATUS_OK;
}

// Leaves what the row doesn't hold as it is.
static void read_numbers(MDB_txn *txn, Row row, uint64_t *numbers, size_t count) {
    Bytes value;
    if (row_get(txn, row, &value) == STATUS_OK && value.size)
        memcpy(numbers, value.data,
               value.size < count * sizeof *numbers ? value.size : count * sizeof *numbers);
}

static Row counters_row(void) { return (Row){{ROW_COUNTERS}, 1}; }

void usage_totals(MDB_txn *txn, const Usage *usage, uint64_t totals[OUTCOME_COUNT]) {
    memset(totals, 0, OUTCOME_COUNT * sizeof *totals);
    if (txn) read_numbers(txn, counters_row(), totals, OUTCOME_COUNT);
    for (int i = 0; i < OUTCOME_COUNT; i++) totals[i] += usage->counts[i];
}

double usage_last(MDB_txn *txn, const Usage *usage, Digest key) {
    uint64_t stored = 0;
    read_numbers(txn, row_of(ROW_USED, key), &stored, 1);
    const size_t *noted = digest_map_find(&usage->times, key);
    return (double)(noted && *noted > stored ? *noted : stored) / 1e6;
}

Status usage_touch(MDB_txn *txn, Digest key, double time) {
    const uint64_t microseconds = (uint64_t)(time * 1e6 < 1e18 ? time * 1e6 : 1e18);
    return row_put(txn, row_of(ROW_USED, key),
                   (Bytes){(const uint8_t *)&microseconds, sizeof microseconds});
}

Status usage_fold(MDB_txn *txn, const Usage *usage) {
    for (size_t i = 0; i < usage->key_count; i++) {
        const Digest key = usage->keys[i];
        Bytes record;
        if (row_get(txn, row_of(ROW_RECORD, key), &record) == STATUS_OK)
            TRY(usage_touch(txn, key, usage_last(txn, usage, key)));
    }
    uint64_t totals[OUTCOME_COUNT];
    usage_totals(txn, usage, totals);
    return row_put(txn, counters_row(), (Bytes){(const uint8_t *)totals, sizeof totals});
}
