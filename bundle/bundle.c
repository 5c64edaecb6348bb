#include "bundle/bundle.h"

#include "bundle/format.h"
#include "bundle/validate.h"

Status bundle_parts(Pool *pool, const Plan *plan, Bytes **parts, size_t *count) {
    *count = 1 + plan->module_count;
    NEW(pool, *parts, *count);
    for (size_t i = 0; i < plan->module_count; i++) (*parts)[1 + i] = plan->modules[i].image;
    return plan_encode(pool, plan, &(*parts)[0]);
}

Status bundle_open(Pool *pool, Digest key, const Bytes *parts, size_t count, Bundle *bundle) {
    Plan *plan = &bundle->plan;
    if (count == 0) return FAILURE(STATUS_CORRUPT, "the bundle has no plan");
    TRY(plan_decode(pool, parts[0], plan));
    if (!digest_equal(digest_of(bytes_of_string(plan->key_text)), key))
        return FAILURE(STATUS_CORRUPT, "the plan belongs to another key");
    if (count - 1 != plan->module_count)
        return FAILURE(STATUS_CORRUPT, "the plan has %zu modules, and the bundle %zu",
                       plan->module_count, count - 1);
    for (size_t i = 0; i < plan->module_count; i++) plan->modules[i].image = parts[1 + i];
    bundle->key = (Key){key, plan->key_text};
    bundle->content = digest_of(parts[0]);
    TRY(key_parse(pool, plan->key_text, &bundle->identity));
    return plan_validate(pool, plan, bundle->identity.target, &bundle->details);
}
