#include "aot/record/verify/compare.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

enum { GAPS_ALLOWED = 3, GAP_RATIO_MAX = 20, SPARSE_GAPS_ALLOWED = 1024 };

// Relative gaps below these are rounding, whatever the replays show. An output may be one bf16.
static const double state_rounding = 1e-5, output_rounding = 1e-2;

// A gap may be a few elements that round the other way, as in a bf16 gradient after attention. It
// is then as wide as the largest of them, which a few trials can't bound. So an output or a
// gradient with a gap may be this far away, relative to its norm, up to SPARSE_GAPS_ALLOWED gaps.
// State may not, since a whole update may be as small.
static const double sparse_rounding = 1e-5;

static bool is_float(Type type) {
    return type >= TYPE_F16 && type != TYPE_F8E4M3 && type != TYPE_F8E5M2;
}

static const Summary *first_of(const Compared *compared) {
    return compared->results[SIDE_PLAIN][0];
}

Status comparison_start(Pool *pool, const Item *items, size_t count, Comparison *comparison) {
    *comparison = (Comparison){.pool = pool, .count = count};
    NEW(pool, comparison->items, count);
    for (size_t i = 0; i < count; i++) comparison->items[i].item = &items[i];
    return STATUS_OK;
}

static const Summary *find_equal(const Comparison *comparison, const Compared *compared,
                                 const Summary *summary) {
    for (Side side = 0; side < SIDE_COUNT; side++)
        for (size_t run = 0; run < comparison->runs[side]; run++)
            if (digest_equal(compared->results[side][run]->digest, summary->digest))
                return compared->results[side][run];
    return NULL;
}

Status comparison_add(Comparison *comparison, Side side, const Summary *result) {
    for (size_t i = 0; i < comparison->count; i++) {
        Compared *compared = &comparison->items[i];
        const Summary *kept = find_equal(comparison, compared, &result[i]);
        if (!kept) NEED(kept = pool_copy(comparison->pool, &result[i], sizeof *result));
        compared->results[side][comparison->runs[side]] = kept;
    }
    comparison->runs[side]++;
    return STATUS_OK;
}

static bool varies(const Comparison *comparison, const Compared *compared, Side side) {
    for (size_t run = 1; run < comparison->runs[side]; run++)
        if (compared->results[side][run] != compared->results[side][0]) return true;
    return false;
}

// Gives the same tensor of a cut in the next round, or NULL on coming back to `start`. Every round
// starts from weights that repeat, so each is one more sample of a gradient's rounding.
static const Compared *next_twin(const Compared *twin, const Compared *start) {
    return twin + twin->item->twin == start ? NULL : twin + twin->item->twin;
}

static bool repeats_everywhere(const Comparison *comparison, const Compared *compared) {
    for (const Compared *twin = compared; twin; twin = next_twin(twin, compared))
        if (varies(comparison, twin, SIDE_PLAIN) || varies(comparison, twin, SIDE_REPLAY))
            return false;
    return true;
}

bool comparison_is_exact(const Comparison *comparison) {
    for (size_t i = 0; i < comparison->count; i++)
        if (varies(comparison, &comparison->items[i], SIDE_PLAIN)) return false;
    return true;
}

// Starts the failure's message.
static void name_item(const Item *item, size_t tier) {
    if (item->kind == ITEM_OUTPUT || item->kind == ITEM_CUT)
        failure_set(0, "%s'%s' of call %zu", item->kind == ITEM_OUTPUT ? "output " : "", item->name,
                    item->call + 1);
    else
        failure_set(0, "'%s'", item->name);
    if (tier) failure_append(", without its huge elements,");
}

Status comparison_check_numbers(const Comparison *comparison) {
    for (size_t i = 0; i < comparison->count; i++) {
        const Compared *compared = &comparison->items[i];
        if (compared->item->kind == ITEM_PARAMETER && first_of(compared)->has_nans)
            return FAILURE(STATUS_INVALID,
                           "'%s' has NaNs after the plain step, so a recording can't be verified; "
                           "record from weights and inputs that train",
                           compared->item->name);
    }
    return STATUS_OK;
}

Status comparison_check_finite(const Comparison *comparison) {
    static const char *const causes[SIDE_COUNT] = {
        [SIDE_PLAIN] = " is finite in one run of the plain step and not in another",
        [SIDE_REPLAY] = " has a NaN or an infinity in only one of them, as when memory is read "
                        "before it is written"};
    for (size_t i = 0; i < comparison->count; i++) {
        const Compared *compared = &comparison->items[i];
        for (Side side = 0; side < SIDE_COUNT; side++) {
            for (size_t run = 0; run < comparison->runs[side]; run++) {
                if (isfinite(summary_distance(first_of(compared), compared->results[side][run], 0)))
                    continue;
                name_item(compared->item, 0);
                failure_append("%s", causes[side]);
                return STATUS_INVALID;
            }
        }
    }
    return STATUS_OK;
}

