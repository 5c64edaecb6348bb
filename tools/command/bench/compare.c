// `megaaot compare`: says which of two receipts has the faster step.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tools/command/bench/read_receipt.h"
#include "tools/command/cli/command.h"
#include "tools/command/cli/output.h"

typedef enum { VERDICT_FASTER, VERDICT_TIE, VERDICT_FORFEIT, VERDICT_NEITHER } Verdict;

static const char *const verdict_names[] = {"faster", "tie", "forfeit", "neither"};
static const char *const sides[] = {"a", "b"};

typedef struct {
    ComparedRun runs[2];
    double speedup, spread_ms;
    int64_t memory_difference;
    Verdict verdict;
    int winner; // or -1
} Comparison;

static void note_difference(Text *text, const char *group, const char *name, const Item *a,
                            const Item *b) {
    a = item_member(a, name);
    b = item_member(b, name);
    if (!items_agree(a, b))
        text_format(text, "%s%s%s (%s and %s)", text->size ? ", " : "", group, name,
                    item_in_brief(a), item_in_brief(b));
}

static void note_members(Text *text, const char *group, const Item *a, const Item *b) {
    for (size_t i = 0; i < a->count; i++)
        note_difference(text, group, a->members[i].name->text, a, b);
    for (size_t i = 0; i < b->count; i++)
        if (!item_member(a, b->members[i].name->text))
            note_difference(text, group, b->members[i].name->text, a, b);
}

// Refuses runs that did different work, or ran on different GPUs. The GPU's memory isn't compared,
// since the figure changes with the driver's release.
static Status check_alike(Pool *pool, const ComparedRun *first, const ComparedRun *second) {
    static const char *const counts[] = {"ranks", "warmup", "steps"};
    static const char *const of_gpu[] = {"name", "multiprocessors"};
    const Item *a = first->root, *b = second->root;
    Text text = {.pool = pool}, drivers = {.pool = pool};
    note_members(&text, "shapes.", item_member(a, "shapes"), item_member(b, "shapes"));
    for (size_t i = 0; i < LENGTH(counts); i++) note_difference(&text, "", counts[i], a, b);
    for (size_t i = 0; i < LENGTH(of_gpu); i++)
        note_difference(&text, "gpu.", of_gpu[i], item_member(a, "gpu"), item_member(b, "gpu"));
    if (text.size || text.failed)
        return FAILURE(STATUS_INVALID,
                       "%s and %s can't be compared, since they differ in %s; run both the same "
                       "way on one kind of GPU",
                       first->path, second->path, text_string(&text));
    note_members(&drivers, "driver.", item_member(a, "driver"), item_member(b, "driver"));
    if (!drivers.size) return STATUS_OK;
    text_format(&text, "the runs differ in %s", text_string(&drivers));
    print_warning(text_string(&text));
    return STATUS_OK;
}

static Status check_budget(Pool *pool, ComparedRun *run, uint64_t budget) {
    const uint64_t peak = (uint64_t)run->peak_memory;
    if (peak <= budget) return STATUS_OK;
    return compared_run_deny(pool, run,
                             pool_format(pool, "it is %s over the memory budget of %s",
                                         show_size(peak - budget).text, show_size(budget).text));
}

static void judge(Comparison *comparison) {
    const ComparedRun *a = &comparison->runs[0], *b = &comparison->runs[1];
    comparison->speedup = a->step_ms / b->step_ms;
    comparison->spread_ms = fmax(a->spread_ms, b->spread_ms);
    comparison->memory_difference = b->peak_memory - a->peak_memory;
    comparison->winner = -1;
    if (a->denial_count && b->denial_count) {
        comparison->verdict = VERDICT_NEITHER;
    } else if (a->denial_count || b->denial_count) {
        comparison->verdict = VERDICT_FORFEIT;
        comparison->winner = a->denial_count > 0;
    } else if (fabs(a->step_ms - b->step_ms) <= comparison->spread_ms) {
        comparison->verdict = VERDICT_TIE;
    } else {
        comparison->verdict = VERDICT_FASTER;
        comparison->winner = b->step_ms < a->step_ms;
    }
}

static Status report_json(const Invocation *call, const Comparison *comparison) {
    Json json = result_begin(call);
    for (size_t side = 0; side < LENGTH(sides); side++) {
        const ComparedRun *run = &comparison->runs[side];
        json_begin_object(&json, sides[side]);
        json_string(&json, "label", run->label);
        json_value(&json, "step_ms", value_rounded(run->step_ms));
        json_value(&json, "spread_ms", value_rounded(run->spread_ms));
        json_value(&json, "peak_memory_bytes", value_int(run->peak_memory));
        json_begin_array(&json, "denied");
        for (size_t i = 0; i < run->denial_count; i++) json_string(&json, NULL, run->denials[i]);
        json_end_array(&json);
        json_end_object(&json);
    }
    json_value(&json, "speedup", value_rounded(comparison->speedup));
    json_value(&json, "memory_difference_bytes", value_int(comparison->memory_difference));
    json_string(&json, "verdict", verdict_names[comparison->verdict]);
    json_string(&json, "winner", comparison->winner < 0 ? NULL : sides[comparison->winner]);
    return result_print(call, &json);
}

static void report_text(const Comparison *comparison) {
    for (int side = 0; side < 2; side++) {
        const ComparedRun *run = &comparison->runs[side];
        printf("%c  %s: %.4g ms a step (spread %.2g), %s\n", 'A' + side, run->label, run->step_ms,
               run->spread_ms, show_size((uint64_t)run->peak_memory).text);
        for (size_t i = 0; i < run->denial_count; i++)
            printf("   it can't win: %s\n", run->denials[i]);
    }
    printf("B runs at %.3f times the speed of A, in %s %s memory\n", comparison->speedup,
           show_size((uint64_t)llabs(comparison->memory_difference)).text,
           comparison->memory_difference < 0 ? "less" : "more");
    if (comparison->winner >= 0)
        printf("winner: %c (%s)%s\n", 'A' + comparison->winner,
               comparison->runs[comparison->winner].label,
               comparison->verdict == VERDICT_FORFEIT ? ", by forfeit" : "");
    else if (comparison->verdict == VERDICT_TIE)
        printf("a tie: the difference is within the spread\n");
    else
        printf("neither wins\n");
}

static Status compare(Invocation *call) {
    const char *limit = option_value(call, "memory-budget");
    uint64_t budget = UINT64_MAX;
    Comparison comparison;
    if (limit) TRY(about_option("memory-budget", parse_size(limit, &budget)));
    for (size_t side = 0; side < LENGTH(sides); side++) {
        TRY(receipt_read(call->pool, call->operands[side], &comparison.runs[side]));
        TRY(check_budget(call->pool, &comparison.runs[side], budget));
    }
    TRY(check_alike(call->pool, &comparison.runs[0], &comparison.runs[1]));
    judge(&comparison);
    if (call->json) return report_json(call, &comparison);
    report_text(&comparison);
    return STATUS_OK;
}

const Command compare_command = {
    .name = "compare",
    .operands = "A.json B.json",
    .summary = "Say which of two receipts has the faster step",
    .details = "A difference within the spread is a tie. A run can't win if what it requested\n"
               "wasn't observed. Runs that differ in shape, warm-up, steps or GPU are refused.",
    .example = "megaaot compare a.json b.json --memory-budget 40G",
    .options =
        (const Option[]){
            {"memory-budget", "SIZE", .help = "a run that used more GPU memory can't win"},
            {0},
        },
    .run = compare,
};
