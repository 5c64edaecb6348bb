#include "aot/record/compare.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { GAPS_ALLOWED = 3, GAP_RATIO_MAX = 20 };

// Relative gaps below these are rounding, whatever the replays show. An output may be one bf16.
static const double state_rounding = 1e-5, output_rounding = 1e-2;

static double from_half(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                       : ldexp(exponent ? fraction + 1024 : fraction,
                                               exponent ? exponent - 25 : -24);
    return bits >> 15 ? -size : size;
}

// A complex number counts as two real ones.
static Type part_type(Type type) {
    return type == TYPE_C64 ? TYPE_F32 : type == TYPE_C128 ? TYPE_F64 : type;
}

static bool is_float(Type type) {
    return type >= TYPE_F16 && type != TYPE_F8E4M3 && type != TYPE_F8E5M2;
}

static inline double element_at(Type type, const uint8_t *data, size_t index) {
    float single;
    double real;
    uint16_t half;
    int64_t integer = 0;
    switch (type) {
    case TYPE_F32: memcpy(&single, data + 4 * index, 4); return single;
    case TYPE_F64: memcpy(&real, data + 8 * index, 8); return real;
    case TYPE_F16: memcpy(&half, data + 2 * index, 2); return from_half(half);
    case TYPE_BF16:
        memcpy(&half, data + 2 * index, 2);
        memcpy(&single, &(uint32_t){(uint32_t)half << 16}, 4);
        return single;
    default:
        memcpy(&integer, data + type_size(type) * index, type_size(type));
        return (double)integer;
    }
}

static size_t element_count(const Tensor *tensor) {
    return tensor_bytes(tensor) / type_size(part_type(tensor->type));
}

// Never zero for different bytes. An infinity or a NaN in only one is infinitely far.
static double distance(const Compared *item, const uint8_t *a, const uint8_t *b) {
    const Type type = part_type(item->tensor->type);
    if (memcmp(a + item->offset, b + item->offset, tensor_bytes(item->tensor)) == 0) return 0;
    double sum = 0;
    for (size_t i = 0, count = element_count(item->tensor); i < count; i++) {
        const double x = element_at(type, a + item->offset, i),
                     y = element_at(type, b + item->offset, i);
        if (x == y || (isnan(x) && isnan(y))) continue;
        if (!isfinite(x - y)) return INFINITY;
        sum += (x - y) * (x - y);
    }
    return fmax(sqrt(sum), 1e-300);
}

// Of the finite elements.
static double norm(const Compared *item, const uint8_t *result, size_t *nans) {
    const Type type = part_type(item->tensor->type);
    double sum = 0;
    for (size_t i = 0, count = element_count(item->tensor); i < count; i++) {
        const double x = element_at(type, result + item->offset, i);
        if (isfinite(x)) sum += x * x;
        *nans += isnan(x) != 0;
    }
    return sqrt(sum);
}

Status comparison_list(Pool *pool, const Plan *plan, const uint8_t *reference,
                       Comparison *comparison) {
    *comparison = (Comparison){.pool = pool, .reference = reference};
    uint64_t offset = plan_region(plan, REGION_STATE)->size;
    for (size_t call = 0; call < trial_calls(plan); call++) {
        for (size_t i = 0; i < plan->tensor_count; i++) {
            if (plan->tensors[i].role != ROLE_OUTPUT) continue;
            APPEND(pool, comparison->items, comparison->count,
                   (Compared){&plan->tensors[i], call, offset, 0});
            offset += tensor_bytes(&plan->tensors[i]);
        }
    }
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const Compared item = {.tensor = &plan->tensors[i], .offset = plan->tensors[i].offset};
        if (plan->regions[item.tensor->region].kind != REGION_STATE) continue;
        APPEND(pool, comparison->items, comparison->count, item);
    }
    return STATUS_OK;
}

Status comparison_check_numbers(const Comparison *comparison) {
    for (size_t i = 0; i < comparison->count; i++) {
        const Compared item = comparison->items[i];
        size_t nans = 0;
        if (item.tensor->role == ROLE_PARAMETER) norm(&item, comparison->reference, &nans);
        if (nans)
            return FAILURE(STATUS_INVALID,
                           "'%s' has NaNs after the plain step, so a recording can't be verified; "
                           "record from weights and inputs that train",
                           item.tensor->name);
    }
    return STATUS_OK;
}

void comparison_add(Comparison *comparison, const uint8_t *result) {
    for (size_t i = 0; i < comparison->count; i++) {
        Compared *item = &comparison->items[i];
        item->gap = fmax(item->gap, distance(item, comparison->reference, result));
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
    size_t count = 0, nans = 0;
    for (size_t i = 0; i < comparison->count; i++) {
        const Compared *item = &comparison->items[i];
        const double size = item->tensor->role == role && item->gap > 0
                                ? norm(item, comparison->reference, &nans)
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
        failure_append(" differs by %.3g, and the plain step's own gap allows %.3g", away, allowed);
    return STATUS_INVALID;
}

Status comparison_judge(const Comparison *comparison, const uint8_t *replayed) {
    double typical[ROLE_COUNT];
    const bool is_deterministic = comparison_is_exact(comparison);
    for (Role role = 0; role < ROLE_COUNT; role++)
        TRY(typical_gap(comparison, role, &typical[role]));
    // A loss is one number, which rounding often leaves the same when the weights behind it aren't.
    typical[ROLE_OUTPUT] = fmax(typical[ROLE_OUTPUT], typical[ROLE_PARAMETER]);
    for (size_t i = 0; i < comparison->count; i++) {
        const Compared *item = &comparison->items[i];
        const double away = distance(item, comparison->reference, replayed);
        if (away <= GAPS_ALLOWED * item->gap && isfinite(item->gap)) continue;
        size_t nans = 0;
        const double least =
            is_float(item->tensor->type)
                ? typical[item->tensor->role] * norm(item, comparison->reference, &nans)
                : 0;
        const double allowed = GAPS_ALLOWED * fmax(item->gap, least);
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
        size_t nans = 0;
        // Indices can jump on a tie that rounding breaks.
        const bool is_judged = item->tensor->role == ROLE_OUTPUT &&
                               (is_float(item->tensor->type) || comparison_is_exact(replays));
        if (is_judged && item->gap > fmax(GAP_RATIO_MAX * replays->items[i].gap,
                                          output_rounding * norm(item, plain->reference, &nans)))
            name = item->tensor->name;
    }
    if (!name) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "'%s' differs between runs of the plain step far more than between replays",
                   name);
}