static int ascending(const void *left, const void *right) {
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

// Of the distances between the runs of one side, pair by pair.
typedef struct {
    double least, median, widest;
} Gaps;

static Gaps gaps_of(const Comparison *comparison, const Compared *compared, Side side,
                    size_t tier) {
    double distances[COMPARISON_RUNS_MAX * COMPARISON_RUNS_MAX / 2];
    size_t count = 0;
    if (!varies(comparison, compared, side)) return (Gaps){0};
    for (size_t a = 1; a < comparison->runs[side]; a++)
        for (size_t b = 0; b < a; b++)
            distances[count++] =
                summary_distance(compared->results[side][a], compared->results[side][b], tier);
    qsort(distances, count, sizeof *distances, ascending);
    return (Gaps){distances[0], distances[count / 2], distances[count - 1]};
}

// Over the items of a kind that vary on that side, the medians of their gaps relative to their
// norms. `least` is not set.
static Status typical_gaps(const Comparison *comparison, ItemKind kind, Side side, Gaps *typical) {
    double *medians, *widests;
    size_t count = 0;
    NEW(comparison->pool, medians, comparison->count);
    NEW(comparison->pool, widests, comparison->count);
    for (size_t i = 0; i < comparison->count; i++) {
        const Compared *compared = &comparison->items[i];
        if (compared->item->kind != kind || !varies(comparison, compared, side)) continue;
        const double norm = summary_norm(first_of(compared), 0);
        if (norm == 0) continue;
        const Gaps gaps = gaps_of(comparison, compared, side, 0);
        medians[count] = gaps.median / norm;
        widests[count++] = gaps.widest / norm;
    }
    qsort(medians, count, sizeof *medians, ascending);
    qsort(widests, count, sizeof *widests, ascending);
    *typical = count ? (Gaps){0, medians[(count - 1) / 2], widests[(count - 1) / 2]} : (Gaps){0};
    return STATUS_OK;
}

// How far, relative to its norm, an item moves when its last bit or two go the other way. A whole
// tensor of 16-bit numbers never does so by chance.
static double last_bits(const Item *item) {
    if (item->type == TYPE_F16) return item->bytes == 2 ? 0x1p-10 : 0;
    if (item->type == TYPE_BF16) return item->bytes == 2 ? 0x1p-7 : 0;
    return 2 * (item->type == TYPE_F32 || item->type == TYPE_C64 ? FLT_EPSILON : DBL_EPSILON);
}

// The widest distance between two plain trials. That of a twin with a larger norm is scaled down.
static double plain_gap(const Comparison *comparison, const Compared *compared, size_t tier) {
    const double norm = summary_norm(first_of(compared), tier);
    double widest = 0;
    for (const Compared *twin = compared; twin; twin = next_twin(twin, compared)) {
        if (tier >= summary_tiers(first_of(twin))) continue;
        const double gap = gaps_of(comparison, twin, SIDE_PLAIN, tier).widest,
                     twin_norm = summary_norm(first_of(twin), tier);
        widest = fmax(widest, twin_norm > norm ? gap * norm / twin_norm : gap);
    }
    return widest;
}

// How far a replay may be from the nearest plain trial, in a step that doesn't repeat bit for bit.
// `typical` is the relative gap of the item's kind.
static double allowance(const Comparison *comparison, const Compared *compared, size_t tier,
                        double typical) {
    const Item *item = compared->item;
    const double gap = plain_gap(comparison, compared, tier),
                 norm = summary_norm(first_of(compared), tier);
    double allowed = GAPS_ALLOWED * gap;
    if (!is_float(item->type)) return allowed;
    // A few trials can leave an item's own gap too narrow. One that repeats on both sides has none.
    if (!repeats_everywhere(comparison, compared))
        allowed = fmax(allowed, GAPS_ALLOWED * typical * norm);
    if (item->kind == ITEM_OUTPUT || item->kind == ITEM_CUT)
        allowed = fmax(allowed, fmin(sparse_rounding * norm, SPARSE_GAPS_ALLOWED * gap));
    // Allow for a sum of varying values, such as a gradient's norm, which differs only at times.
    return item->kind == ITEM_PARAMETER ? allowed : fmax(allowed, last_bits(item) * norm);
}

// The distance from the plain trials that the nearest third of the replays are within.
static double replays_away(const Comparison *comparison, const Compared *compared, size_t tier) {
    double distances[COMPARISON_RUNS_MAX];
    const size_t count = comparison->runs[SIDE_REPLAY];
    for (size_t run = 0; run < count; run++) {
        distances[run] = INFINITY;
        for (size_t plain = 0; plain < comparison->runs[SIDE_PLAIN]; plain++)
            distances[run] =
                fmin(distances[run], summary_distance(compared->results[SIDE_PLAIN][plain],
                                                      compared->results[SIDE_REPLAY][run], tier));
    }
    qsort(distances, count, sizeof *distances, ascending);
    return distances[(count - 1) / 3];
}

static Status disagree(const Comparison *comparison, const Compared *compared, size_t tier,
                       double away, double allowed) {
    name_item(compared->item, tier);
    if (comparison_is_exact(comparison) || repeats_everywhere(comparison, compared))
        failure_append(" differs by %.3g, though the plain step repeats bit for bit%s", away,
                       comparison_is_exact(comparison) ? "" : " there");
    else
        failure_append(" differs by %.3g or more in most of %zu replays, and the gap between %zu "
                       "runs of the plain step allows %.3g",
                       away, comparison->runs[SIDE_REPLAY], comparison->runs[SIDE_PLAIN], allowed);
    return STATUS_INVALID;
}

static Status judge_item(const Comparison *comparison, const Compared *compared, bool is_exact,
                         double typical) {
    for (size_t tier = 0; tier < summary_tiers(first_of(compared)); tier++) {
        const double away = replays_away(comparison, compared, tier);
        if (away == 0) continue;
        const double allowed = is_exact ? 0 : allowance(comparison, compared, tier, typical);
        if (away > allowed) return disagree(comparison, compared, tier, away, allowed);
    }
    return STATUS_OK;
}

Status comparison_judge(const Comparison *comparison) {
    Gaps typical[ITEM_KIND_COUNT];
    const bool is_exact = comparison_is_exact(comparison);
    for (ItemKind kind = 0; kind < ITEM_KIND_COUNT; kind++)
        TRY(typical_gaps(comparison, kind, SIDE_PLAIN, &typical[kind]));
    // A loss is one number, which rounding often leaves the same when the weights behind it aren't.
    typical[ITEM_OUTPUT].widest = fmax(typical[ITEM_OUTPUT].widest, typical[ITEM_PARAMETER].widest);
    // Items that repeat come first, so that a refusal gives the clearest evidence that there is.
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < comparison->count; i++) {
            const Compared *compared = &comparison->items[i];
            if (repeats_everywhere(comparison, compared) == (pass == 0))
                TRY(judge_item(comparison, compared, is_exact,
                               typical[compared->item->kind].widest));
        }
    }
    return STATUS_OK;
}

