#include "bundle/nearest.h"

#include <math.h>

static bool target_differs(const Nearest *nearest, const Identity *other) {
    if (nearest->device_sm) return !target_runs_on(other->target, nearest->device_sm);
    return !target_equal(other->target, nearest->wanted->target);
}

static const Field *counterpart(const Identity *identity, const Field *field) {
    const Field *found = identity_field(identity, field->name);
    return found && found->kind == field->kind ? found : NULL;
}

// Whether only the stored identity has the field. A read list's digests explain nothing.
static bool is_extra(const Nearest *nearest, const Field *stored) {
    return !counterpart(nearest->wanted, stored) && !field_is_read_digest(stored);
}

// One for each difference, and a fraction that prefers the closer of two numbers.
static double field_distance(const Field *field, const Field *other) {
    if (other && value_equal(field->value, other->value)) return 0;
    if (!other || !value_is_number(field->value) || !value_is_number(other->value)) return 1.001;
    const double a = value_real(field->value), b = value_real(other->value);
    return 1 + (a == b ? 0 : 0.001 * fabs(a / 2 - b / 2) / fmax(fabs(a), fabs(b)));
}

void nearest_offer(Nearest *nearest, const Identity *candidate) {
    const Identity *wanted = nearest->wanted;
    // At equal counts, a bundle of the wanted revision says more than one of another.
    double distance = digest_equal(candidate->revision, wanted->revision) ? 0 : 1.5;
    distance += target_differs(nearest, candidate);
    for (size_t i = 0; i < wanted->field_count; i++)
        distance += field_distance(&wanted->fields[i], counterpart(candidate, &wanted->fields[i]));
    for (size_t i = 0; i < candidate->field_count; i++)
        distance += is_extra(nearest, &candidate->fields[i]);
    if (nearest->found && distance >= nearest->distance) return;
    nearest->found = true;
    nearest->best = *candidate;
    nearest->distance = distance;
}

static Status differs(Explanation *out, const char *name, const char *wanted, const char *stored) {
    text_format(&out->sentence, "%s%s (wanted %s, found %s)", out->count ? ", " : "", name, wanted,
                stored);
    APPEND(out->sentence.pool, out->names, out->count, name);
    return STATUS_OK;
}

// Either field may be NULL.
static Status field_differs(const Nearest *nearest, Explanation *out, const Field *wanted,
                            const Field *stored) {
    const char *name = (wanted ? wanted : stored)->name;
    if ((wanted && stored) || !nearest->is_coarse || out->one_sided++ < ONE_SIDED_SHOWN)
        return differs(out, name, wanted ? value_show(out->sentence.pool, wanted->value) : "none",
                       stored ? value_show(out->sentence.pool, stored->value) : "none");
    APPEND(out->sentence.pool, out->names, out->count, name);
    return STATUS_OK;
}

Status nearest_explain(const Nearest *nearest, Explanation *out) {
    if (!nearest->found) return STATUS_OK;
    const Identity *wanted = nearest->wanted, *best = &nearest->best;
    if (!digest_equal(wanted->revision, best->revision))
        TRY(differs(out, "revision", digest_hex(wanted->revision).text,
                    digest_hex(best->revision).text));
    const Target target =
        nearest->device_sm ? (Target){nearest->device_sm, TARGET_PLAIN} : wanted->target;
    if (target_differs(nearest, best))
        TRY(differs(out, "target", target_name(target).text, target_name(best->target).text));
    for (size_t i = 0; i < wanted->field_count; i++) {
        const Field *field = &wanted->fields[i], *other = counterpart(best, field);
        if (field_distance(field, other) > 0 && (other || !nearest->is_coarse))
            TRY(field_differs(nearest, out, field, other));
    }
    for (size_t i = 0; nearest->is_coarse && i < wanted->field_count; i++)
        if (!counterpart(best, &wanted->fields[i]))
            TRY(field_differs(nearest, out, &wanted->fields[i], NULL));
    for (size_t i = 0; i < best->field_count; i++)
        if (is_extra(nearest, &best->fields[i]))
            TRY(field_differs(nearest, out, NULL, &best->fields[i]));
    if (out->one_sided > ONE_SIDED_SHOWN)
        text_format(&out->sentence, ", and %zu more that only one of them has",
                    out->one_sided - ONE_SIDED_SHOWN);
    return STATUS_OK;
}
