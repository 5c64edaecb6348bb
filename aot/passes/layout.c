#include "aot/passes/layout.h"

Status layout_add_region(Pool *pool, Plan *plan, uint64_t size) {
    APPEND(pool, plan->regions, plan->region_count,
           (Region){.kind = REGION_MOVABLE, .symbol = "", .size = size});
    return STATUS_OK;
}

Status layout_tensors(Pool *pool, Plan *plan) {
    for (size_t i = 0; i < plan->tensor_count; i++) {
        if (plan->tensors[i].region != REGION_NONE) continue;
        plan->tensors[i].region = (uint32_t)plan->region_count;
        TRY(layout_add_region(pool, plan, tensor_bytes(&plan->tensors[i])));
    }
    for (uint64_t i = 0, total = 0; i < plan->region_count; i++) {
        total += plan->regions[i].size;
        if (total > PLAN_BYTES_MAX)
            return FAILURE(STATUS_INVALID,
                           "the tensors take more than 16 TiB together; use smaller dims");
    }
    return STATUS_OK;
}
