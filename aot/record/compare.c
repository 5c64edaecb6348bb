#include "aot/record/compare.h"

#include <math.h>
#include <stdlib.h>

enum { GAPS_ALLOWED = 3, GAP_RATIO_MAX = 20, SPARSE_GAPS_ALLOWED = 1024 };

// Relative gaps below these are rounding, whatever the replays show. An output may be one bf16.
static const double state_rounding = 1e-5, output_rounding = 1e-2;

// A gap may be a few elements that round the other way, as in a bf16 gradient after attention. It
// is then as wide as the largest of them, which a few trials can't bound. So an output with a gap
// may be this far away, relative to its norm. State may not, since a whole update may be as small.
// One huge element can make up the norm, so this is also held to SPARSE_GAPS_ALLOWED gaps.
static const double sparse_rounding = 1e-5;

static bool is_float(Type type) {
    return type >= TYPE_F16 && type != TYPE_F8E4M3 && type != TYPE_F8E5M2;
}

Status comparison_list(Pool *pool, const Plan *plan, const Summary *reference,
                       Comparison *comparison) {
    *comparison = (Comparison){.pool = pool, .reference = reference};
    for (size_t call = 0; call < trial_calls(plan); call++) {
        for (size_t i = 0; i < plan->tensor_count; i++) {
            if (plan->tensors[i].role != ROLE_OUTPUT) continue;
            APPEND(pool, comparison->items, comparison->count,
                   (Compared){&plan->tensors[i], call, 0});
        }
    }
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const Compared item = {.tensor = &plan->tensors[i]};
        if (plan->regions[item.tensor->region].kind != REGION_STATE) continue;
        APPEND(pool, comparison->items, comparison->count, item);
    }
    return STATUS_OK;
}

Status comparison_check_numbers(const Comparison *comparison) {
    for (size_t i = 0; i < comparison->count; i++) {
        const Compared item = comparison->items[i];
        if (item.tensor->role == ROLE_PARAMETER && comparison->reference[i].has_nans)
            return FAILURE(STATUS_INVALID,
                           "'%s' has NaNs after the plain step, so a recording can't be verified; "
                           "record from weights and inputs that train",
                           item.tensor->name);
    }
    return STATUS_OK;
}

void comparison_add(Comparison *comparison, const Summary *result) {
    for (size_t i = 0; i < comparison->count; i++) {
        Compared *item = &comparison->items[i];
        item->gap = fmax(item->gap, summary_distance(&comparison->reference[i], &result[i]));
    }
}

bool comparison_is_exact(const Comparison *comparison) {
    for (size_t i = 0; i < comparison->count; i++)
        if (comparison->items[i].gap != 0) return false;
    return true;
}

static int ascending(const void *left, const void *right) {
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static Status typical_gap(const Comparison *comparison, Role role, double *typical) {
    double *gaps = NULL;
    size_t count = 0;
    for (size_t i = 0; i < comparison->count; i++) {
        const Compared *item = &comparison->items[i];
        const double size = item->tensor->role == role && item->gap > 0
                                ? summary_norm(&comparison->reference[i])
                                : 0;
        if (size > 0) APPEND(comparison->pool, gaps, count, item->gap / size);
    }
    if (count) qsort(gaps, count, sizeof *gaps, ascending);
    *typical = count ? gaps[(count - 1) / 2] : 0;
    return STATUS_OK;
}

static Status disagree(const Compared *item, double away, double allowed, bool is_deterministic) {
    if (item->tensor->role == ROLE_OUTPUT)
        failure_set(0, "output '%s' of call %zu", item->tensor->name, item->call + 1);
    else
        failure_set(0, "'%s'", item->tensor->name);
    if (isinf(item->gap))
        failure_append(" is finite in one run of the plain step and not in another");
    else if (isinf(away))
        failure_append(" has a NaN or an infinity in only one of them, as when memory is read "
                       "before it is written");
    else if (is_deterministic)
        failure_append(" differs by %.3g, though the plain step repeats bit for bit", away);
    else
        failure_append(" differs by %.3g, and the plain step's own gap allows %.3g (a narrow miss "
                       "can be the GPU's rounding: record again, or use deterministic kernels)",
                       away, allowed);
    return STATUS_INVALID;
}

Status comparison_judge(const Comparison *comparison, const Summary *replayed) {
    double typical[ROLE_COUNT];
    const bool is_deterministic = comparison_is_exact(comparison);
    for (Role role = 0; role < ROLE_COUNT; role++)
        TRY(typical_gap(comparison, role, &typical[role]));
    // A loss is one number, which rounding often leaves the same when the weights behind it aren't.
    typical[ROLE_OUTPUT] = fmax(typical[ROLE_OUTPUT], typical[ROLE_PARAMETER]);
    for (size_t i = 0; i < comparison->count; i++) {
        const Compared *item = &comparison->items[i];
        const double away = summary_distance(&comparison->reference[i], &replayed[i]);
        if (away <= GAPS_ALLOWED * item->gap && isfinite(item->gap)) continue;
        double allowed = GAPS_ALLOWED * item->gap;
        if (is_float(item->tensor->type)) {
            const double norm = summary_norm(&comparison->reference[i]);
            allowed = fmax(allowed, GAPS_ALLOWED * (typical[item->tensor->role] * norm));
            const double rounding = fmin(sparse_rounding * norm, SPARSE_GAPS_ALLOWED * item->gap);
            if (item->tensor->role == ROLE_OUTPUT) allowed = fmax(allowed, rounding);
        }
        if (away > allowed || !isfinite(allowed))
            return disagree(item, away, allowed, is_deterministic);
    }
    return STATUS_OK;
}

Status comparison_check_gap(const Comparison *plain, const Comparison *replays) {
    const char *name = NULL;
    for (Role role = ROLE_PARAMETER; role <= ROLE_STATE; role++) {
        double of_plain, of_replays;
        TRY(typical_gap(plain, role, &of_plain));
        TRY(typical_gap(replays, role, &of_replays));
        for (size_t i = 0;
             of_plain > fmax(GAP_RATIO_MAX * of_replays, state_rounding) && i < plain->count; i++)
            if (plain->items[i].tensor->role == role && plain->items[i].gap > 0)
                name = plain->items[i].tensor->name;
    }
    for (size_t i = 0; i < plain->count; i++) {
        const Compared *item = &plain->items[i];
        // Indices can jump on a tie that rounding breaks.
        const bool is_judged = item->tensor->role == ROLE_OUTPUT &&
                               (is_float(item->tensor->type) || comparison_is_exact(replays));
        if (is_judged && item->gap > fmax(GAP_RATIO_MAX * replays->items[i].gap,
                                          output_rounding * summary_norm(&plain->reference[i])))
            name = item->tensor->name;
    }
    if (!name) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "'%s' differs between runs of the plain step far more than between replays",
                   name);
}
