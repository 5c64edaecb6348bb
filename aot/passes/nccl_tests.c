#include "aot/passes/nccl_tests.h"

#include <string.h>

#include "base/file.h"

enum { WORDS_MAX = 24 };

typedef struct {
    const char *words[WORDS_MAX]; // without a leading '#'; "" from `count` on
    size_t count;
    bool is_comment;
    Place place;
} Line;

// What the lines so far have said of the rows that follow.
typedef struct {
    int kind; // or -1
    uint32_t ranks;
    bool has_rows;
    size_t time_column, column_count;
} Run;

bool is_nccl_tests_output(const char *text) {
    return strstr(text, "nThread ") && strstr(text, " minBytes ");
}

static int kind_named_in(const char *text) {
    for (int kind = 0; collective_names[kind]; kind++)
        if (strstr(text, collective_names[kind])) return kind;
    return -1;
}

static Line split(char *text, Place place) {
    Line line = {.is_comment = text[strspn(text, " \t")] == '#', .place = place};
    for (size_t i = 0; i < WORDS_MAX; i++) line.words[i] = "";
    text += strspn(text, " \t#");
    for (const char *word; line.count < WORDS_MAX && (word = strsep(&text, " \t"));)
        if (*word) line.words[line.count++] = word;
    return line;
}

static bool starts(const Line *line, const char *first, const char *second) {
    return strcmp(line->words[0], first) == 0 && (!second || strcmp(line->words[1], second) == 0);
}

static bool is_count(const char *word, Value *value) {
    return value_parse(word, value) == STATUS_OK && value->type == VALUE_INT && value->integer >= 0;
}

static Status read_heading(const Line *line, Run *run) {
    Value rank;
    if (starts(line, "Collective", "test") && strcmp(line->words[2], "starting:") == 0) {
        run->kind = kind_named_in(line->words[3]);
        if (run->kind < 0)
            return MISTAKE(line->place, "%s times no collective that a manifest has; leave it out",
                           line->words[3]);
    } else if (starts(line, "nThread", NULL)) {
        if (!run->has_rows && run->column_count)
            return MISTAKE(line->place, "several processes ran alone here; build nccl-tests with "
                                        "MPI=1, so that they make one communicator");
        *run = (Run){.kind = run->kind};
    } else if (starts(line, "Rank", NULL) && is_count(line->words[1], &rank)) {
        if (rank.integer < RANKS_MAX && rank.integer >= run->ranks)
            run->ranks = (uint32_t)rank.integer + 1;
    } else if (starts(line, "size", "count")) {
        run->column_count = line->count;
        for (size_t i = line->count; i-- > 0;)
            if (strcmp(line->words[i], "time") == 0) run->time_column = i;
    }
    return STATUS_OK;
}

static Status read_row(Pool *pool, const Line *line, uint64_t bytes, Run *run, Profile *profile) {
    Value time;
    if (run->kind < 0)
        return MISTAKE(line->place, "this doesn't say which collective was timed; put that in the "
                                    "file's name, as in all_reduce.txt");
    if (!run->ranks || !run->time_column)
        return MISTAKE(line->place, "this row lacks the list of ranks or a heading with a `time` "
                                    "column; save the whole output");
    if (line->count != run->column_count || value_parse(line->words[run->time_column], &time) ||
        !profile_is_time(time))
        return MISTAKE(line->place, "this row doesn't match its heading; run the test again "
                                    "without NCCL_DEBUG, or remove the row");
    run->has_rows = true;
    if (bytes)
        APPEND(pool, profile->collectives, profile->collective_count,
               (CollectiveTiming){"", (uint32_t)run->kind, run->ranks, bytes, value_real(time)});
    return STATUS_OK;
}

Status nccl_tests_read(Pool *pool, const char *path, const char *text, Profile *profile) {
    const size_t count_before = profile->collective_count;
    Run run = {.kind = kind_named_in(path_name(path))};
    char *rest = pool_string(pool, text);
    NEED(rest);
    for (uint32_t number = 1; rest; number++) {
        const Line line = split(strsep(&rest, "\n"), (Place){path, number, 1});
        Value bytes, count;
        if (!line.is_comment && is_count(line.words[0], &bytes) && is_count(line.words[1], &count))
            TRY(read_row(pool, &line, (uint64_t)bytes.integer, &run, profile));
        else
            TRY(read_heading(&line, &run));
    }
    if (profile->collective_count > count_before) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "%s has no row of timings; save the whole output of a run that succeeded, with "
                   "no prefix on its lines",
                   path);
}
