#include "aot/manifest/read/nccl_tests.h"

#include <stdlib.h>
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
    int kind;        // or -1
    uint32_t ranks;  // of the whole job, until the first row; then of one communicator
    int64_t *groups; // of each rank that is listed with one
    size_t listed;
    bool has_rows;
    size_t time_column, column_count;
} Run;

static const char *skip_range(const char *at, char first, char last) {
    while (*at >= first && *at <= last) at++;
    return at;
}

// `at` follows an ESC. The forms are ECMA-48's. One that is cut short ends with its line.
static const char *skip_terminal_code(const char *at) {
    if (*at == ']') { // a title or a link, up to a BEL or the next code
        at += strcspn(at, "\a\033\n");
        return at + (*at == '\a');
    }
    at = *at == '[' ? skip_range(at + 1, ' ', '?') : skip_range(at, ' ', '/');
    return at + (*at >= '0' && *at <= '~');
}

// A copy without a terminal's escape sequences, or NULL if memory runs out.
static char *without_terminal_codes(Pool *pool, const char *text) {
    char *copy = pool_string(pool, text), *to = copy;
    if (!copy) return NULL;
    while (*text) {
        const char next = *text++;
        if (next == '\033')
            text = skip_terminal_code(text);
        else if (next != '\017') // with which some terminals' reset ends
            *to++ = next;
    }
    *to = '\0';
    return copy;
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

static Status read_heading(Pool *pool, const Line *line, Run *run) {
    Value rank, group;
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
        if (strcmp(line->words[2], "Group") == 0 && is_count(line->words[3], &group))
            APPEND(pool, run->groups, run->listed, group.integer);
    } else if (starts(line, "size", "count")) {
        run->column_count = line->count;
        for (size_t i = line->count; i-- > 0;)
            if (strcmp(line->words[i], "time") == 0) run->time_column = i;
    }
    return STATUS_OK;
}

static int compare_groups(const void *a, const void *b) {
    const int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;
    return (first > second) - (first < second);
}

// With NCCL_TESTS_SPLIT each group is a communicator, and a row is the mean of them all.
static Status narrow_to_group(Place place, Run *run) {
    if (!run->listed) return STATUS_OK;
    qsort(run->groups, run->listed, sizeof *run->groups, compare_groups);
    size_t size = 1;
    while (size < run->listed && run->groups[size] == run->groups[0]) size++;
    if (size == run->listed) return STATUS_OK;
    if (run->listed != run->ranks)
        return MISTAKE(place,
                       "this run was split into groups, and lists %zu of its %u ranks; save "
                       "the whole output",
                       run->listed, run->ranks);
    bool is_even = run->listed % size == 0;
    for (size_t i = 1; i < run->listed; i++)
        is_even &= (run->groups[i] != run->groups[i - 1]) == (i % size == 0);
    if (!is_even)
        return MISTAKE(place, "this run was split into groups of different sizes, so its times are "
                              "no one size's; choose an NCCL_TESTS_SPLIT that divides it evenly");
    run->ranks = (uint32_t)size;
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
    if (!run->has_rows) TRY(narrow_to_group(line->place, run));
    run->has_rows = true;
    if (bytes)
        APPEND(pool, profile->collectives, profile->collective_count,
               (CollectiveTiming){"", (uint32_t)run->kind, run->ranks, bytes, value_real(time)});
    return STATUS_OK;
}

Status nccl_tests_read(Pool *pool, const char *path, const char *text, Profile *profile,
                       bool *is_theirs) {
    const size_t count_before = profile->collective_count;
    Run run = {.kind = kind_named_in(path_name(path))};
    char *rest = without_terminal_codes(pool, text);
    NEED(rest);
    *is_theirs = strstr(rest, "nThread ") && strstr(rest, " minBytes ");
    if (!*is_theirs) return STATUS_OK;
    for (uint32_t number = 1; rest; number++) {
        const Line line = split(strsep(&rest, "\n"), (Place){path, number, 1});
        Value bytes, count;
        if (!line.is_comment && is_count(line.words[0], &bytes) && is_count(line.words[1], &count))
            TRY(read_row(pool, &line, (uint64_t)bytes.integer, &run, profile));
        else
            TRY(read_heading(pool, &line, &run));
    }
    if (profile->collective_count > count_before) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "%s has no row of timings; save the whole output of a run that succeeded, with "
                   "no prefix on its lines",
                   path);
}