static Status blame_host(const Comparison *comparison, const Compared *compared, size_t tier) {
    failure_set(0,
                "'%s'%s differs between runs of the plain step far more than between replays, by "
                "%.3g against %.3g in a norm of %.3g",
                compared->item->name, tier ? ", without its huge elements," : "",
                gaps_of(comparison, compared, SIDE_PLAIN, tier).widest,
                gaps_of(comparison, compared, SIDE_REPLAY, tier).widest,
                summary_norm(first_of(compared), tier));
    return STATUS_INVALID;
}

// A host's counter makes every pair of plain trials differ, and a cyclic value most pairs. The
// GPU's rounding can make a few differ, so the widest gap alone shows nothing.
static bool has_unshared_gap(const Comparison *comparison, const Compared *compared, size_t tier) {
    const Gaps plain = gaps_of(comparison, compared, SIDE_PLAIN, tier);
    const double norm = summary_norm(first_of(compared), tier),
                 shared = GAP_RATIO_MAX * gaps_of(comparison, compared, SIDE_REPLAY, tier).widest;
    return plain.least > fmax(shared, state_rounding * norm) ||
           (compared->item->kind == ITEM_OUTPUT &&
            plain.median > fmax(shared, output_rounding * norm));
}

// What the host adds to a gradient it adds in every round.
static bool is_host_made(const Comparison *comparison, const Compared *compared, size_t tier) {
    for (const Compared *twin = compared; twin; twin = next_twin(twin, compared))
        if (tier < summary_tiers(first_of(twin)) && !has_unshared_gap(comparison, twin, tier))
            return false;
    return true;
}

Status comparison_check_gap(const Comparison *comparison) {
    bool is_suspect[ITEM_KIND_COUNT];
    for (ItemKind kind = 0; kind < ITEM_KIND_COUNT; kind++) {
        Gaps plain, replays;
        TRY(typical_gaps(comparison, kind, SIDE_PLAIN, &plain));
        TRY(typical_gaps(comparison, kind, SIDE_REPLAY, &replays));
        is_suspect[kind] = kind != ITEM_OUTPUT &&
                           plain.median > fmax(GAP_RATIO_MAX * replays.widest, state_rounding);
    }
    for (size_t i = 0; i < comparison->count; i++) {
        const Compared *compared = &comparison->items[i];
        if (!varies(comparison, compared, SIDE_PLAIN)) continue;
        if (is_suspect[compared->item->kind]) return blame_host(comparison, compared, 0);
        for (size_t tier = 0; tier < summary_tiers(first_of(compared)); tier++)
            if (is_host_made(comparison, compared, tier))
                return blame_host(comparison, compared, tier);
    }
    return STATUS_OK;
}
