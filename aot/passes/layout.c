#include "aot/passes/layout.h"

Status layout_tensors(Pool *pool, Plan *plan) {
    uint64_t total = 0;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const uint64_t size = tensor_bytes(&plan->tensors[i]);
        total += size;
        if (total > PLAN_BYTES_MAX)
            return FAILURE(STATUS_INVALID,
                           "the tensors take more than 16 TiB together; use smaller dims");
        plan->tensors[i].region = (uint32_t)plan->region_count;
        APPEND(pool, plan->regions, plan->region_count,
               (Region){.kind = REGION_MOVABLE, .symbol = "", .size = size});
    }
    return STATUS_OK;
}
